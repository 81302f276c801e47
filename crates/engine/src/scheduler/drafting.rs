//! Adds drafts to the streams of a step, out of the tokens and pages that it has to spare.

use reflexd_step::SidePool;

use super::Scheduler;

/// A recurrent state cannot be wound back, so a draft that fails halfway is computed twice.
const RECURRENT_SURCHARGE: f32 = 2.0;

impl Scheduler {
    /// Raises the grants by the tokens that are drafted.
    pub(super) fn add_drafts(&mut self, grants: &mut [usize]) {
        let Some(speculation) = &self.speculation else {
            return;
        };
        let streams = self
            .running
            .iter()
            .filter(|sequence| sequence.is_streaming())
            .count();
        let is_recurrent = matches!(self.capacity.side, SidePool::States { .. });
        let price = speculation.price.among(streams.max(1))
            * if is_recurrent {
                RECURRENT_SURCHARGE
            } else {
                1.0
            };
        let spare = self.capacity.step_tokens - grants.iter().sum::<usize>();
        let mut left = spare;
        for (sequence, _) in self
            .running
            .iter_mut()
            .zip(&*grants)
            .filter(|(_, grant)| **grant == 1)
        {
            left -= sequence.draft(&speculation.archive, price, left);
        }
        if left == spare {
            return;
        }
        let has_room = self.has_room(None);
        for (sequence, grant) in self
            .running
            .iter_mut()
            .zip(grants)
            .filter(|(sequence, _)| sequence.drafted() > 0)
        {
            if has_room {
                *grant = self
                    .cache
                    .reserve_draft(&mut sequence.lease, sequence.tokens.len());
            }
            sequence.shorten_draft(*grant - 1);
        }
    }
}
