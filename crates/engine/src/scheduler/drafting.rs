//! Adds drafts to a step's decoding sequences, out of the tokens and pages that it has to spare.

use reflexd_step::SidePool;

use super::Scheduler;

/// A recurrent state cannot be wound back, so a draft that fails halfway is computed twice.
const RECURRENT_COST_FACTOR: f32 = 2.0;

impl Scheduler {
    /// Adds each running sequence's drafted tokens to its count in `scheduled`.
    pub(super) fn add_drafts(&mut self, scheduled: &mut [usize]) {
        if self.propose_drafts(scheduled) == 0 {
            return;
        }

        // Drafts are not worth a preemption, so all are dropped if their pages do not fit.
        let has_room = self.has_room(None);
        for (sequence, count) in self.running.iter_mut().zip(scheduled) {
            if sequence.num_drafted() == 0 {
                continue;
            }
            if has_room {
                let end = sequence.tokens.len();
                *count = self.cache.reserve_draft(&mut sequence.lease, end);
            }
            sequence.truncate_draft(*count - 1);
        }
    }

    /// Lets the sequences draft, oldest first. Returns how many tokens they have drafted in all.
    fn propose_drafts(&mut self, scheduled: &[usize]) -> usize {
        let Some(speculation) = &self.speculation else {
            return 0;
        };
        let num_decoding = self
            .running
            .iter()
            .filter(|sequence| sequence.is_decoding())
            .count();
        let mut cost = speculation.cost.relative(num_decoding.max(1));
        if matches!(self.capacity.side, SidePool::States { .. }) {
            cost *= RECURRENT_COST_FACTOR;
        }

        let budget = self.capacity.step_tokens - scheduled.iter().sum::<usize>();
        let mut drafted = 0;
        for (sequence, &count) in self.running.iter_mut().zip(scheduled) {
            if count == 1 {
                drafted += sequence.draft(&speculation.history, cost, budget - drafted);
            }
        }
        drafted
    }
}
