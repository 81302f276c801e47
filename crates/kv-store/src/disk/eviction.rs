//! Removes files: to keep the folder within its limits of size and age, or to clear it.

use std::fs::{self, DirEntry};
use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime};

use reflexd_kv_block::{Block, ExclusiveBlocks};

use super::layout::{self, DIGESTS_FOLDER, Shard};
use super::scan::block_of;
use super::{Disk, unix_micros};
use crate::sync::lock;

impl Disk {
    /// Whether the cache is over its limit, and would have to evict something recent.
    pub(crate) fn is_crowded(&self) -> bool {
        let recent = unix_micros(SystemTime::now() - ExclusiveBlocks::RECENT);
        self.next_victim(self.limit())
            .is_some_and(|(last_accessed, _)| last_accessed > recent)
    }

    pub(crate) fn evict_down_to(&self, limit: u64) {
        while let Some((last_accessed, block)) = self.next_victim(limit) {
            self.evict_unless_used_since(&block, last_accessed);
        }
    }

    /// The block to evict next and its last access, if the cache is over `limit`.
    fn next_victim(&self, limit: u64) -> Option<(u64, Block)> {
        let index = lock(&self.index);
        if index.bytes() <= limit {
            return None;
        }
        index.oldest()
    }

    /// Removes what has been unused for `max_age`. A page counts as used whenever a block that
    /// follows it is.
    pub fn expire(&self, max_age: Duration) {
        self.rescan();
        let cutoff = SystemTime::now()
            .checked_sub(max_age)
            .map_or(0, unix_micros);

        loop {
            let Some((last_accessed, block)) = lock(&self.index).oldest() else {
                return;
            };
            if last_accessed >= cutoff {
                return;
            }
            self.evict_unless_used_since(&block, last_accessed);
        }
    }

    /// If the file's time shows that another process has used the block meanwhile, the block stays
    /// and takes that time.
    fn evict_unless_used_since(&self, block: &Block, last_accessed: u64) {
        if let Ok(metadata) = fs::symlink_metadata(self.path(block))
            && let Ok(modified) = metadata.modified()
            && unix_micros(modified) > last_accessed
        {
            lock(&self.index).touch(block, unix_micros(modified));
        } else {
            self.remove(block);
        }
    }

    /// Removes the files that are the cache's own, and no others.
    pub fn clear(&self) -> io::Result<()> {
        for shard in Shard::all() {
            for file in layout::list(shard.path(&self.folder)) {
                if layout::is_partial(&file) || block_of(&file).is_some() {
                    remove_if_file(&file)?;
                }
            }
        }
        for file in layout::list(self.folder.join(DIGESTS_FOLDER)) {
            if layout::is_digest(&file) {
                remove_if_file(&file)?;
            }
        }

        self.rescan();
        Ok(())
    }
}

fn remove_if_file(file: &DirEntry) -> io::Result<()> {
    let path = file.path();
    if path.is_dir() {
        return Ok(());
    }
    match fs::remove_file(path) {
        // A running server may have evicted it meanwhile.
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
