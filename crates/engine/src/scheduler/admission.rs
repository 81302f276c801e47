//! The queue, and how a sequence leaves it: at once, after a restore, or once another has computed its prefix.

use reflexd_step::{Priority, Worth};

use super::Scheduler;
use crate::budget::Claim;
use crate::cache::{Copies, Found, Restoring};
use crate::reuse::Reuse;
use crate::sequence::{Ending, Sequence};
use crate::store::Load;

/// A request that has waited so many steps is overtaken no more.
const PATIENCE_STEPS: u64 = 64;

/// After so many a sequence computes what the device lacks.
const MOST_FAILED_RESTORES: usize = 3;

/// Each load has threads and buffers of its own, so further ones wait.
const MOST_LOADS: usize = 16;

/// A sequence whose slots are being filled. Neither its client nor a lack of pages can take them from it until that ends.
pub(super) struct Arrival {
    pub(super) sequence: Sequence,
    restoring: Restoring,
    load: Option<Box<dyn Load>>,
}

impl Scheduler {
    /// The best cached go first: they are soon done, and their pages cannot be evicted while they run.
    pub(super) fn enqueue(&mut self, mut sequence: Sequence) {
        sequence.uncached -= self.cache.find(&sequence.tokens, sequence.reusable()).len();
        let rank = |sequence: &Sequence| (sequence.priority, sequence.uncached);
        let stays_ahead = |other: &Sequence| {
            rank(other) <= rank(&sequence) || self.steps - other.arrival >= PATIENCE_STEPS
        };
        let place = self
            .waiting
            .iter()
            .rposition(stays_ahead)
            .map_or(0, |index| index + 1);
        self.waiting.insert(place, sequence);
    }

    /// Whether all sequences with a lease can go on, and a newcomer that resumes at some position of its known tokens.
    pub(super) fn has_room(&self, newcomer: Option<(&Found, std::ops::Range<usize>)>) -> bool {
        let running = self
            .running
            .iter()
            .map(|sequence| (sequence, sequence.lease.len()));
        let all = running.chain(
            self.arrivals
                .iter()
                .map(|arrival| (&arrival.sequence, arrival.restoring.len)),
        );
        self.cache.has_room(
            all.map(|(sequence, start)| (&sequence.lease, start..sequence.tokens.len())),
            newcomer,
        )
    }

    /// Starts waiting sequences in the queue's order. Returns the page copies that their leases need, and the claims of
    /// those that wait for a running one.
    pub(super) fn admit(&mut self) -> (Copies, Vec<Claim>) {
        let (mut copies, mut claims) = (Copies::default(), Vec::new());
        let mut index = 0;
        while self.running.len() + self.arrivals.len() < self.capacity.step_tokens
            && index < self.waiting.len()
        {
            if let Some(claim) = self.claim_on_a_leader(index) {
                let leader = &mut self.running[claim.sequence].lease;
                leader.marks.add(leader.len() + claim.tokens, Worth::Turn);
                claims.push(claim);
                index += 1;
            } else if self.waits_for_a_restore(&self.waiting[index]) {
                index += 1;
            } else if !self.start(index, &mut copies) {
                break;
            }
        }
        (copies, claims)
    }

