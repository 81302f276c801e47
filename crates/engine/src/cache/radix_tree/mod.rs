//! The radix tree of cached prefixes, which is also the page allocator. It never touches a page's
//! bytes.
//!
//! Each node is one page, and its key is the tokens computed into it. Full pages are shared and
//! never change. A page that is not full is a leaf, and at most one lease holds it and appends to
//! it.

#[cfg(test)]
mod invariants;
mod nodes;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use reflexd_step::{PageCopy, PageId, Token};

pub(super) use self::nodes::Parent;
use self::nodes::{EvictionKey, Node};
use crate::hashed_tokens::common_prefix_len;
use reflexd_kv_block::BlockHash;

/// A reference to each page on a path from the root. The pages cannot be evicted until it is given
/// back with [`RadixTree::release`].
#[derive(Debug, Default)]
#[must_use]
pub(super) struct PageLease {
    root: BlockHash,
    /// The pages with tokens in them, then any that are reserved for the coming step.
    pages: Vec<PageId>,
    len: usize,
}

impl PageLease {
    pub(super) fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// The number of tokens whose keys and values the pages hold.
    pub(super) fn len(&self) -> usize {
        self.len
    }
}

/// The longest cached prefix of some tokens. It is valid until the tree next changes.
pub(super) struct PrefixMatch {
    root: BlockHash,
    /// The pages that a lease can use as they are, because all their tokens match.
    whole_pages: Vec<PageId>,
    /// A further page that a lease would have to copy, and how many of its first tokens match.
    partial_page: Option<(PageId, usize)>,
    len: usize,
}

impl PrefixMatch {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn whole_pages(&self) -> &[PageId] {
        &self.whole_pages
    }

    pub(super) fn partial_page(&self) -> Option<PageId> {
        self.partial_page.map(|(page, _)| page)
    }

    /// All the pages of the match, from the root on.
    pub(super) fn path(&self) -> Vec<PageId> {
        let whole_pages = self.whole_pages.iter().copied();
        whole_pages.chain(self.partial_page()).collect()
    }
}

pub(super) struct RadixTree {
    page_tokens: usize,
    capacity: usize,
    /// Has a node for each `PageId`. It grows on demand, so that the executor's memory is touched
    /// only as far as it is needed.
    nodes: Vec<Node>,
    /// The first pages of the prefixes of each scope.
    roots: HashMap<BlockHash, Vec<PageId>>,
    free: Vec<PageId>,
    /// The cached pages whose `ref_count` is zero, in the order of eviction. A page always sorts
    /// before its parent, so the first of them is a leaf.
    evictable: BTreeMap<EvictionKey, PageId>,
    /// A logical clock, which advances with each access to a page.
    clock: u64,
    /// The pages that have been freed, and that the side pool has yet to hear of.
    freed: Vec<PageId>,
}

impl RadixTree {
    pub(super) fn new(capacity: usize, page_tokens: usize) -> Self {
        Self {
            page_tokens,
            capacity,
            nodes: Vec::new(),
            roots: HashMap::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            clock: 0,
            freed: Vec::new(),
        }
    }

