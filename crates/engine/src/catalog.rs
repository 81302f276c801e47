//! What one tier below the device holds, and in which order it gives that up.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeBounds;

use crate::store::{Block, Pool};
use crate::text::Key;

struct Entry<T> {
    value: T,
    bytes: u64,
    used: u64,
}

/// Evicts the least recently used block. Times are the caller's, in any unit.
pub struct Catalog<T> {
    entries: BTreeMap<Block, Entry<T>>,
    /// Those that may be evicted, by their last use.
    leaves: BTreeSet<(u64, Block)>,
    lineage: Option<Lineage>,
    bytes: u64,
}

#[derive(Default)]
struct Lineage {
    pages: HashMap<Key, Block>,
    /// The number of blocks with each parent.
    children: HashMap<Key, usize>,
}

impl<T> Catalog<T> {
    /// For a tier that holds the ends of prefixes, whose starts are on the device.
    pub fn flat() -> Self {
        Self {
            entries: BTreeMap::new(),
            leaves: BTreeSet::new(),
            lineage: None,
            bytes: 0,
        }
    }

    /// Keeps a page for as long as any block that follows it. So to use a prefix, only its end needs touching.
    pub fn rooted() -> Self {
        Self {
            lineage: Some(Lineage::default()),
            ..Self::flat()
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, block: &Block) -> Option<&T> {
        self.entries.get(block).map(|entry| &entry.value)
    }

    pub fn range(&self, blocks: impl RangeBounds<Block>) -> impl Iterator<Item = Block> {
        self.entries.range(blocks).map(|(&block, _)| block)
    }

    /// Whether a rooted catalog lacks the page before this block.
    pub fn is_orphan(&self, block: &Block) -> bool {
        block.start > 0
            && self
                .lineage
                .as_ref()
                .is_some_and(|lineage| !lineage.pages.contains_key(&block.parent))
    }

    pub fn is_leaf(&self, block: &Block) -> bool {
        block.pool != Pool::Pages
            || self
                .lineage
                .as_ref()
                .is_none_or(|lineage| !lineage.children.contains_key(&block.key))
    }

    pub fn insert(&mut self, block: Block, value: T, bytes: u64, used: u64) {
        self.remove(&block);
        self.entries.insert(block, Entry { value, bytes, used });
        self.bytes = self.bytes.saturating_add(bytes);
        if let Some(lineage) = &mut self.lineage {
            if block.pool == Pool::Pages {
                lineage.pages.insert(block.key, block);
            }
            *lineage.children.entry(block.parent).or_default() += 1;
        }
        self.file(block);
        self.file_parent_of(&block);
    }

    /// Returns the time of its use before, if it is here.
    pub fn touch(&mut self, block: &Block, used: u64) -> Option<u64> {
        let before = std::mem::replace(&mut self.entries.get_mut(block)?.used, used);
        if self.leaves.remove(&(before, *block)) {
            self.leaves.insert((used, *block));
        }
        Some(before)
    }

    pub fn remove(&mut self, block: &Block) -> Option<T> {
        let entry = self.entries.remove(block)?;
        self.leaves.remove(&(entry.used, *block));
        self.bytes = self.bytes.saturating_sub(entry.bytes);
        if let Some(lineage) = &mut self.lineage {
            if block.pool == Pool::Pages {
                lineage.pages.remove(&block.key);
            }
            let siblings = lineage
                .children
                .remove(&block.parent)
                .filter(|&count| count > 1);
            lineage
                .children
                .extend(siblings.map(|count| (block.parent, count - 1)));
        }
        self.file_parent_of(block);
        Some(entry.value)
    }

    /// The next to be evicted, with the time of its last use.
    pub fn oldest(&self) -> Option<(u64, Block)> {
        self.leaves.first().copied()
    }

    pub(crate) fn oldest_after(&self, used: u64) -> Option<(u64, Block)> {
        self.leaves
            .range((used + 1, Block::FIRST)..)
            .next()
            .copied()
    }

    pub fn evict(&mut self) -> Option<(Block, T)> {
        let (_, block) = self.oldest()?;
        Some((block, self.remove(&block)?))
    }

    fn file_parent_of(&mut self, block: &Block) {
        if let Some(&parent) = self
            .lineage
            .as_ref()
            .and_then(|lineage| lineage.pages.get(&block.parent))
        {
            self.file(parent);
        }
    }

    /// Puts a block among the leaves, or takes it out.
    fn file(&mut self, block: Block) {
        let Some(entry) = self.entries.get(&block) else {
            return;
        };
        match self.is_leaf(&block) {
            true => self.leaves.insert((entry.used, block)),
            false => self.leaves.remove(&(entry.used, block)),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::{Block, Catalog, Key, Pool};

    fn page(parent: u128, key: u128) -> Block {
        Block {
            parent: Key(parent),
            pool: Pool::Pages,
            tokens: 4,
            key: Key(key),
            start: u32::from(parent > 0),
        }
    }

    fn order_of_eviction(mut catalog: Catalog<()>) -> Vec<u128> {
        for (used, (parent, key)) in (0..).zip([(1, 2), (0, 1), (2, 3), (1, 4), (0, 5)]) {
            catalog.insert(page(parent, key), (), 10, used);
        }
        catalog.touch(&page(2, 3), 9);
        assert_eq!(catalog.bytes(), 50);
        std::iter::from_fn(|| catalog.evict())
            .map(|(block, ())| block.key.0)
            .collect()
    }

    #[test]
    fn a_rooted_catalog_keeps_a_prefix_while_its_end_is_in_use() {
        assert_eq!(order_of_eviction(Catalog::rooted()), [4, 5, 3, 2, 1]);
        assert_eq!(order_of_eviction(Catalog::flat()), [2, 1, 4, 5, 3]);
    }
}
