//! The prefix tree together with the side pool that a model may have, which limits where a sequence can resume.

mod offers;
mod outlook;
mod restore;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use reflexd_step::{Capacity, Mark, PageCopy, PageId, SidePool, StateMove, Worth};

pub(crate) use self::outlook::Outlook;
pub(crate) use self::restore::Restoring;
use crate::marks::Marks;
use crate::prefix_tree::{Match, PageLease, PrefixTree};
use crate::snapshots::{Snapshot, Snapshots, StateLease};
use crate::store::Store;
use crate::text::Text;
use crate::windows::{WindowLease, Windows};

/// A snapshot also serves the marks up to so many tokens after it, each of which would otherwise cost a step.
const NEAR_TOKENS: usize = 4;

/// A hold on all that a sequence has computed, until it is given back with [`Cache::release`].
#[derive(Debug, Default)]
#[must_use]
pub(crate) struct Lease {
    pages: PageLease,
    window: WindowLease,
    state: StateLease,
    pub(crate) marks: Marks,
    /// The tokens that were on the device when it began.
    reused: usize,
    pub(crate) is_worth_storing: bool,
}

impl Lease {
    fn marked(marks: &[Mark], reused: usize) -> Self {
        let mut lease = Self {
            reused,
            ..Self::default()
        };
        marks
            .iter()
            .for_each(|mark| lease.marks.add(mark.position, mark.worth));
        lease
    }

    /// The number of tokens computed.
    pub(crate) fn len(&self) -> usize {
        self.pages.len()
    }

    pub(crate) fn pages(&self) -> &[PageId] {
        self.pages.pages()
    }

    pub(crate) fn window_pages(&self) -> &[PageId] {
        &self.window.pages
    }

    pub(crate) fn state(&self) -> Option<StateMove> {
        self.state.movement()
    }
}

/// The longest prefix of some tokens at which a sequence can resume. Good until the cache next changes.
pub(crate) struct Found {
    pages: Match,
    snapshots: Vec<Snapshot>,
    /// How many of the tokens the tree has, which may be more.
    seen: usize,
}

impl Found {
    pub(crate) fn len(&self) -> usize {
        self.pages.len()
    }
}

/// What must be copied before new leases are used.
#[derive(Default)]
pub(crate) struct Copies {
    pub(crate) pages: Vec<PageCopy>,
    pub(crate) window_pages: Vec<PageCopy>,
}

enum Side {
    None,
    Windows(Windows),
    Snapshots(Snapshots),
}

pub(crate) struct Cache {
    page_tokens: usize,
    step_tokens: usize,
    tree: PrefixTree,
    side: Side,
    store: Option<Arc<dyn Store>>,
    pub(crate) now: Duration,
}

impl Cache {
    pub(crate) fn new(
        Capacity {
            pages,
            page_tokens,
            step_tokens,
            side,
        }: Capacity,
        store: Option<Arc<dyn Store>>,
    ) -> Self {
        let side = match side {
            SidePool::None => Side::None,
            SidePool::Window { tokens, pages } => {
                Side::Windows(Windows::new(tokens, pages, page_tokens, step_tokens))
            }
            SidePool::States { slots } => Side::Snapshots(Snapshots::new(slots, page_tokens)),
        };
        Self {
            page_tokens,
            step_tokens,
            tree: PrefixTree::new(pages, page_tokens),
            side,
            store,
            now: Duration::ZERO,
        }
    }

    pub(crate) fn store(&self) -> Option<&dyn Store> {
        self.store.as_deref()
    }

    /// The pages that hold tokens, and those that a new lease could take.
    pub(crate) fn filled_and_available(&self) -> (usize, usize) {
        (self.tree.filled(), self.tree.available())
    }

    /// Looks on the device for the first `wanted` tokens.
    pub(crate) fn find(&self, text: &Text, wanted: usize) -> Found {
        let (root, tokens) = (text.root(), &text[..wanted]);
        let longest = self.tree.find(root, tokens);
        let (seen, mut snapshots) = (longest.len(), Vec::new());
        let len = match &self.side {
            Side::None => seen,
            Side::Windows(windows) => windows.resumable(&longest.path(), seen),
            Side::Snapshots(all) => {
                snapshots = all.along(root, &longest.path(), &tokens[..seen]);
                snapshots.last().map_or(0, |snapshot| snapshot.position)
            }
        };
        Found {
            pages: if len == seen {
                longest
            } else {
                self.tree.find(root, &tokens[..len])
            },
            snapshots,
            seen,
        }
    }