    pub(super) fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens)
    }

    pub(super) fn num_filled(&self) -> usize {
        self.nodes.len() - self.free.len()
    }

    fn num_free(&self) -> usize {
        self.capacity - self.num_filled()
    }

    /// The number of pages that are free or can be evicted.
    pub(super) fn num_available(&self) -> usize {
        self.num_free() + self.evictable.len()
    }

    /// The cached pages that would be evicted if `num_pages` were allocated.
    pub(super) fn next_victims(&self, num_pages: usize) -> impl Iterator<Item = PageId> {
        let num_evicted = num_pages.saturating_sub(self.num_free());
        self.evictable.values().copied().take(num_evicted)
    }

    /// Returns the pages that have lost their contents since the last call.
    pub(super) fn drain_freed(&mut self) -> impl Iterator<Item = PageId> {
        self.freed.drain(..)
    }

    pub(super) fn match_prefix(&self, root: BlockHash, tokens: &[Token]) -> PrefixMatch {
        let mut matched = PrefixMatch {
            root,
            whole_pages: Vec::new(),
            partial_page: None,
            len: 0,
        };
        for chunk in tokens.chunks(self.page_tokens) {
            let parent = Parent::end_of(root, &matched.whole_pages);
            let Some((page, shared)) = self.best_child(parent, chunk) else {
                break;
            };
            matched.len += shared;
            if self.can_use_in_place(page, shared) {
                matched.whole_pages.push(page);
            } else {
                matched.partial_page = Some((page, shared));
            }
            if shared < self.page_tokens {
                break;
            }
        }
        matched
    }

    /// The child that shares the most tokens with the start of `chunk`, and how many it shares.
    fn best_child(&self, parent: Parent, chunk: &[Token]) -> Option<(PageId, usize)> {
        self.children(parent)
            .iter()
            .map(|&page| (page, common_prefix_len(&self.node(page).tokens, chunk)))
            .filter(|&(_, shared)| shared > 0)
            // Among equals, a page that can be continued in place saves a copy.
            .max_by_key(|&(page, shared)| (shared, self.can_use_in_place(page, shared)))
    }

    /// Whether a lease that matches `shared` tokens of a page can use the page itself, and needs no
    /// copy of it.
    fn can_use_in_place(&self, page: PageId, shared: usize) -> bool {
        let node = self.node(page);
        shared == node.tokens.len() && (self.is_full(page) || node.ref_count == 0)
    }

    /// How far `num_available` would fall if a match were leased and grown to `len` tokens.
    pub(super) fn pages_needed(&self, matched: &PrefixMatch, len: usize) -> usize {
        let already_leased = matched
            .whole_pages
            .iter()
            .filter(|&&page| self.node(page).ref_count > 0)
            .count();
        self.pages_for(len) - already_leased
    }

    /// Leases a match. If a page matches only in part, the returned copy must be made before the
    /// lease is used.
    pub(super) fn lease(
        &mut self,
        matched: PrefixMatch,
        now: Duration,
    ) -> (PageLease, Option<PageCopy>) {
        let mut lease = PageLease {
            root: matched.root,
            pages: matched.whole_pages,
            len: matched.len,
        };
        for &page in &lease.pages {
            self.incref(page);
        }
        let Some((from, shared)) = matched.partial_page else {
            return (lease, None);
        };

        let tokens = self.node(from).tokens[..shared].to_vec();
        self.touch(from, now);
        // With nothing else to evict this returns `from` itself, whose bytes are already in place.
        let to = self.allocate();
        self.node_mut(to).tokens = tokens;
        self.link(to, Parent::end_of(lease.root, &lease.pages));
        lease.pages.push(to);

        let copy = (from != to).then_some(PageCopy { from, to });
        (lease, copy)
    }

    /// Adds pages until the lease has room for `len` tokens. The caller must have checked that they
    /// are available.
    pub(super) fn reserve(&mut self, lease: &mut PageLease, len: usize) {
        while lease.pages.len() < self.pages_for(len) {
            lease.pages.push(self.allocate());
        }
    }

    /// Gives back the pages that were reserved and hold nothing.
    pub(super) fn trim(&mut self, lease: &mut PageLease) {
        for unused in lease.pages.split_off(self.pages_for(lease.len)) {
            self.free_page(unused);
        }
    }

    /// Records that the lease's pages now hold all of `tokens`, so that other requests find them.
    pub(super) fn commit(&mut self, lease: &mut PageLease, tokens: &[Token]) {
        while lease.len < tokens.len() {
            let index = lease.len / self.page_tokens;
            let page = lease.pages[index];
            if lease.len.is_multiple_of(self.page_tokens) {
                self.link(page, Parent::end_of(lease.root, &lease.pages[..index]));
            }

            let end = tokens.len().min((index + 1) * self.page_tokens);
            let new_tokens = &tokens[lease.len..end];
            self.node_mut(page).tokens.extend_from_slice(new_tokens);
            lease.len = end;

            if self.is_full(page) {
                lease.pages[index] = self.deduplicate(page);
            }
        }
    }

    /// Ends a lease. What it computed stays cached until it is evicted. The page at an index is
    /// preferred until `keep_until(index)`, which must not rise with the index.
    pub(super) fn release(&mut self, mut lease: PageLease, keep_until: impl Fn(usize) -> Duration) {
        self.trim(&mut lease);

        if let Some(&last) = lease.pages.last()
            && !self.is_full(last)
        {
            if let Some(covering) = self.sibling_covering(last) {
                self.touch(covering, keep_until(lease.pages.len() - 1));
                self.remove_leaf(last);
                lease.pages.pop();
            } else {
                self.remove_siblings_covered_by(last);
            }
        }

        // The deepest page goes first, which keeps every page older than its parent.
        for (index, &page) in lease.pages.iter().enumerate().rev() {
            self.decref(page, keep_until(index));
        }
    }

    /// Whether a page has been offloaded at or after that time.
    pub(super) fn is_offloaded_since(&self, page: PageId, since: Duration) -> bool {
        let last_offloaded = self.node(page).last_offloaded;
        last_offloaded.is_some_and(|time| time >= since)
    }

    pub(super) fn mark_offloaded(&mut self, page: PageId, now: Duration) {
        self.node_mut(page).last_offloaded = Some(now);
    }

    /// Returns the page that a lease should hold in place of one that has just filled. That is
    /// another page if two requests have computed the same tokens.
    fn deduplicate(&mut self, page: PageId) -> PageId {
        let Some(duplicate) = self.sibling_covering(page) else {
            self.remove_siblings_covered_by(page);
            return page;
        };
        self.remove_leaf(page);
        self.incref(duplicate);
        duplicate
    }

    /// A sibling that starts with all of the page's tokens, and so makes it redundant.
    fn sibling_covering(&self, page: PageId) -> Option<PageId> {
        let tokens = &self.node(page).tokens;
        self.siblings(page)
            .find(|&sibling| self.node(sibling).tokens.starts_with(tokens))
    }

    fn remove_siblings_covered_by(&mut self, page: PageId) {
        let tokens = &self.node(page).tokens;
        let is_redundant = |node: &Node| node.ref_count == 0 && tokens.starts_with(&node.tokens);
        let redundant: Vec<PageId> = self
            .siblings(page)
            .filter(|&sibling| is_redundant(self.node(sibling)))
            .collect();

        for sibling in redundant {
            // The reference takes it out of the evictable pages.
            self.incref(sibling);
            self.remove_leaf(sibling);
        }
    }
}
