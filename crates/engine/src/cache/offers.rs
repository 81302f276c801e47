//! Tells the tiers below the device what is worth keeping, and which slots are about to change.

use std::ops::Range;
use std::time::Duration;

use reflexd_step::{PageId, StepPlan};

use super::{Cache, Lease, Side};
use crate::store::{Pool, Resident, Slot};
use crate::text::Text;

/// The pages that so many full steps would evict are saved ahead of time.
const STEPS_AHEAD: usize = 2;

/// A prefix is offered at each use, in case a tier has lost it, but a busy trunk no more often than this.
const OFFER_AGAIN_AFTER: Duration = Duration::from_secs(1);

impl Cache {
    fn offer(&self, lease: &Lease, residents: impl Iterator<Item = Resident>) {
        let Some(store) = self.store.as_ref().filter(|_| lease.is_worth_storing) else {
            return;
        };
        let residents: Vec<Resident> = residents.collect();
        if !residents.is_empty() {
            store.offer(residents);
        }
    }

    /// The pages that these positions have filled.
    pub(crate) fn offer_pages(&mut self, lease: &Lease, text: &Text, positions: Range<usize>) {
        if self.store.is_none() || !lease.is_worth_storing {
            return;
        }
        let since = self.now.saturating_sub(OFFER_AGAIN_AFTER);
        let pages = positions.start / self.page_tokens..positions.end / self.page_tokens;
        let due: Vec<usize> = pages
            .filter(|&index| self.tree.is_due(lease.pages()[index], since, self.now))
            .collect();
        let page = |index| Resident {
            block: text.page(Pool::Pages, index),
            index: lease.pages()[index].0,
        };
        self.offer(lease, due.into_iter().map(page));
    }

    /// What is left of the window at the last page boundary up to `position`.
    pub(super) fn offer_window(&self, lease: &Lease, text: &Text, position: usize) {
        let Side::Windows(windows) = &self.side else {
            return;
        };
        let page = |index| {
            let PageId(own) = windows.of(lease.pages()[index])?;
            Some(Resident {
                block: text.page(Pool::Windows, index),
                index: own,
            })
        };
        self.offer(
            lease,
            windows
                .seen_from(position - position % self.page_tokens)
                .filter_map(page),
        );
    }

    /// The snapshot of the lease's first `len` tokens, and the page that it ends in.
    pub(super) fn offer_snapshot(&self, lease: &Lease, text: &Text, len: usize, slot: u32) {
        let tail = |pool, index| Resident {
            block: text.tail(pool, len),
            index,
        };
        let partial = lease
            .pages()
            .get(len / self.page_tokens)
            .filter(|_| !len.is_multiple_of(self.page_tokens));
        self.offer(
            lease,
            partial
                .map(|page| tail(Pool::Pages, page.0))
                .into_iter()
                .chain([tail(Pool::States, slot)]),
        );
    }

    /// Must come before the plan is run.
    pub(crate) fn make_way_for(&self, plan: &StepPlan<'_>) {
        let Some(store) = &self.store else { return };
        let slot = |pool| {
            move |page: &PageId| Slot {
                pool,
                index: page.0,
            }
        };
        let mut written: Vec<Slot> = plan
            .copies
            .iter()
            .map(|copy| &copy.to)
            .map(slot(Pool::Pages))
            .collect();
        written.extend(
            plan.window_copies
                .iter()
                .map(|copy| &copy.to)
                .map(slot(Pool::Windows)),
        );
        for span in &plan.spans {
            let pages = span.positions.start / self.page_tokens
                ..span.positions.end.div_ceil(self.page_tokens);
            written.extend(span.pages[pages.clone()].iter().map(slot(Pool::Pages)));
            written.extend(
                span.window_pages
                    .get(pages)
                    .into_iter()
                    .flatten()
                    .map(slot(Pool::Windows)),
            );
            written.extend(span.state.map(|state| Slot {
                pool: Pool::States,
                index: state.to,
            }));
        }
        store.vacate(&written);
        let victims = self
            .tree
            .victims(self.tree.pages_for(STEPS_AHEAD * self.step_tokens));
        store.anticipate(victims.map(|page| slot(Pool::Pages)(&page)).collect());
    }
}