    /// Whether these leases and a new one can all close the gaps between where their sequences resume and what they know.
    /// Future tokens reserve nothing.
    pub(crate) fn has_room<'a>(
        &self,
        leases: impl Iterator<Item = (&'a Lease, Range<usize>)> + Clone,
        newcomer: Option<(&Found, Range<usize>)>,
    ) -> bool {
        // A spare page for each of the others, or the newcomer would be preempted at the next page boundary.
        let spare = if newcomer.is_some() {
            leases.clone().count()
        } else {
            0
        };
        let owed = leases
            .clone()
            .map(|(lease, gap)| self.tree.pages_for(gap.end) - lease.pages().len());
        let cost = newcomer
            .as_ref()
            .map(|(found, gap)| self.tree.cost(&found.pages, gap.end));
        let gaps = leases
            .map(|(_, gap)| gap)
            .chain(newcomer.map(|(_, gap)| gap));
        let fits_beside = match &self.side {
            Side::None => true,
            Side::Windows(windows) => windows.has_room(gaps, spare),
            Side::Snapshots(snapshots) => snapshots.has_room(gaps.count()),
        };
        fits_beside && owed.chain(cost).sum::<usize>() + spare <= self.tree.available()
    }

    /// Keeps what a waiting sequence will resume from.
    pub(crate) fn refresh(&mut self, found: &Found) {
        if let (Side::Snapshots(snapshots), Some(&last)) = (&mut self.side, found.snapshots.last())
        {
            snapshots.refresh(last);
        }
    }

    pub(crate) fn lease(&mut self, found: Found, marks: &[Mark], copies: &mut Copies) -> Lease {
        let (mut lease, len) = (Lease::marked(marks, found.len()), found.len());
        // Two requests part there, and a third may.
        lease.marks.add(
            found.seen,
            if found.seen - len >= self.page_tokens {
                Worth::Lasting
            } else {
                Worth::Turn
            },
        );
        let mut window_source = None;
        match &mut self.side {
            Side::None => {}
            Side::Windows(windows) => {
                lease.window = windows.lease(found.pages.whole(), len, &lease.marks);
                window_source = found.pages.part().and_then(|page| windows.of(page));
            }
            Side::Snapshots(snapshots) => {
                let worth = lease
                    .marks
                    .take(len..len + NEAR_TOKENS + 1)
                    .unwrap_or(Worth::Turn);
                lease.state = snapshots.lease(&found.snapshots, &lease.marks, worth);
            }
        }
        let (pages, copy) = self.tree.lease(found.pages, self.now);
        copies.pages.extend(copy);
        self.forget_lost_pages();
        if let (Side::Windows(windows), Some(source), Some(&page)) =
            (&mut self.side, window_source, pages.pages().last())
        {
            copies
                .window_pages
                .extend(windows.append_copy(&mut lease.window, page, source));
        }
        Lease { pages, ..lease }
    }

    /// Makes room for up to `count` more of the `known` tokens, and returns for how many. The caller has checked `has_room`.
    pub(crate) fn reserve(&mut self, lease: &mut Lease, count: usize, known: usize) -> usize {
        let mut span: Range<usize> = lease.len()..lease.len() + count;
        if span.is_empty() {
            return 0;
        } else if let Side::Snapshots(_) = self.side {
            span.end = lease.marks.end_of(span.clone(), known);
        }
        self.tree.reserve(&mut lease.pages, span.end);
        self.forget_lost_pages();
        match &mut self.side {
            Side::None => {}
            Side::Windows(windows) => windows.reserve(&mut lease.window, lease.pages.pages().len()),
            Side::Snapshots(snapshots) => snapshots.reserve(&mut lease.state),
        }
        span.len()
    }

    /// Likewise up to `end`, for tokens that may turn out wrong.
    pub(crate) fn reserve_draft(&mut self, lease: &mut Lease, end: usize) -> usize {
        if let Side::Snapshots(snapshots) = &mut self.side {
            snapshots.reserve_apart(&mut lease.state);
        }
        self.reserve(lease, end - lease.len(), end)
    }

