//! The pages of the layers that see only a window. Each belongs to a page of the prefix tree, but is evicted by itself.
//!
//! A sequence holds only those in its window. It can resume wherever all of a window's pages are still there.

use std::collections::HashMap;
use std::ops::Range;

use reflexd_step::{PageCopy, PageId, Worth, window_pages};

use crate::marks::Marks;
use crate::shelf::Shelf;

#[derive(Debug, Default)]
pub(crate) struct WindowLease {
    /// One for each page of the sequence. Those before `first` are no longer its own.
    pub(crate) pages: Vec<PageId>,
    first: usize,
}

pub(crate) struct Windows {
    tokens: usize,
    page_tokens: usize,
    /// The most pages that a sequence holds at once.
    most: usize,
    shelf: Shelf<PageId>,
    by_page: HashMap<PageId, u32>,
}

impl Windows {
    pub(crate) fn new(tokens: usize, pages: usize, page_tokens: usize, step_tokens: usize) -> Self {
        let most = window_pages(tokens, step_tokens, page_tokens);
        Self {
            tokens,
            page_tokens,
            most,
            shelf: Shelf::new(pages),
            by_page: HashMap::new(),
        }
    }

    /// The pages that the token at `position` reads and that others have written.
    pub(crate) fn seen_from(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.tokens) / self.page_tokens
            ..position.div_ceil(self.page_tokens)
    }

    /// Each sequence has computed and knows a range of positions. What they share counts for each, since they may part.
    pub(crate) fn has_room(&self, gaps: impl Iterator<Item = Range<usize>>, spare: usize) -> bool {
        let pages = |gap: Range<usize>| {
            gap.end.div_ceil(self.page_tokens) - self.seen_from(gap.start).start
        };
        gaps.map(|gap| pages(gap).min(self.most)).sum::<usize>() + spare <= self.shelf.capacity()
    }

    /// The last position up to `len` at which a sequence on this path can go on.
    pub(crate) fn resumable(&self, path: &[PageId], mut len: usize) -> usize {
        while let Some(lost) = self
            .seen_from(len)
            .rfind(|&index| !self.by_page.contains_key(&path[index]))
        {
            len = lost * self.page_tokens;
        }
        len
    }

    pub(crate) fn of(&self, page: PageId) -> Option<PageId> {
        self.by_page.get(&page).copied().map(PageId)
    }

    /// The positions at which a sequence needs a page in order to resume.
    fn seeing(&self, index: usize) -> Range<usize> {
        index * self.page_tokens + 1..((index + 1) * self.page_tokens).saturating_add(self.tokens)
    }

    /// Holds the window at `len`, as far as it is in `whole` pages. The conversation still has a use for the earlier
    /// windows that it marks, and for its last lasting one.
    pub(crate) fn lease(&mut self, whole: &[PageId], len: usize, marks: &Marks) -> WindowLease {
        let (first, mut last_lasting) = (self.seen_from(len).start, None);
        for (index, page) in whole[..first].iter().enumerate().rev() {
            let Some(&id) = self.by_page.get(page) else {
                continue;
            };
            let is_in_the_last = self.shelf.worth(id) == Worth::Lasting
                && self.seeing(index).end > *last_lasting.get_or_insert(index) * self.page_tokens;
            match is_in_the_last || marks.has_lasting(self.seeing(index)) {
                true => self.shelf.promote(id, Worth::Turn),
                false => self.shelf.supersede(id),
            }
        }
        let held = whole[first..]
            .iter()
            .map(|page| self.by_page[page])
            .inspect(|&id| self.shelf.hold(id));
        WindowLease {
            pages: std::iter::repeat_n(0, first)
                .chain(held)
                .map(PageId)
                .collect(),
            first,
        }
    }

    /// Holds the window at `len`, with an empty page in place of each that is not under `path`.
    pub(crate) fn lease_with_gaps(&mut self, path: &[PageId], len: usize) -> WindowLease {
        let seen = self.seen_from(len);
        let (mut lease, mut gaps) = (
            WindowLease {
                pages: vec![PageId(0); seen.end],
                first: seen.start,
            },
            Vec::new(),
        );
        for index in seen {
            match path.get(index).and_then(|&page| self.of(page)) {
                Some(page) => {
                    self.shelf.hold(page.0);
                    lease.pages[index] = page;
                }
                None => gaps.push(index),
            }
        }
        gaps.iter()
            .for_each(|&index| lease.pages[index] = self.take());
        lease
    }

    /// For the lease's last `page`, which is a copy too. Copies are made in order, so the next lease may copy this one.
    pub(crate) fn append_copy(
        &mut self,
        lease: &mut WindowLease,
        page: PageId,
        from: PageId,
    ) -> Option<PageCopy> {
        self.reserve(lease, lease.pages.len() + 1);
        let to = *lease.pages.last()?;
        self.by_page.insert(page, to.0);
        self.shelf.set_place(to.0, Some(page));
        (to != from).then_some(PageCopy { from, to })
    }

    pub(crate) fn reserve(&mut self, lease: &mut WindowLease, pages: usize) {
        while lease.pages.len() < pages {
            lease.pages.push(self.take());
        }
    }

    pub(crate) fn trim(&mut self, lease: &mut WindowLease, pages: usize) {
        lease
            .pages
            .drain(pages..)
            .for_each(|unused| self.shelf.let_go(unused.0));
    }

    fn take(&mut self) -> PageId {
        let (id, evicted) = self.shelf.take();
        evicted.inspect(|page| _ = self.by_page.remove(page));
        PageId(id)
    }

    /// Lets others find what has been computed, and lets go of what the window has left behind.
    pub(crate) fn publish(
        &mut self,
        lease: &mut WindowLease,
        path: &[PageId],
        computed: Range<usize>,
        marks: &Marks,
    ) {
        let written = computed.start / self.page_tokens..computed.end.div_ceil(self.page_tokens);
        for (&page, own) in path[written.clone()].iter().zip(&mut lease.pages[written]) {
            // The page may have been merged with a twin that has one already.
            let id = *self.by_page.entry(page).or_insert(own.0);
            self.shelf.hold(id);
            self.shelf.set_place(id, Some(page));
            self.shelf.let_go(std::mem::replace(own, PageId(id)).0);
        }
        self.slide(
            lease,
            self.seen_from(computed.end).start,
            marks,
            Worth::Chance,
        );
    }

    pub(crate) fn release(&mut self, mut lease: WindowLease, marks: &Marks, worth: Worth) {
        let end = lease.pages.len();
        self.slide(&mut lease, end, marks, worth);
    }

    fn slide(&mut self, lease: &mut WindowLease, first: usize, marks: &Marks, least: Worth) {
        for index in std::mem::replace(&mut lease.first, first)..first {
            let worth = marks
                .best_in(self.seeing(index))
                .map_or(least, |worth| worth.max(least));
            self.shelf.promote(lease.pages[index].0, worth);
            self.shelf.let_go(lease.pages[index].0);
        }
    }

    /// The page has left the tree.
    pub(crate) fn forget(&mut self, page: PageId) {
        self.by_page
            .remove(&page)
            .inspect(|&id| self.shelf.set_place(id, None));
    }
}

#[cfg(test)]
impl Windows {
    pub(crate) fn assert_consistent<'a>(&self, leases: impl Iterator<Item = &'a WindowLease>) {
        let held: Vec<u32> = leases
            .flat_map(|lease| &lease.pages[lease.first..])
            .map(|page| page.0)
            .collect();
        self.shelf.assert_consistent(&held, self.by_page.len());
        assert!(
            self.by_page
                .iter()
                .all(|(page, &id)| self.shelf.place(id) == Some(page))
        );
    }
}
