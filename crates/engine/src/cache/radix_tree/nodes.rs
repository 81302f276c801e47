//! The nodes of the radix tree: their links, their reference counts, and how they are allocated and
//! evicted.

use std::time::Duration;

use reflexd_kv_block::BlockHash;
use reflexd_step::{PageId, Token};

use super::RadixTree;

/// What a page hangs under. Each scope has a root of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::cache) enum Parent {
    Root(BlockHash),
    Page(PageId),
}

impl Parent {
    /// The parent of whatever follows `path`.
    pub(in crate::cache) fn end_of(root: BlockHash, path: &[PageId]) -> Self {
        match path.last() {
            Some(&page) => Self::Page(page),
            None => Self::Root(root),
        }
    }
}

pub(super) struct Node {
    pub(super) tokens: Vec<Token>,
    pub(super) parent: Parent,
    pub(super) children: Vec<PageId>,
    /// The number of leases that hold the page.
    pub(super) ref_count: usize,
    pub(super) eviction_key: EvictionKey,
    pub(super) last_offloaded: Option<Duration>,
}

impl Node {
    fn empty() -> Self {
        Self {
            tokens: Vec::new(),
            parent: Parent::Root(BlockHash::default()),
            children: Vec::new(),
            ref_count: 0,
            eviction_key: EvictionKey::default(),
            last_offloaded: None,
        }
    }
}

/// A page's place in the order of eviction. The lowest goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EvictionKey {
    /// The time of the page's last use, plus a grace period if it is likely to be used again.
    keep_until: Duration,
    /// The tree's logical clock at the page's last use, which makes every key unique.
    last_accessed: u64,
}

impl RadixTree {
    pub(super) fn node(&self, page: PageId) -> &Node {
        &self.nodes[page.index()]
    }

    pub(super) fn node_mut(&mut self, page: PageId) -> &mut Node {
        &mut self.nodes[page.index()]
    }

    pub(super) fn is_full(&self, page: PageId) -> bool {
        self.node(page).tokens.len() == self.page_tokens
    }

    pub(super) fn children(&self, parent: Parent) -> &[PageId] {
        match parent {
            Parent::Root(root) => self.roots.get(&root).map_or(&[], Vec::as_slice),
            Parent::Page(page) => &self.node(page).children,
        }
    }

    fn children_mut(&mut self, parent: Parent) -> &mut Vec<PageId> {
        match parent {
            Parent::Root(root) => self.roots.entry(root).or_default(),
            Parent::Page(page) => &mut self.node_mut(page).children,
        }
    }

    pub(super) fn siblings(&self, page: PageId) -> impl Iterator<Item = PageId> {
        self.children(self.node(page).parent)
            .iter()
            .copied()
            .filter(move |&other| other != page)
    }

    pub(super) fn link(&mut self, page: PageId, parent: Parent) {
        self.node_mut(page).parent = parent;
        self.children_mut(parent).push(page);
    }

    /// Unlinks a page and frees it. It must not be among the evictable pages.
    pub(super) fn remove_leaf(&mut self, page: PageId) {
        debug_assert!(self.node(page).children.is_empty());
        let parent = self.node(page).parent;
        self.children_mut(parent).retain(|&child| child != page);
        if let Parent::Root(root) = parent
            && self.children(parent).is_empty()
        {
            self.roots.remove(&root);
        }
        self.free_page(page);
    }

    pub(super) fn free_page(&mut self, page: PageId) {
        *self.node_mut(page) = Node::empty();
        self.free.push(page);
        self.freed.push(page);
    }

    /// Returns an empty page with one reference. It evicts a cached page if none is free.
    pub(super) fn allocate(&mut self) -> PageId {
        if self.free.is_empty() {
            if self.nodes.len() < self.capacity {
                self.free.push(PageId(self.nodes.len() as u32));
                self.nodes.push(Node::empty());
            } else if let Some((_, victim)) = self.evictable.pop_first() {
                self.remove_leaf(victim);
            }
        }

        let page = self
            .free
            .pop()
            .expect("the scheduler allocates only pages that are available");
        self.node_mut(page).ref_count = 1;
        page
    }

    pub(super) fn incref(&mut self, page: PageId) {
        let node = &mut self.nodes[page.index()];
        if node.ref_count == 0 {
            self.evictable.remove(&node.eviction_key);
        }
        node.ref_count += 1;
    }

    pub(super) fn decref(&mut self, page: PageId, keep_until: Duration) {
        self.clock += 1;
        let node = &mut self.nodes[page.index()];
        node.eviction_key = EvictionKey {
            keep_until: keep_until.max(node.eviction_key.keep_until),
            last_accessed: self.clock,
        };

        node.ref_count -= 1;
        if node.ref_count == 0 {
            self.evictable.insert(node.eviction_key, page);
        }
    }

    /// Records a use of a page. Its parent must be leased, so that the parent is released later and
    /// still sorts after it.
    pub(super) fn touch(&mut self, page: PageId, keep_until: Duration) {
        self.incref(page);
        self.decref(page, keep_until);
    }
}
