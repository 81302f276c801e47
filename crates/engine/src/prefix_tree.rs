//! The radix tree of cached prefixes, which is also the page allocator. It never touches a page's bytes.
//!
//! Each node is one page, and its key is the tokens computed into it. Full pages are shared and never change. A page
//! that is not full is a leaf, and at most one lease holds it and appends to it.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use reflexd_step::{PageCopy, PageId, Token};

use crate::text::{Key, common_prefix};

/// What a page hangs under. Each scope has a root of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Parent {
    Root(Key),
    Page(PageId),
}

impl Parent {
    pub(crate) fn at_the_end(root: Key, path: &[PageId]) -> Self {
        path.last()
            .map_or(Self::Root(root), |&page| Self::Page(page))
    }
}

/// A hold on a path of pages from the root. They stay in place until it is given back with [`PrefixTree::release`].
#[derive(Debug, Default)]
#[must_use]
pub(crate) struct PageLease {
    root: Key,
    /// The pages with tokens in them, then any that are reserved for the coming step.
    pages: Vec<PageId>,
    len: usize,
}

impl PageLease {
    pub(crate) fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// The number of tokens whose keys and values the pages hold.
    pub(crate) fn len(&self) -> usize {
        self.len
    }
}

/// The longest cached prefix of some tokens. Good until the tree next changes.
pub(crate) struct Match {
    root: Key,
    /// Pages whose tokens all match.
    whole: Vec<PageId>,
    /// A further page, and how many of its first tokens match.
    part: Option<(PageId, usize)>,
    len: usize,
}

impl Match {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn whole(&self) -> &[PageId] {
        &self.whole
    }

    pub(crate) fn part(&self) -> Option<PageId> {
        self.part.map(|(page, _)| page)
    }

    pub(crate) fn path(&self) -> Vec<PageId> {
        self.whole.iter().copied().chain(self.part()).collect()
    }
}

struct Page {
    tokens: Vec<Token>,
    parent: Parent,
    children: Vec<PageId>,
    leases: usize,
    turn: Turn,
    offered: Option<Duration>,
}

/// A page's place in the order of eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    /// The time of its last use, or later for a page that is likely to be used again.
    wanted_until: Duration,
    tick: u64,
}

impl Page {
    fn blank() -> Self {
        let parent = Parent::Root(Key::default());
        Self {
            tokens: Vec::new(),
            parent,
            children: Vec::new(),
            leases: 0,
            turn: Turn::default(),
            offered: None,
        }
    }
}

pub(crate) struct PrefixTree {
    page_tokens: usize,
    capacity: usize,
    /// Grows on demand, so that the executor's memory is touched only as far as it is needed.
    pages: Vec<Page>,
    roots: HashMap<Key, Vec<PageId>>,
    free: Vec<PageId>,
    /// Cached pages without a lease, the next to be evicted first. A page always sorts before its parent.
    idle: BTreeMap<Turn, PageId>,
    ticks: u64,
    lost: Vec<PageId>,
}

impl PrefixTree {
    pub(crate) fn new(capacity: usize, page_tokens: usize) -> Self {
        let (pages, roots, free) = (Vec::new(), HashMap::new(), Vec::new());
        Self {
            page_tokens,
            capacity,
            pages,
            roots,
            free,
            idle: BTreeMap::new(),
            ticks: 0,
            lost: Vec::new(),
        }
    }

