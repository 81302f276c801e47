//! Lets a crowded disk drop pages that the host has too. The host writes them back to the disk when
//! it evicts them, as in an exclusive cache hierarchy.
//!
//! Such pages would not survive a restart. So only the older half of the host may be exclusive, and
//! only if the disk would otherwise lose something recent.

use std::collections::HashSet;
use std::time::Duration;

use crate::block::Block;
use crate::index::BlockIndex;

/// The blocks that the disk has dropped because the host has them.
#[derive(Default)]
pub struct ExclusiveBlocks {
    blocks: HashSet<Block>,
    /// Every block that the host last accessed by this time has already been made exclusive.
    watermark: u64,
}

impl ExclusiveBlocks {
    /// A full disk is crowded if the next block that it would evict was used this recently.
    pub const RECENT: Duration = Duration::from_secs(3600);

    /// Makes one more of the host's blocks exclusive, and returns it for the disk to drop. No two
    /// of the host's access times may be equal, unless they are zero.
    pub fn add_next<T>(&mut self, host: &BlockIndex<T>) -> Option<Block> {
        if 2 * self.blocks.len() >= host.num_blocks() {
            return None;
        }
        let (last_accessed, block) = host.oldest_after(self.watermark)?;
        self.watermark = last_accessed;
        self.blocks.insert(block);
        Some(block)
    }

    /// Notes that a block leaves the host. Returns whether it was exclusive, so that the disk
    /// lacks it.
    pub fn remove(&mut self, block: &Block) -> bool {
        self.blocks.remove(block)
    }
}
