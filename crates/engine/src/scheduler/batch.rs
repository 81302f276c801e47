//! One step of the running sequences: plans their batch, has it run and commits its output.

use std::time::Duration;

use reflexd_step::{Executor, Pick, StepError, StepOutput, StepPlan, Token};

use super::Scheduler;
use super::budget::{self, Claim};
use crate::cache::Copies;
use crate::listener::Ending;
use crate::sequence::Sequence;

/// The time that prefill takes for a token is averaged over about this many steps.
const TIMED_STEPS: u32 = 8;

impl Scheduler {
    /// `waiting_claims` are those of the sequences that wait for a running one's prefix.
    pub(super) fn run_batch(
        &mut self,
        executor: &mut dyn Executor,
        copies: &Copies,
        waiting_claims: &[Claim],
    ) -> Result<(), StepError> {
        self.num_steps += 1;
        let planning_start = (self.clock)();
        let is_decode_only = self.running.iter().all(Sequence::is_decoding);

        let mut scheduled = self.schedule_tokens(waiting_claims);
        self.add_drafts(&mut scheduled);
        let plan = self.plan(copies, &scheduled);
        self.cache.evict_slots_written_by(&plan);

        let run_start = (self.clock)();
        let output = executor.run(&plan)?;
        let now = (self.clock)();
        self.cache.now = now;

        if is_decode_only && let Some(speculation) = &mut self.speculation {
            // The time spent on drafting is part of a draft's cost.
            let elapsed = now.saturating_sub(planning_start);
            speculation.cost.record(scheduled.iter().sum(), elapsed);
        } else {
            self.record_prefill_time(now.saturating_sub(run_start), &scheduled);
        }

        self.commit(&scheduled, output);
        Ok(())
    }

    /// Decides how many tokens each running sequence computes, and reserves their pages.
    fn schedule_tokens(&mut self, waiting_claims: &[Claim]) -> Vec<usize> {
        let mut claims = Vec::with_capacity(self.running.len());
        for (index, sequence) in self.running.iter().enumerate() {
            let tokens = sequence.num_uncomputed();
            claims.push(Claim::own(index, tokens, sequence.priority));
        }

        let mut scheduled = budget::divide(&claims, waiting_claims, self.capacity.step_tokens);
        for (sequence, count) in self.running.iter_mut().zip(&mut scheduled) {
            let known_len = sequence.tokens.len();
            *count = self.cache.reserve(&mut sequence.lease, *count, known_len);
        }
        scheduled
    }

    fn plan<'a>(&'a self, copies: &'a Copies, scheduled: &[usize]) -> StepPlan<'a> {
        let spans = self
            .running
            .iter()
            .zip(scheduled)
            .filter(|&(_, &count)| count > 0)
            .map(|(sequence, &count)| sequence.span(count))
            .collect();
        StepPlan {
            copies: &copies.pages,
            window_copies: &copies.window_pages,
            spans,
            upcoming: self.upcoming_tokens(scheduled),
        }
    }

    /// The known tokens that the step after this one would be given.
    fn upcoming_tokens(&self, scheduled: &[usize]) -> Vec<&[Token]> {
        let mut claims = Vec::new();
        let mut upcoming = Vec::new();
        for (sequence, &count) in self.running.iter().zip(scheduled) {
            let remaining = sequence.num_uncomputed_after(count);
            if remaining > 0 {
                claims.push(Claim::own(claims.len(), remaining, sequence.priority));
                upcoming.push(&sequence.tokens[sequence.lease.len() + count..]);
            }
        }

        let next_scheduled = budget::divide(&claims, &[], self.capacity.step_tokens);
        for (known, count) in upcoming.iter_mut().zip(next_scheduled) {
            *known = &known[..count.min(known.len())];
        }
        upcoming
    }

    fn record_prefill_time(&mut self, elapsed: Duration, scheduled: &[usize]) {
        // A step of short spans alone says little about the speed of prefill.
        let min_chunk = self.capacity.page_tokens.min(self.capacity.step_tokens);
        if scheduled.iter().all(|&count| count < min_chunk) {
            return;
        }

        let num_tokens: usize = scheduled.iter().sum();
        let token_time = elapsed / num_tokens as u32;
        let previous = self.prefill_token_time.unwrap_or(token_time);
        self.prefill_token_time = Some((previous * (TIMED_STEPS - 1) + token_time) / TIMED_STEPS);
    }

    /// Hands each running sequence its part of the output, and ends those that are done.
    fn commit(&mut self, scheduled: &[usize], output: StepOutput) {
        let mut picks = output.picks.into_iter();
        let mut span_results = output.spans.into_iter();
        let running = std::mem::take(&mut self.running);

        for (mut sequence, &count) in running.into_iter().zip(scheduled) {
            if !sequence.is_decoding() {
                self.prefilled_tokens += count as u64;
            }
            let num_picks = sequence.picks_until(sequence.lease.len() + count).len();
            let mut own_picks = picks.by_ref().take(num_picks);

            // A sequence that was given no tokens has no span.
            let ending = if count > 0
                && let Some(Err(error)) = span_results.next()
            {
                self.handle_failed_span(&mut sequence, count, error)
            } else {
                self.commit_span(&mut sequence, count, &mut own_picks)
            };
            // The picks that this sequence has left must not reach the next one.
            for _unused in own_picks {}

            match ending {
                Some(ending) => self.finish(sequence, ending),
                None => self.running.push(sequence),
            }
        }
    }

    fn commit_span(
        &mut self,
        sequence: &mut Sequence,
        count: usize,
        picks: impl Iterator<Item = Result<Pick, StepError>>,
    ) -> Option<Ending> {
        let drafted = sequence.num_drafted();
        let progress = sequence.advance(count, picks, &mut self.cache);
        if let Some(speculation) = &self.speculation {
            speculation.counts.add(drafted, progress.accepted_drafts);
        }
        progress.ending
    }

    fn handle_failed_span(
        &mut self,
        sequence: &mut Sequence,
        count: usize,
        error: StepError,
    ) -> Option<Ending> {
        if sequence.num_drafted() == 0 {
            return Some(Ending::Failed(error));
        }

        // A drafted token may be at fault, so the next step tries again without a draft.
        sequence.stop_drafting();
        let start = sequence.lease.len();
        self.cache
            .commit_draft(&mut sequence.lease, &sequence.tokens, start, start + count);
        None
    }
}