    pub(crate) fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens)
    }

    /// Pages that are free or can be evicted.
    pub(crate) fn available(&self) -> usize {
        self.capacity - self.pages.len() + self.free.len() + self.idle.len()
    }

    pub(crate) fn filled(&self) -> usize {
        self.pages.len() - self.free.len()
    }

    /// The cached pages that would be evicted if so many were allocated.
    pub(crate) fn victims(&self, pages: usize) -> impl Iterator<Item = PageId> {
        self.idle
            .values()
            .copied()
            .take(pages.saturating_sub(self.available() - self.idle.len()))
    }

    /// The pages that have lost their contents since the last call.
    pub(crate) fn take_lost(&mut self) -> impl Iterator<Item = PageId> {
        self.lost.drain(..)
    }

    pub(crate) fn find(&self, root: Key, tokens: &[Token]) -> Match {
        let mut found = Match {
            root,
            whole: Vec::new(),
            part: None,
            len: 0,
        };
        for chunk in tokens.chunks(self.page_tokens) {
            let children = self.children(Parent::at_the_end(root, &found.whole)).iter();
            let best = children
                .map(|&id| (id, common_prefix(&self.page(id).tokens, chunk)))
                .filter(|&(_, shared)| shared > 0)
                // Among equals, a page that can be continued in place saves a copy.
                .max_by_key(|&(id, shared)| (shared, self.can_lease_whole(id, shared)));
            let Some((id, shared)) = best else { break };
            found.len += shared;
            if self.can_lease_whole(id, shared) {
                found.whole.push(id);
            } else {
                found.part = Some((id, shared));
            }
            if shared < self.page_tokens {
                break;
            }
        }
        found
    }

    /// How far `available` would fall if `found` were leased and grown to `tokens` tokens.
    pub(crate) fn cost(&self, found: &Match, tokens: usize) -> usize {
        let already_leased = found
            .whole
            .iter()
            .filter(|&&id| self.page(id).leases > 0)
            .count();
        self.pages_for(tokens) - already_leased
    }

    /// Leases a match. A page that matches only in part needs the returned copy before the lease is used.
    pub(crate) fn lease(&mut self, found: Match, now: Duration) -> (PageLease, Option<PageCopy>) {
        let mut lease = PageLease {
            root: found.root,
            pages: found.whole,
            len: found.len,
        };
        for &id in &lease.pages {
            self.hold(id);
        }
        let Some((from, shared)) = found.part else {
            return (lease, None);
        };
        let tokens = self.page(from).tokens[..shared].to_vec();
        self.touch(from, now);
        // With nothing else to evict this returns `from` itself, whose bytes are then in place already.
        let to = self.allocate();
        self.pages[to.index()].tokens = tokens;
        self.link(to, Parent::at_the_end(lease.root, &lease.pages));
        lease.pages.push(to);
        (lease, (from != to).then_some(PageCopy { from, to }))
    }

    /// Whether a page has not been offered to the tiers since that time. From `now` on it counts as offered.
    pub(crate) fn is_due(&mut self, id: PageId, since: Duration, now: Duration) -> bool {
        let offered = &mut self.pages[id.index()].offered;
        let is_due = offered.is_none_or(|time| time < since);
        if is_due {
            *offered = Some(now);
        }
        is_due
    }

    /// Adds pages until the lease has room for `tokens` tokens. The caller has checked `available`.
    pub(crate) fn reserve(&mut self, lease: &mut PageLease, tokens: usize) {
        while lease.pages.len() < self.pages_for(tokens) {
            lease.pages.push(self.allocate());
        }
    }

    /// Gives back the pages that were reserved and hold nothing.
    pub(crate) fn trim(&mut self, lease: &mut PageLease) {
        for unused in lease.pages.split_off(self.pages_for(lease.len)) {
            self.recycle(unused);
        }
    }

    /// Records that the lease's pages now hold all of `tokens`, which lets other requests find them.
    pub(crate) fn publish(&mut self, lease: &mut PageLease, tokens: &[Token]) {
        while lease.len < tokens.len() {
            let index = lease.len / self.page_tokens;
            let id = lease.pages[index];
            if lease.len.is_multiple_of(self.page_tokens) {
                self.link(id, Parent::at_the_end(lease.root, &lease.pages[..index]));
            }
            let end = tokens.len().min((index + 1) * self.page_tokens);
            self.pages[id.index()]
                .tokens
                .extend_from_slice(&tokens[lease.len..end]);
            lease.len = end;
            if self.is_full(id) {
                lease.pages[index] = self.merge_with_twin(id);
            }
        }
    }

    /// Ends a lease. What it computed stays cached until it is evicted, and the page at an index is wanted until
    /// `wanted_until(index)`, which must not rise with the index.
    pub(crate) fn release(
        &mut self,
        mut lease: PageLease,
        wanted_until: impl Fn(usize) -> Duration,
    ) {
        self.trim(&mut lease);
        if let Some(&last) = lease.pages.last().filter(|&&last| !self.is_full(last)) {
            if let Some(covering) = self.sibling_covering(last) {
                self.touch(covering, wanted_until(lease.pages.len() - 1));
                self.remove_leaf(last);
                lease.pages.pop();
            } else {
                self.remove_siblings_covered_by(last);
            }
        }
        // Deepest first, which keeps every page older than its parent.
        for (index, &id) in lease.pages.iter().enumerate().rev() {
            self.let_go(id, wanted_until(index));
        }
    }

    /// Moves the hold on a page that has just filled to an equal page, if two requests computed the same thing.
    fn merge_with_twin(&mut self, id: PageId) -> PageId {
        let Some(twin) = self.sibling_covering(id) else {
            self.remove_siblings_covered_by(id);
            return id;
        };
        self.remove_leaf(id);
        self.hold(twin);
        twin
    }

    fn sibling_covering(&self, id: PageId) -> Option<PageId> {
        self.siblings(id)
            .find(|&other| self.page(other).tokens.starts_with(&self.page(id).tokens))
    }

    fn remove_siblings_covered_by(&mut self, id: PageId) {
        let covered =
            |other: &Page| other.leases == 0 && self.page(id).tokens.starts_with(&other.tokens);
        let redundant: Vec<PageId> = self
            .siblings(id)
            .filter(|&other| covered(self.page(other)))
            .collect();
        for other in redundant {
            self.hold(other);
            self.remove_leaf(other);
        }
    }

    /// Takes a page for one lease, evicting one if none is free.
    fn allocate(&mut self) -> PageId {
        if self.free.is_empty() {
            if self.pages.len() < self.capacity {
                self.free.push(PageId(self.pages.len() as u32));
                self.pages.push(Page::blank());
            } else if let Some((_, oldest)) = self.idle.pop_first() {
                self.remove_leaf(oldest);
            }
        }
        let id = self
            .free
            .pop()
            .expect("the scheduler allocates only pages that are available");
        self.pages[id.index()].leases = 1;
        id
    }

    /// Counts as a use of a page. Its parent must be leased, and will then be let go later than it.
    fn touch(&mut self, id: PageId, wanted_until: Duration) {
        self.hold(id);
        self.let_go(id, wanted_until);
    }

    fn hold(&mut self, id: PageId) {
        let page = &mut self.pages[id.index()];
        if page.leases == 0 {
            self.idle.remove(&page.turn);
        }
        page.leases += 1;
    }

    fn let_go(&mut self, id: PageId, wanted_until: Duration) {
        let page = &mut self.pages[id.index()];
        page.leases -= 1;
        self.ticks += 1;
        page.turn = Turn {
            wanted_until: wanted_until.max(page.turn.wanted_until),
            tick: self.ticks,
        };
        if page.leases == 0 {
            self.idle.insert(page.turn, id);
        }
    }

    fn link(&mut self, id: PageId, parent: Parent) {
        self.pages[id.index()].parent = parent;
        self.children_mut(parent).push(id);
    }

    fn remove_leaf(&mut self, id: PageId) {
        debug_assert!(self.page(id).children.is_empty());
        let parent = self.page(id).parent;
        self.children_mut(parent).retain(|&child| child != id);
        if let Parent::Root(root) = parent
            && self.children(parent).is_empty()
        {
            self.roots.remove(&root);
        }
        self.recycle(id);
    }

    fn recycle(&mut self, id: PageId) {
        self.pages[id.index()] = Page::blank();
        self.free.push(id);
        self.lost.push(id);
    }

    /// Whether a lease that matches `shared` tokens of a page can use the page itself rather than a copy.
    fn can_lease_whole(&self, id: PageId, shared: usize) -> bool {
        let page = self.page(id);
        shared == page.tokens.len() && (self.is_full(id) || page.leases == 0)
    }

    fn is_full(&self, id: PageId) -> bool {
        self.page(id).tokens.len() == self.page_tokens
    }

    fn page(&self, id: PageId) -> &Page {
        &self.pages[id.index()]
    }

    fn siblings(&self, id: PageId) -> impl Iterator<Item = PageId> {
        self.children(self.page(id).parent)
            .iter()
            .copied()
            .filter(move |&other| other != id)
    }

    fn children(&self, parent: Parent) -> &[PageId] {
        match parent {
            Parent::Root(root) => self.roots.get(&root).map_or(&[], Vec::as_slice),
            Parent::Page(id) => &self.page(id).children,
        }
    }

    fn children_mut(&mut self, parent: Parent) -> &mut Vec<PageId> {
        match parent {
            Parent::Root(root) => self.roots.entry(root).or_default(),
            Parent::Page(id) => &mut self.pages[id.index()].children,
        }
    }
}