    /// Leases pages for a waiting sequence, if there is room.
    fn start(&mut self, index: usize, copies: &mut Copies) -> bool {
        let candidate = &self.waiting[index];
        let (text, wanted) = (&candidate.tokens, candidate.reusable());
        let found = self.cache.find(text, wanted);
        if !self.has_room(Some((&found, found.len()..text.len()))) {
            self.cache.refresh(&found);
            return false;
        }
        let restore = match candidate.failed_restores < MOST_FAILED_RESTORES {
            true => self
                .cache
                .find_stored(text, wanted, &found, self.token_time),
            false => Err(None),
        };
        if restore
            .as_ref()
            .is_ok_and(|restore| !self.has_room(Some((&restore.start, restore.len..text.len()))))
        {
            return false;
        }
        let Some(mut sequence) = self.waiting.remove(index) else {
            return false;
        };
        // A decision's prompt is seldom sent again, and there are thousands.
        let is_worth_storing = sequence.priority == Priority::Bulk;
        match restore {
            Ok(restore) => {
                let restoring;
                (sequence.lease, restoring) =
                    self.cache.lease_for(restore, found.len(), &sequence.marks);
                sequence.lease.is_worth_storing = is_worth_storing;
                self.arrivals.push(Arrival {
                    sequence,
                    restoring,
                    load: None,
                });
            }
            Err(obstacle) => {
                sequence.lease = self.cache.lease(found, &sequence.marks, copies);
                sequence.lease.is_worth_storing = is_worth_storing;
                self.cache
                    .offer_pages(&sequence.lease, &sequence.tokens, 0..sequence.lease.len());
                sequence.start(Reuse {
                    device: sequence.lease.len(),
                    obstacle,
                    ..Reuse::default()
                });
                self.running.push(sequence);
            }
        }
        true
    }

    /// The tokens that a running sequence is about to compute, and that a waiting one could then reuse.
    fn claim_on_a_leader(&mut self, index: usize) -> Option<Claim> {
        let candidate = &mut self.waiting[index];
        let (text, wanted) = (&candidate.tokens, candidate.reusable());
        let found = self
            .running
            .iter()
            .enumerate()
            .find_map(|(sequence, leader)| {
                let next = leader.lease.len();
                // Comparing one token first rules out most pairs.
                if next >= wanted || text[next] != leader.tokens[next] {
                    return None;
                }
                let shared = text.shared_with(&leader.tokens).min(wanted);
                // The tree is walked once for each leader, and not in every step.
                let is_needed = || {
                    candidate.awaited == Some(shared) || self.cache.find(text, wanted).len() <= next
                };
                let own = Claim::own(sequence, text.len() - next, candidate.priority);
                (shared > next && is_needed()).then(|| {
                    (
                        Claim {
                            tokens: shared - next,
                            ..own
                        },
                        shared,
                    )
                })
            });
        candidate.awaited = found.map(|(_, shared)| shared);
        found.map(|(claim, _)| claim)
    }

    fn waits_for_a_restore(&self, candidate: &Sequence) -> bool {
        self.arrivals.iter().any(|Arrival { sequence, .. }| {
            let shared = candidate
                .tokens
                .shared_with(&sequence.tokens)
                .min(candidate.reusable());
            shared >= sequence.lease.len() + self.capacity.page_tokens
        })
    }

    pub(super) fn start_loads(&mut self) {
        let Some(store) = self.cache.store() else {
            return;
        };
        for arrival in self.arrivals.iter_mut().take(MOST_LOADS) {
            arrival
                .load
                .get_or_insert_with(|| store.load(arrival.restoring.targets.clone()));
        }
    }

    /// Moves on the sequences whose restores have ended.
    pub(super) fn land_arrivals(&mut self) {
        for mut arrival in std::mem::take(&mut self.arrivals) {
            let is_abandoned = arrival.sequence.is_abandoned();
            arrival
                .load
                .iter_mut()
                .filter(|_| is_abandoned)
                .for_each(|load| load.cancel());
            let Some(loaded) = arrival.load.as_mut().and_then(|load| load.outcome()) else {
                self.arrivals.push(arrival);
                continue;
            };
            let Arrival {
                mut sequence,
                restoring,
                ..
            } = arrival;
            sequence.failed_restores += usize::from(loaded < restoring.targets.len());
            match self
                .cache
                .end_restore(&mut sequence.lease, &sequence.tokens, &restoring, loaded)
            {
                _ if is_abandoned => sequence.end(Ending::Cancelled, &mut self.cache),
                Some(reuse) => {
                    sequence.start(reuse);
                    self.running.push(sequence);
                }
                None => self.waiting.push_front(sequence),
            }
        }
    }
}
