//! The state machine that plans a step, has it run and commits the result.

mod admission;
mod drafting;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use reflexd_step::{Capacity, Executor, Request, StepError, StepOutput, StepPlan, Token};

use self::admission::Arrival;
use crate::budget::{self, Claim};
use crate::cache::{Cache, Copies};
use crate::occupancy::Occupancy;
use crate::sequence::{Ending, Listener, Sequence, Submission, Update};
use crate::speculation::{DraftCounts, Speculation};
use crate::store::Store;

/// The time of computing a token is averaged over about so many steps.
const TIMED_STEPS: u32 = 8;

/// Gives the time since any fixed moment.
pub type Clock = Box<dyn Fn() -> Duration>;

pub struct Scheduler {
    capacity: Capacity,
    cache: Cache,
    /// Sequences that compute, oldest first.
    running: Vec<Sequence>,
    arrivals: Vec<Arrival>,
    waiting: VecDeque<Sequence>,
    steps: u64,
    prefilled_tokens: u64,
    clock: Clock,
    /// What a token of a prompt has lately taken.
    token_time: Option<Duration>,
    speculation: Option<Speculation>,
}

impl Scheduler {
    pub fn new(capacity: Capacity, store: Option<Arc<dyn Store>>, clock: Clock) -> Self {
        let (running, arrivals, waiting) = (Vec::new(), Vec::new(), VecDeque::new());
        Self {
            capacity,
            cache: Cache::new(capacity, store),
            running,
            arrivals,
            waiting,
            steps: 0,
            prefilled_tokens: 0,
            clock,
            token_time: None,
            speculation: None,
        }
    }

    /// Turns speculation on.
    pub fn speculate(&mut self, counts: Arc<DraftCounts>) {
        self.speculation = Some(Speculation {
            counts,
            ..Speculation::default()
        });
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.arrivals.is_empty() && self.waiting.is_empty()
    }

    pub(crate) fn occupancy(&self) -> Occupancy {
        let ((filled_pages, available), pages) =
            (self.cache.filled_and_available(), self.capacity.pages);
        Occupancy {
            waiting: self.waiting.len() + self.arrivals.len(),
            running: self.running.len(),
            pages,
            filled_pages,
            leased_pages: pages - available,
            prefilled_tokens: self.prefilled_tokens,
        }
    }

    /// Whether steps will compute nothing until a restore ends or a request comes.
    pub fn is_only_restoring(&self) -> bool {
        self.running.is_empty() && !self.arrivals.is_empty()
    }

    pub fn submit(&mut self, request: Request, listener: Box<dyn Listener>) {
        let (page_tokens, speculates) = (self.capacity.page_tokens, self.speculation.is_some());
        self.accept(Submission::new(
            request,
            listener,
            page_tokens,
            self.cache.store(),
            speculates,
        ));
    }

    pub(crate) fn accept(&mut self, mut submission: Submission) {
        let (len, max_len) = (submission.prompt.len(), self.capacity.tokens());
        if (1..=max_len).contains(&len) {
            let mut sequence = Sequence::new(submission, max_len, self.steps);
            match sequence.ask_what_may_follow(None) {
                None => self.enqueue(sequence),
                Some(ending) => sequence.end(ending, &mut self.cache),
            }
        } else {
            let error = StepError(format!(
                "a prompt must have from 1 to {max_len} tokens, and this one has {len}"
            ));
            submission
                .listener
                .send(Update::Ended(Ending::Failed(error)));
        }
    }

    /// Runs one step, if there is anything to do. An error has already ended the requests that were running.
    pub fn step(&mut self, executor: &mut dyn Executor) -> Result<(), StepError> {
        self.cache.now = (self.clock)();
        self.cancel_abandoned();
        self.land_arrivals();
        self.preempt_until_pages_suffice();
        let (copies, claims) = self.admit();
        // A load may be aimed at a page that one of these has yet to read.
        if copies.pages.is_empty() && copies.window_pages.is_empty() {
            self.start_loads();
        }
        if !self.running.is_empty() {
            self.compute(executor, &copies, &claims)
                .inspect_err(|error| self.fail_running(error))?;
            self.start_loads();
        }
        Ok(())
    }

    fn compute(
        &mut self,
        executor: &mut dyn Executor,
        copies: &Copies,
        claims: &[Claim],
    ) -> Result<(), StepError> {
        self.steps += 1;
        let (start, only_streams) = (
            (self.clock)(),
            self.running.iter().all(Sequence::is_streaming),
        );
        let mut grants = self.grant_tokens(claims);
        self.add_drafts(&mut grants);
        let granted = self
            .running
            .iter()
            .zip(&grants)
            .filter(|(_, count)| **count > 0);
        let spans = granted
            .map(|(sequence, &count)| sequence.span(count))
            .collect();
        let plan = StepPlan {
            copies: &copies.pages,
            window_copies: &copies.window_pages,
            spans,
            upcoming: self.upcoming(&grants),
        };
        self.cache.make_way_for(&plan);
        let launch = (self.clock)();
        let output = executor.run(&plan)?;
        self.cache.now = (self.clock)();
        match &mut self.speculation {
            // Drafting itself is part of a draft's price.
            Some(speculation) if only_streams => speculation
                .price
                .note(grants.iter().sum(), self.cache.now.saturating_sub(start)),
            _ => self.note_time(self.cache.now.saturating_sub(launch), &grants),
        }
        self.commit(&grants, output);
        Ok(())
    }