    /// Publishes the first `right` tokens of the `computed`, or none that are new if a recurrent state is past them.
    pub(crate) fn publish_draft(
        &mut self,
        lease: &mut Lease,
        text: &Text,
        right: usize,
        computed: usize,
    ) {
        match &mut self.side {
            Side::Snapshots(snapshots) if right < computed => snapshots.revert(&mut lease.state),
            _ => self.publish(lease, text, right),
        }
        self.tree.trim(&mut lease.pages);
        if let Side::Windows(windows) = &mut self.side {
            windows.trim(&mut lease.window, lease.pages.pages().len());
        }
        self.forget_lost_pages();
    }

    /// Records that the lease now holds the first `len` tokens, which lets other requests find them.
    pub(crate) fn publish(&mut self, lease: &mut Lease, text: &Text, len: usize) {
        let (computed, first_state) =
            (lease.len()..len, lease.state().and_then(|state| state.from));
        self.publish_from(lease, text, computed.clone());
        // What it resumed from counts as used in the tiers too. Until now its last page may have awaited a copy.
        if computed.start == lease.reused && lease.reused > 0 && !computed.is_empty() {
            self.offer_window(lease, text, lease.reused);
            first_state.inspect(|&slot| self.offer_snapshot(lease, text, lease.reused, slot));
        }
        if let Side::Windows(_) = self.side {
            for mark in lease.marks.likely_in(computed.start + 1..len + 1) {
                self.offer_window(lease, text, mark);
            }
        }
    }

    /// A window's pages are new in `written`, and the tree's up to its end.
    fn publish_from(&mut self, lease: &mut Lease, text: &Text, written: Range<usize>) {
        let computed = lease.len()..written.end;
        self.tree.publish(&mut lease.pages, &text[..written.end]);
        self.forget_lost_pages();
        self.offer_pages(lease, text, computed);
        match &mut self.side {
            Side::None => {}
            Side::Windows(windows) => windows.publish(
                &mut lease.window,
                lease.pages.pages(),
                written,
                &lease.marks,
            ),
            Side::Snapshots(snapshots) => {
                snapshots.advance(&mut lease.state);
                let worth = lease.marks.take(written.end..written.end + 1);
                worth.inspect(|&worth| self.keep_snapshot(lease, text, worth));
            }
        }
    }

    fn keep_snapshot(&mut self, lease: &Lease, text: &Text, worth: Worth) {
        if let Side::Snapshots(snapshots) = &mut self.side
            && let Some(slot) = snapshots.keep(
                &lease.state,
                text.root(),
                lease.pages(),
                &text[..lease.len()],
                worth,
            )
            && worth > Worth::Chance
        {
            self.offer_snapshot(lease, text, lease.len(), slot);
        }
    }

    /// Ends a lease on a prefix of `text`.
    pub(crate) fn release(&mut self, lease: Lease, text: &Text, outlook: Outlook) {
        if let Some(worth) = outlook.worth() {
            self.keep_snapshot(&lease, text, worth);
            self.offer_window(&lease, text, lease.len());
        }
        let [trunk, own] = outlook
            .grace(lease.reused, lease.len())
            .map(|grace| self.now + grace);
        match &mut self.side {
            Side::None => {}
            Side::Windows(windows) => windows.release(
                lease.window,
                &lease.marks,
                outlook.worth().unwrap_or(Worth::Chance),
            ),
            Side::Snapshots(snapshots) => snapshots.release(lease.state),
        }
        let trunk_pages = lease.reused / self.page_tokens;
        self.tree.release(
            lease.pages,
            |index| if index < trunk_pages { trunk } else { own },
        );
        self.forget_lost_pages();
    }

    fn forget_lost_pages(&mut self) {
        for page in self.tree.take_lost() {
            match &mut self.side {
                Side::None => {}
                Side::Windows(windows) => windows.forget(page),
                Side::Snapshots(snapshots) => snapshots.forget(page),
            }
        }
    }
}

#[cfg(test)]
impl Cache {
    /// Panics if anything has leaked, or disagrees with `leases`, each given with its tokens.
    pub(crate) fn assert_consistent<'a>(
        &self,
        leases: impl Iterator<Item = (&'a Lease, &'a [reflexd_step::Token])> + Clone,
    ) {
        self.tree
            .assert_consistent(leases.clone().map(|(lease, tokens)| (&lease.pages, tokens)));
        match &self.side {
            Side::None => {}
            Side::Windows(windows) => {
                windows.assert_consistent(leases.map(|(lease, _)| &lease.window))
            }
            Side::Snapshots(snapshots) => {
                snapshots.assert_consistent(leases.map(|(lease, _)| &lease.state))
            }
        }
    }
}
