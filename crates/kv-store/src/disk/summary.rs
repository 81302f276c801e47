//! Counts what the cache's folder holds, for the user to read.

use std::collections::HashSet;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use reflexd_kv_block::{Block, BlockHash, Pool};

use super::Disk;
use crate::sync::lock;

/// What a folder holds.
#[derive(Debug, Default)]
pub struct Summary {
    pub bytes: u64,
    pub tokens: u64,
    pub pages: usize,
    /// The number of snapshots and window pages.
    pub snapshots_and_windows: usize,
    /// The number of pages that no other page follows.
    pub prefixes: usize,
    /// The last use of the entry that will be evicted next.
    pub oldest: Option<SystemTime>,
}

impl Disk {
    pub fn summary(&self) -> Summary {
        let index = lock(&self.index);
        let (pages, snapshots_and_windows): (Vec<Block>, Vec<Block>) =
            index.range(..).partition(|block| block.pool == Pool::Pages);

        let parents: HashSet<BlockHash> = pages.iter().map(|page| page.parent_hash).collect();
        let last_pages = pages.iter().filter(|page| !parents.contains(&page.hash));
        let oldest = index
            .oldest()
            .and_then(|(micros, _)| UNIX_EPOCH.checked_add(Duration::from_micros(micros)));

        Summary {
            bytes: index.bytes(),
            tokens: pages.iter().map(|page| u64::from(page.num_tokens)).sum(),
            pages: pages.len(),
            snapshots_and_windows: snapshots_and_windows.len(),
            prefixes: last_pages.count(),
            oldest,
        }
    }
}
