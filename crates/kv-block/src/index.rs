//! Records which blocks one tier below the device holds, and in which order it evicts them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeBounds;

use crate::block::{Block, BlockHash, Pool};

/// A map from blocks to values that evicts the least recently used. The caller supplies the times,
/// in any unit.
pub struct BlockIndex<T> {
    entries: BTreeMap<Block, Entry<T>>,
    /// The blocks that may be evicted, ordered by their last access.
    leaves: BTreeSet<(u64, Block)>,
    /// Absent in a flat index, where every block is a leaf.
    tree: Option<Tree>,
    bytes: u64,
}

struct Entry<T> {
    value: T,
    bytes: u64,
    last_accessed: u64,
}

/// The links between blocks and their parents.
#[derive(Default)]
struct Tree {
    pages: HashMap<BlockHash, Block>,
    /// How many blocks have each parent. It has no entries of zero.
    child_counts: HashMap<BlockHash, usize>,
}

impl Tree {
    fn insert(&mut self, block: Block) {
        if block.pool == Pool::Pages {
            self.pages.insert(block.hash, block);
        }
        *self.child_counts.entry(block.parent_hash).or_default() += 1;
    }

    fn remove(&mut self, block: &Block) {
        if block.pool == Pool::Pages {
            self.pages.remove(&block.hash);
        }
        if let Some(count) = self.child_counts.get_mut(&block.parent_hash) {
            *count -= 1;
            if *count == 0 {
                self.child_counts.remove(&block.parent_hash);
            }
        }
    }
}

impl<T> BlockIndex<T> {
    /// An index that may evict any block. It suits a tier that holds the ends of prefixes whose
    /// starts are on the device.
    pub fn flat() -> Self {
        Self {
            entries: BTreeMap::new(),
            leaves: BTreeSet::new(),
            tree: None,
            bytes: 0,
        }
    }

    /// An index that keeps a page for as long as any block that follows it. To keep a prefix, it
    /// is therefore enough to touch its last block.
    pub fn tree() -> Self {
        Self {
            tree: Some(Tree::default()),
            ..Self::flat()
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn num_blocks(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, block: &Block) -> bool {
        self.entries.contains_key(block)
    }

    pub fn get(&self, block: &Block) -> Option<&T> {
        self.entries.get(block).map(|entry| &entry.value)
    }

    pub fn range(&self, blocks: impl RangeBounds<Block>) -> impl Iterator<Item = Block> {
        self.entries.range(blocks).map(|(&block, _)| block)
    }

    /// Whether this is a tree, and lacks the page before the block.
    pub fn is_orphan(&self, block: &Block) -> bool {
        let Some(tree) = &self.tree else {
            return false;
        };
        block.start > 0 && !tree.pages.contains_key(&block.parent_hash)
    }

    /// Whether no other block keeps this one from being evicted.
    pub fn is_leaf(&self, block: &Block) -> bool {
        let Some(tree) = &self.tree else {
            return true;
        };
        block.pool != Pool::Pages || !tree.child_counts.contains_key(&block.hash)
    }

    pub fn insert(&mut self, block: Block, value: T, bytes: u64, last_accessed: u64) {
        self.remove(&block);

        let entry = Entry {
            value,
            bytes,
            last_accessed,
        };
        self.entries.insert(block, entry);
        self.bytes = self.bytes.saturating_add(bytes);
        if let Some(tree) = &mut self.tree {
            tree.insert(block);
        }

        self.update_leaf_status(block);
        self.update_leaf_status_of_parent(&block);
    }

    /// Sets a block's last access. Returns the one before, or `None` if the block is not here.
    pub fn touch(&mut self, block: &Block, last_accessed: u64) -> Option<u64> {
        let entry = self.entries.get_mut(block)?;
        let previous = entry.last_accessed;
        entry.last_accessed = last_accessed;

        if self.leaves.remove(&(previous, *block)) {
            self.leaves.insert((last_accessed, *block));
        }
        Some(previous)
    }

    pub fn remove(&mut self, block: &Block) -> Option<T> {
        let entry = self.entries.remove(block)?;
        self.leaves.remove(&(entry.last_accessed, *block));
        self.bytes = self.bytes.saturating_sub(entry.bytes);
        if let Some(tree) = &mut self.tree {
            tree.remove(block);
        }

        self.update_leaf_status_of_parent(block);
        Some(entry.value)
    }

    /// The next block to be evicted, with the time of its last access.
    pub fn oldest(&self) -> Option<(u64, Block)> {
        self.leaves.first().copied()
    }

    /// The oldest of the leaves that were last accessed later than `time`.
    pub(super) fn oldest_after(&self, time: u64) -> Option<(u64, Block)> {
        self.leaves.range((time + 1, Block::MIN)..).next().copied()
    }

    pub fn evict(&mut self) -> Option<(Block, T)> {
        let (_, block) = self.oldest()?;
        let value = self.remove(&block)?;
        Some((block, value))
    }

    fn update_leaf_status_of_parent(&mut self, block: &Block) {
        if let Some(tree) = &self.tree
            && let Some(&parent) = tree.pages.get(&block.parent_hash)
        {
            self.update_leaf_status(parent);
        }
    }

    fn update_leaf_status(&mut self, block: Block) {
        let Some(entry) = self.entries.get(&block) else {
            return;
        };
        if self.is_leaf(&block) {
            self.leaves.insert((entry.last_accessed, block));
        } else {
            self.leaves.remove(&(entry.last_accessed, block));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Block, BlockHash, BlockIndex, Pool};

    fn page(parent_hash: u128, hash: u128) -> Block {
        Block {
            parent_hash: BlockHash(parent_hash),
            pool: Pool::Pages,
            num_tokens: 4,
            hash: BlockHash(hash),
            start: u32::from(parent_hash > 0),
        }
    }

    fn order_of_eviction(mut index: BlockIndex<()>) -> Vec<u128> {
        let pages = [page(1, 2), page(0, 1), page(2, 3), page(1, 4), page(0, 5)];
        for (time, block) in (0..).zip(pages) {
            index.insert(block, (), 10, time);
        }
        index.touch(&page(2, 3), 9);
        assert_eq!(index.bytes(), 50);

        let mut order = Vec::new();
        while let Some((block, ())) = index.evict() {
            order.push(block.hash.0);
        }
        order
    }

    #[test]
    fn only_a_tree_keeps_a_prefix_while_its_end_is_in_use() {
        assert_eq!(order_of_eviction(BlockIndex::tree()), [4, 5, 3, 2, 1]);
        assert_eq!(order_of_eviction(BlockIndex::flat()), [2, 1, 4, 5, 3]);
    }
}