    /// Steps of streams alone say little about prompts.
    fn note_time(&mut self, elapsed: Duration, grants: &[usize]) {
        if grants
            .iter()
            .any(|&count| count >= self.capacity.page_tokens.min(self.capacity.step_tokens))
        {
            let time = elapsed / grants.iter().sum::<usize>() as u32;
            self.token_time =
                Some((self.token_time.unwrap_or(time) * (TIMED_STEPS - 1) + time) / TIMED_STEPS);
        }
    }

    fn cancel_abandoned(&mut self) {
        let mut abandoned: Vec<Sequence> = self
            .running
            .extract_if(.., |sequence| sequence.is_abandoned())
            .collect();
        while let Some(index) = self.waiting.iter().position(Sequence::is_abandoned) {
            abandoned.extend(self.waiting.remove(index));
        }
        for sequence in abandoned {
            self.finish(sequence, Ending::Cancelled);
        }
    }

    fn finish(&mut self, sequence: Sequence, ending: Ending) {
        self.speculation
            .iter_mut()
            .for_each(|speculation| sequence.archive_reply(&mut speculation.archive));
        sequence.end(ending, &mut self.cache);
    }

    /// Sends the youngest back to wait. Their pages stay cached, so they lose only what is evicted meanwhile.
    fn preempt_until_pages_suffice(&mut self) {
        while !self.has_room(None)
            && let Some(mut youngest) = self.running.pop()
        {
            youngest.pause(&mut self.cache);
            self.waiting.push_front(youngest);
        }
    }

    /// Decides how many tokens each running sequence computes, and reserves their pages.
    fn grant_tokens(&mut self, claims: &[Claim]) -> Vec<usize> {
        let own = |(index, sequence): (usize, &Sequence)| {
            Claim::own(index, sequence.gap(), sequence.priority)
        };
        let own: Vec<Claim> = self.running.iter().enumerate().map(own).collect();
        let shares =
            self.running
                .iter_mut()
                .zip(budget::share(&own, claims, self.capacity.step_tokens));
        shares
            .map(|(sequence, share)| {
                self.cache
                    .reserve(&mut sequence.lease, share, sequence.tokens.len())
            })
            .collect()
    }

    /// The known tokens that the step after these grants would be given.
    fn upcoming(&self, grants: &[usize]) -> Vec<&[Token]> {
        let going_on = || {
            self.running
                .iter()
                .zip(grants)
                .filter(|(sequence, count)| sequence.gap_after(**count) > 0)
        };
        let claims = going_on().enumerate().map(|(index, (sequence, &count))| {
            Claim::own(index, sequence.gap_after(count), sequence.priority)
        });
        let next_grants =
            budget::share(&claims.collect::<Vec<_>>(), &[], self.capacity.step_tokens);
        let known =
            going_on().map(|(sequence, count)| &sequence.tokens[sequence.lease.len() + count..]);
        known
            .zip(next_grants)
            .map(|(known, count)| &known[..count.min(known.len())])
            .collect()
    }

    fn commit(&mut self, grants: &[usize], output: StepOutput) {
        let (mut picks, mut spans) = (output.picks.into_iter(), output.spans.into_iter());
        for (mut sequence, &count) in std::mem::take(&mut self.running).into_iter().zip(grants) {
            let (start, drafted) = (sequence.lease.len(), sequence.drafted());
            self.prefilled_tokens += if sequence.is_streaming() {
                0
            } else {
                count as u64
            };
            let mut own_picks = picks
                .by_ref()
                .take(sequence.picks_until(start + count).len());
            let ending = match if count > 0 { spans.next() } else { None } {
                // The fault may be a drafted token's, so the step is tried again without.
                Some(Err(_)) if drafted > 0 => {
                    sequence.stop_drafting();
                    self.cache.publish_draft(
                        &mut sequence.lease,
                        &sequence.tokens,
                        start,
                        start + count,
                    );
                    None
                }
                Some(Err(error)) => Some(Ending::Failed(error)),
                _ => {
                    let (right, ending) = sequence.advance(count, &mut own_picks, &mut self.cache);
                    self.speculation
                        .iter()
                        .for_each(|speculation| speculation.counts.add(drafted, right));
                    ending
                }
            };
            own_picks.for_each(drop);
            match ending {
                Some(ending) => self.finish(sequence, ending),
                None => self.running.push(sequence),
            }
        }
    }

    /// After a failed step no page can be trusted, so the cache starts afresh and without its tiers.
    fn fail_running(&mut self, error: &StepError) {
        self.cache.store().inspect(|store| store.abandon());
        for sequence in self
            .running
            .drain(..)
            .chain(self.arrivals.drain(..).map(|arrival| arrival.sequence))
        {
            sequence.end(Ending::Failed(error.clone()), &mut self.cache);
        }
        self.cache = Cache::new(self.capacity, None);
    }
}

#[cfg(test)]
impl Scheduler {
    pub(crate) fn assert_consistent(&self) {
        let leased = self
            .running
            .iter()
            .chain(self.arrivals.iter().map(|arrival| &arrival.sequence));
        self.cache
            .assert_consistent(leased.map(|sequence| (&sequence.lease, &sequence.tokens[..])));
        assert!(
            self.waiting
                .iter()
                .all(|sequence| sequence.lease.pages().is_empty())
        );
    }
}
