//! The blocks of one pool that are in host memory.

use std::sync::Arc;

use reflexd_engine::{Block, Catalog, Key, Loans};

use crate::buffers::Buffer;

/// What a block costs besides its bytes, which may be none.
const OVERHEAD_BYTES: u64 = 256;

pub(crate) struct Host {
    catalog: Catalog<Arc<Buffer>>,
    loans: Loans,
    block_bytes: u64,
    limit: u64,
    ticks: u64,
}

impl Host {
    pub(crate) fn new(limit: u64, block_bytes: usize) -> Self {
        Self {
            catalog: Catalog::flat(),
            loans: Loans::default(),
            block_bytes: block_bytes as u64 + OVERHEAD_BYTES,
            limit,
            ticks: 0,
        }
    }

    pub(crate) fn for_blocks(count: usize, block_bytes: usize) -> Self {
        Self::new(
            count as u64 * (block_bytes as u64 + OVERHEAD_BYTES),
            block_bytes,
        )
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.catalog.bytes()
    }

    pub(crate) fn has(&self, block: &Block) -> bool {
        self.catalog.get(block).is_some()
    }

    pub(crate) fn states_after(&self, parent: Key) -> impl Iterator<Item = Block> {
        self.catalog.range(Block::states_after(parent))
    }

    pub(crate) fn get(&self, block: &Block) -> Option<Arc<Buffer>> {
        self.catalog.get(block).cloned()
    }

    /// Makes it the last to go. Returns whether it is here.
    pub(crate) fn touch(&mut self, block: &Block) -> bool {
        self.ticks += 1;
        self.catalog.touch(block, self.ticks).is_some()
    }

    /// It is back on the device, so this copy is the first to go.
    pub(crate) fn demote(&mut self, block: &Block) {
        self.catalog.touch(block, 0);
        self.loans.settle(block);
    }

    pub(crate) fn can_hold_a_block(&self) -> bool {
        self.block_bytes <= self.limit
    }

    /// Makes room for one block. Returns what it has evicted and owes the disk.
    pub(crate) fn make_room(&mut self) -> Vec<(Block, Arc<Buffer>)> {
        let mut owed = Vec::new();
        while self.catalog.bytes() + self.block_bytes > self.limit
            && let Some((block, buffer)) = self.catalog.evict()
        {
            owed.extend(self.loans.settle(&block).then_some((block, buffer)));
        }
        owed
    }

    /// Threads that have made room at once may overfill it, by a block each.
    pub(crate) fn insert(&mut self, block: Block, buffer: Buffer) {
        self.ticks += 1;
        self.catalog
            .insert(block, Arc::new(buffer), self.block_bytes, self.ticks);
    }

    pub(crate) fn lend(&mut self) -> Option<Block> {
        self.loans.lend(&self.catalog)
    }

    /// No more memory is to be had.
    pub(crate) fn stop_growing(&mut self) {
        self.limit = self.catalog.bytes();
    }
}
