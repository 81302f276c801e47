//! Lets a crowded disk do without pages that the host has too, until the host evicts them.
//!
//! Such pages would not outlive a restart, so only the older half of the host may be lent, and only to a disk that would
//! otherwise lose something recent.

use std::collections::HashSet;
use std::time::Duration;

use crate::catalog::Catalog;
use crate::store::Block;

#[derive(Default)]
pub struct Loans {
    blocks: HashSet<Block>,
    /// In the host's time. All that was last used by then has been lent.
    until: u64,
}

impl Loans {
    /// A full disk is crowded if the next block to go was used as recently as this.
    pub const RECENT: Duration = Duration::from_secs(3600);

    /// The next block that the disk may drop. No two of the host's times may be equal, but for zero.
    pub fn lend<T>(&mut self, host: &Catalog<T>) -> Option<Block> {
        let (used, block) = host
            .oldest_after(self.until)
            .filter(|_| 2 * self.blocks.len() < host.count())?;
        self.until = used;
        self.blocks.insert(block);
        Some(block)
    }

    /// For a block that leaves the host. Returns whether the disk is owed it.
    pub fn settle(&mut self, block: &Block) -> bool {
        self.blocks.remove(block)
    }
}
