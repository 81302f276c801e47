//! The states of recurrent layers. A state sums up a whole prefix, so a sequence can resume only where one was kept.
//!
//! A snapshot hangs in the prefix tree under the last full page of its prefix, and goes when that page does. Taking one
//! copies nothing: the sequence leaves its slot behind, and its next step writes to another.

use std::collections::HashMap;

use reflexd_step::{PageId, StateMove, Token, Worth};

use crate::marks::Marks;
use crate::prefix_tree::Parent;
use crate::shelf::Shelf;
use crate::text::Key;

/// A sequence may read one slot and write another.
const SLOTS_A_SEQUENCE: usize = 2;

#[derive(Debug, Default)]
pub(crate) struct StateLease {
    /// The state after the tokens computed so far.
    current: Option<u32>,
    /// Where the coming step puts it, unless it may be changed in place.
    next: Option<u32>,
}

impl StateLease {
    pub(crate) fn movement(&self) -> Option<StateMove> {
        self.next.or(self.current).map(|to| StateMove {
            from: self.current,
            to,
        })
    }
}

#[derive(PartialEq)]
struct Place {
    page: Parent,
    /// The tokens after that page.
    tail: Vec<Token>,
}

/// A snapshot on some path.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot {
    pub(crate) position: usize,
    slot: u32,
}

pub(crate) struct Snapshots {
    page_tokens: usize,
    shelf: Shelf<Place>,
    by_page: HashMap<Parent, Vec<u32>>,
}

impl Snapshots {
    pub(crate) fn new(slots: usize, page_tokens: usize) -> Self {
        Self {
            page_tokens,
            shelf: Shelf::new(slots),
            by_page: HashMap::new(),
        }
    }

    /// One slot is left over, for the snapshot that the next in the queue will resume from.
    pub(crate) fn has_room(&self, sequences: usize) -> bool {
        sequences <= 1 || sequences * SLOTS_A_SEQUENCE < self.shelf.capacity()
    }

    /// Counts as a use.
    pub(crate) fn refresh(&mut self, snapshot: Snapshot) {
        self.shelf.promote(snapshot.slot, Worth::Turn);
    }

    /// Those of all prefixes of `tokens`, whose pages are `path`. The longest comes last.
    pub(crate) fn along(&self, root: Key, path: &[PageId], tokens: &[Token]) -> Vec<Snapshot> {
        let mut found = Vec::new();
        let pages =
            std::iter::once(Parent::Root(root)).chain(path.iter().copied().map(Parent::Page));
        for (start, page) in (0..=tokens.len()).step_by(self.page_tokens).zip(pages) {
            let matching = self
                .under(page)
                .filter(|(_, place)| tokens[start..].starts_with(&place.tail));
            found.extend(matching.map(|(slot, place)| Snapshot {
                position: start + place.tail.len(),
                slot,
            }));
        }
        found.sort_by_key(|snapshot| snapshot.position);
        found
    }

    fn under(&self, page: Parent) -> impl Iterator<Item = (u32, &Place)> {
        self.by_page
            .get(&page)
            .into_iter()
            .flatten()
            .filter_map(|&slot| Some((slot, self.shelf.place(slot)?)))
    }

    /// Resumes from the last of `along`. The conversation still has a use for those it marks, and for its last lasting one.
    pub(crate) fn lease(&mut self, along: &[Snapshot], marks: &Marks, worth: Worth) -> StateLease {
        let Some((last, earlier)) = along.split_last() else {
            return StateLease::default();
        };
        let last_lasting = earlier
            .iter()
            .rposition(|snapshot| self.shelf.worth(snapshot.slot) == Worth::Lasting);
        for (index, &snapshot) in earlier.iter().enumerate() {
            match Some(index) == last_lasting
                || marks.has_lasting(snapshot.position..snapshot.position + 1)
            {
                true => self.refresh(snapshot),
                false => self.shelf.supersede(snapshot.slot),
            }
        }
        self.shelf.hold(last.slot);
        self.shelf.promote(last.slot, worth);
        StateLease {
            current: Some(last.slot),
            next: None,
        }
    }

    pub(crate) fn reserve(&mut self, lease: &mut StateLease) {
        if lease
            .current
            .is_none_or(|slot| self.shelf.place(slot).is_some())
        {
            self.reserve_apart(lease);
        }
    }

    /// Makes the coming step leave the present state as it is.
    pub(crate) fn reserve_apart(&mut self, lease: &mut StateLease) {
        if lease.next.is_none() {
            let (slot, evicted) = self.shelf.take();
            if let Some(Place { page, .. }) = evicted
                && let Some(slots) = self.by_page.get_mut(&page)
            {
                slots.retain(|&other| other != slot);
                if slots.is_empty() {
                    self.by_page.remove(&page);
                }
            }
            lease.next = Some(slot);
        }
    }

    /// The step counts for nothing.
    pub(crate) fn revert(&mut self, lease: &mut StateLease) {
        lease.next.take().inspect(|&slot| self.shelf.let_go(slot));
    }

    /// The step has run.
    pub(crate) fn advance(&mut self, lease: &mut StateLease) {
        if let Some(earlier) = lease
            .next
            .take()
            .and_then(|next| lease.current.replace(next))
        {
            self.shelf.let_go(earlier);
        }
    }

    /// Makes the state a snapshot of `tokens`, unless they have one. Returns the snapshot's slot.
    pub(crate) fn keep(
        &mut self,
        lease: &StateLease,
        root: Key,
        path: &[PageId],
        tokens: &[Token],
        worth: Worth,
    ) -> Option<u32> {
        let own = lease.current?;
        let full_pages = tokens.len() / self.page_tokens;
        let tail = tokens[full_pages * self.page_tokens..].to_vec();
        let place = Place {
            page: Parent::at_the_end(root, &path[..full_pages]),
            tail,
        };
        let known = self
            .under(place.page)
            .find(|(_, other)| **other == place)
            .map(|(slot, _)| slot);
        if known.is_none() {
            self.by_page.entry(place.page).or_default().push(own);
            self.shelf.set_place(own, Some(place));
        }
        let slot = known.unwrap_or(own);
        self.shelf.promote(slot, worth);
        Some(slot)
    }

    /// What has not been kept is lost.
    pub(crate) fn release(&mut self, lease: StateLease) {
        lease
            .current
            .into_iter()
            .chain(lease.next)
            .for_each(|slot| self.shelf.let_go(slot));
    }

    /// The page has left the tree.
    pub(crate) fn forget(&mut self, page: PageId) {
        self.by_page
            .remove(&Parent::Page(page))
            .into_iter()
            .flatten()
            .for_each(|slot| self.shelf.set_place(slot, None));
    }
}

#[cfg(test)]
impl Snapshots {
    pub(crate) fn assert_consistent<'a>(&self, leases: impl Iterator<Item = &'a StateLease>) {
        let held: Vec<u32> = leases
            .flat_map(|lease| [lease.current, lease.next])
            .flatten()
            .collect();
        self.shelf
            .assert_consistent(&held, self.by_page.values().map(Vec::len).sum());
        assert!(
            self.by_page
                .keys()
                .all(|&page| self.under(page).all(|(_, place)| place.page == page))
        );
    }
}
