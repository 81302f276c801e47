//! Keeps the index true to a folder that other processes change too. The files are the only record.

use std::collections::HashSet;
use std::fs::{self, DirEntry};
use std::time::{Duration, Instant, UNIX_EPOCH};

use reflexd_kv_block::{Block, BlockHash};

use super::layout::{self, Shard};
use super::{Disk, entry, size_on_disk, unix_micros};
use crate::sync::lock;

/// While a server writes, it scans the whole folder this often, unless a scan is slow.
const MIN_RESCAN_INTERVAL: Duration = Duration::from_secs(1);

/// The interval between scans is at least this many times as long as a scan takes.
const RESCAN_INTERVAL_FACTOR: u32 = 200;

/// A partial file of this age has lost its writer.
const MAX_PARTIAL_AGE: Duration = Duration::from_secs(60);

/// By default the cache takes the room that other files leave on its disk, divided by this.
const DEFAULT_LIMIT_DIVISOR: u64 = 10;
const MAX_DEFAULT_LIMIT: u64 = 64 << 30;

/// The block that a file is named for, if its name is an entry's.
pub(super) fn block_of(file: &DirEntry) -> Option<Block> {
    entry::parse_name(file.file_name().to_str()?)
}

impl Disk {
    pub(super) fn rescan_if_due(&self) {
        let next_rescan = lock(&self.state).next_rescan;
        if next_rescan <= Instant::now() {
            self.rescan();
        }
    }

    /// Scans every shard, and works out the limit anew.
    pub(super) fn rescan(&self) {
        let start = Instant::now();
        for shard in Shard::all() {
            self.scan(shard);
        }
        let limit = self.fixed_limit.unwrap_or_else(|| self.default_limit());
        let interval = MIN_RESCAN_INTERVAL.max(start.elapsed() * RESCAN_INTERVAL_FACTOR);

        let mut state = lock(&self.state);
        state.limit = limit;
        state.next_rescan = start + interval;
    }

    fn default_limit(&self) -> u64 {
        // The folder itself may not exist yet.
        let file_system = self
            .folder
            .ancestors()
            .find_map(|path| rustix::fs::statvfs(path.join(".")).ok());
        let free = file_system.map_or(0, |stats| stats.f_bavail.saturating_mul(stats.f_frsize));

        let room = free.saturating_add(self.bytes());
        (room / DEFAULT_LIMIT_DIVISOR).min(MAX_DEFAULT_LIMIT)
    }

    /// Indexes a shard's new files, forgets those that have gone, and removes stale partial ones.
    fn scan(&self, shard: Shard) {
        let _updating = lock(&self.update_lock);
        let mut unseen: HashSet<Block> = lock(&self.index).range(shard.blocks()).collect();

        for file in layout::list(shard.path(&self.folder)) {
            let block = block_of(&file).filter(|block| Shard::of(block.parent_hash) == shard);
            if let Some(block) = &block
                && unseen.remove(block)
            {
                continue;
            }

            let Ok(metadata) = file.metadata() else {
                continue;
            };
            if !metadata.is_file() {
                continue;
            }
            let modified = metadata.modified().unwrap_or(UNIX_EPOCH);

            if let Some(block) = block {
                let size = size_on_disk(metadata.len());
                lock(&self.index).insert(block, (), size, unix_micros(modified));
            } else if layout::is_partial(&file)
                && modified.elapsed().is_ok_and(|age| age > MAX_PARTIAL_AGE)
            {
                fs::remove_file(file.path()).ok();
            }
        }

        for block in &unseen {
            lock(&self.index).remove(block);
        }
    }

    /// Scans the shard of each of a prompt's pages that is new to this process, up to the first
    /// that is not on the disk. That also finds whatever else follows the same parents.
    /// `last_hash` is the hash of all of `pages`.
    pub(crate) fn discover(&self, pages: &[Block], last_hash: BlockHash) {
        let mut is_scanned = [false; Shard::COUNT];
        let mut scan_once = |parent_hash: BlockHash| {
            let shard = Shard::of(parent_hash);
            if !is_scanned[shard.index()] {
                is_scanned[shard.index()] = true;
                self.scan(shard);
            }
        };

        for page in pages {
            if self.contains(page) {
                continue;
            }
            scan_once(page.parent_hash);
            if !self.contains(page) {
                return;
            }
        }
        scan_once(last_hash);
    }
}