#[cfg(test)]
impl PrefixTree {
    /// Panics unless every page is in exactly one place and the tree agrees with `leases`, each given with its tokens.
    pub(crate) fn assert_consistent<'a>(
        &self,
        leases: impl Iterator<Item = (&'a PageLease, &'a [Token])>,
    ) {
        let (mut holds, mut accounted) = (vec![0; self.pages.len()], self.free.clone());
        for (lease, tokens) in leases {
            let held: Vec<Token> = lease
                .pages
                .iter()
                .flat_map(|&id| self.page(id).tokens.clone())
                .collect();
            assert_eq!(held, tokens[..lease.len]);
            lease.pages.iter().for_each(|id| holds[id.index()] += 1);
            accounted.extend(&lease.pages[self.pages_for(lease.len)..]);
        }
        let mut idle = 0;
        let roots = self
            .roots
            .iter()
            .flat_map(|(&root, pages)| pages.iter().map(move |&id| (id, Parent::Root(root))));
        let mut unvisited: Vec<_> = roots.collect();
        while let Some((id, parent)) = unvisited.pop() {
            let page = self.page(id);
            assert_eq!((page.parent, page.leases), (parent, holds[id.index()]));
            assert!(!page.tokens.is_empty());
            if self.is_full(id) {
                assert_eq!(
                    self.sibling_covering(id),
                    None,
                    "a full page is stored twice"
                );
            } else {
                assert!(page.children.is_empty() && page.leases <= 1);
            }
            if page.leases == 0 {
                assert_eq!(self.idle.get(&page.turn), Some(&id));
                let mut children = page.children.iter().map(|&child| self.page(child));
                assert!(children.all(|child| child.leases == 0 && child.turn < page.turn));
                idle += 1;
            }
            accounted.push(id);
            unvisited.extend(page.children.iter().map(|&child| (child, Parent::Page(id))));
        }
        assert_eq!(idle, self.idle.len());
        assert!(self.pages.len() <= self.capacity);
        accounted.sort();
        assert!(
            accounted
                .iter()
                .map(|id| id.index())
                .eq(0..self.pages.len()),
            "a page leaked or is in two places"
        );
    }
}
