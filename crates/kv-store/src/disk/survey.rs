//! Keeps the catalog true to a folder that other processes change too. The files are the only record.

use std::collections::HashSet;
use std::fs::{self, DirEntry};
use std::io;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use reflexd_engine::{Block, Key, Pool};

use super::{Disk, PARTIAL, digests, entry, microseconds, shard_of, size_on_disk};
use crate::lock;

/// While it writes, a server counts the whole folder this often, unless that takes more than its share of the time.
const LEAST_INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_A_SURVEY: u32 = 200;

/// A partial file of this age has lost its writer.
const ABANDONED: Duration = Duration::from_secs(60);

/// What a folder holds.
#[derive(Debug, Default)]
pub struct Summary {
    pub bytes: u64,
    pub tokens: u64,
    pub pages: usize,
    /// Snapshots, and pages of windows.
    pub others: usize,
    /// The pages that no other follows.
    pub prefixes: usize,
    /// The last use of the next entry to go.
    pub oldest: Option<SystemTime>,
}

fn blocks_of(shard: u8) -> std::ops::RangeInclusive<Block> {
    let lowest = u128::from(shard) << (u128::BITS - u8::BITS);
    let first = Block {
        parent: Key(lowest),
        ..Block::FIRST
    };
    first..=*Block::states_after(Key(lowest | u128::MAX >> u8::BITS)).end()
}

fn is_named(file: &DirEntry, hex_digits: usize, suffix: &str) -> bool {
    let is_hex =
        |stem: &str| stem.len() == hex_digits && stem.bytes().all(|byte| byte.is_ascii_hexdigit());
    file.file_name()
        .to_str()
        .and_then(|name| name.strip_suffix(suffix))
        .is_some_and(is_hex)
}

fn is_partial(file: &DirEntry) -> bool {
    is_named(file, 2 * size_of::<u64>(), PARTIAL)
}

impl Disk {
    fn files_of(&self, shard: u8) -> impl Iterator<Item = DirEntry> {
        fs::read_dir(self.shard(shard))
            .into_iter()
            .flatten()
            .flatten()
    }

    fn scan(&self, shard: u8) {
        let _changing = lock(&self.changes);
        let mut unseen: HashSet<Block> = lock(&self.catalog).range(blocks_of(shard)).collect();
        for file in self.files_of(shard) {
            let block = file
                .file_name()
                .to_str()
                .and_then(entry::parse_name)
                .filter(|block| shard_of(block.parent) == shard);
            if block.is_some_and(|block| unseen.remove(&block)) {
                continue;
            }
            let Some(status) = file.metadata().ok().filter(|status| status.is_file()) else {
                continue;
            };
            let modified = status.modified().unwrap_or(UNIX_EPOCH);
            if let Some(block) = block {
                lock(&self.catalog).insert(
                    block,
                    (),
                    size_on_disk(status.len()),
                    microseconds(modified),
                );
            } else if is_partial(&file) && modified.elapsed().is_ok_and(|age| age > ABANDONED) {
                fs::remove_file(file.path()).ok();
            }
        }
        unseen
            .iter()
            .for_each(|block| _ = lock(&self.catalog).remove(block));
    }

    pub(super) fn survey(&self) {
        let start = Instant::now();
        (0..=u8::MAX).for_each(|shard| self.scan(shard));
        let limit = self.limit_now();
        let mut state = lock(&self.state);
        (state.limit, state.next_survey) = (
            limit,
            start + LEAST_INTERVAL.max(start.elapsed() * INTERVAL_A_SURVEY),
        );
    }

    /// Reads the shard of each page that is new to this process, and so finds what else follows the same parent.
    /// `end` is the key after all of `pages`.
    pub(crate) fn look_for(&self, pages: &[Block], end: Key) {
        let mut is_scanned = [false; 1 << u8::BITS];
        let mut scan = |parent: Key| {
            if !std::mem::replace(&mut is_scanned[usize::from(shard_of(parent))], true) {
                self.scan(shard_of(parent));
            }
        };
        for page in pages.iter().filter(|page| !self.has(page)) {
            scan(page.parent);
            if !self.has(page) {
                return;
            }
        }
        scan(end);
    }

    pub fn summary(&self) -> Summary {
        let catalog = lock(&self.catalog);
        let (pages, others): (Vec<Block>, Vec<Block>) = catalog
            .range(..)
            .partition(|block| block.pool == Pool::Pages);
        let parents: HashSet<Key> = pages.iter().map(|page| page.parent).collect();
        Summary {
            bytes: catalog.bytes(),
            tokens: pages.iter().map(|page| u64::from(page.tokens)).sum(),
            pages: pages.len(),
            others: others.len(),
            prefixes: pages
                .iter()
                .filter(|page| !parents.contains(&page.key))
                .count(),
            oldest: catalog
                .oldest()
                .and_then(|(used, _)| UNIX_EPOCH.checked_add(Duration::from_micros(used))),
        }
    }

    /// Removes the files that are the cache's own, and no others.
    pub fn clear(&self) -> io::Result<()> {
        let is_own = |file: &DirEntry| {
            is_partial(file)
                || file
                    .file_name()
                    .to_str()
                    .and_then(entry::parse_name)
                    .is_some()
        };
        let entries = (0..=u8::MAX)
            .flat_map(|shard| self.files_of(shard))
            .filter(is_own);
        let memos = fs::read_dir(self.folder.join(digests::FOLDER))
            .into_iter()
            .flatten()
            .flatten();
        let memos = memos.filter(|file| is_named(file, 2 * blake3::OUT_LEN, ""));
        for file in entries.chain(memos).filter(|file| !file.path().is_dir()) {
            // A running server may have evicted it meanwhile.
            fs::remove_file(file.path()).or_else(|error| {
                if error.kind() == io::ErrorKind::NotFound {
                    Ok(())
                } else {
                    Err(error)
                }
            })?;
        }
        self.survey();
        Ok(())
    }
}
