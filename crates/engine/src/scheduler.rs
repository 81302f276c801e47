//! The state machine that plans a step, has it run and commits the result.

use std::collections::VecDeque;

use reflexd_step::{Capacity, Executor, Request, StepError, StepOutput, StepPlan, Token, Worth};

use crate::budget::{self, Claim};
use crate::cache::{Cache, Copies, Found};
use crate::prefix_tree::common_prefix;
use crate::sequence::{Ending, Listener, Sequence, Update};

/// A request that has waited so many steps is overtaken no more.
const PATIENCE_STEPS: u64 = 64;

pub struct Scheduler {
    capacity: Capacity,
    cache: Cache,
    /// Sequences that hold pages, oldest first.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    steps: u64,
}

impl Scheduler {
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, cache: Cache::new(capacity), running: Vec::new(), waiting: VecDeque::new(), steps: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn submit(&mut self, request: Request, mut listener: Box<dyn Listener>) {
        let (len, max_len) = (request.prompt.len(), self.capacity.tokens());
        if (1..=max_len).contains(&len) {
            let mut sequence = Sequence::new(request, max_len, self.steps, listener);
            match sequence.ask_what_may_follow(None) {
                None => self.enqueue(sequence),
                Some(ending) => sequence.end(ending, &mut self.cache),
            }
        } else {
            let error = StepError(format!("a prompt must have from 1 to {max_len} tokens, and this one has {len}"));
            listener.send(Update::Ended(Ending::Failed(error)));
        }
    }

    fn enqueue(&mut self, sequence: Sequence) {
        let stays_ahead =
            |other: &Sequence| other.priority <= sequence.priority || self.steps - other.arrival >= PATIENCE_STEPS;
        let place = self.waiting.iter().rposition(stays_ahead).map_or(0, |index| index + 1);
        self.waiting.insert(place, sequence);
    }

    /// Runs one step, if there is anything to do. An error has already ended the requests that were running.
    pub fn step(&mut self, executor: &mut dyn Executor) -> Result<(), StepError> {
        self.steps += 1;
        self.cancel_abandoned();
        self.preempt_until_pages_suffice();
        let (copies, claims) = self.admit();
        if self.running.is_empty() {
            return Ok(());
        }
        let grants = self.grant_tokens(&claims);
        let granted = self.running.iter().zip(&grants).filter(|(_, count)| **count > 0);
        let spans = granted.map(|(sequence, &count)| sequence.span(count)).collect();
        let plan = StepPlan {
            copies: &copies.pages,
            window_copies: &copies.window_pages,
            spans,
            upcoming: self.upcoming(&grants),
        };
        let output = executor.run(&plan).inspect_err(|error| self.fail_running(error))?;
        self.commit(&grants, output);
        Ok(())
    }

    fn cancel_abandoned(&mut self) {
        let mut abandoned: Vec<Sequence> = self.running.extract_if(.., |sequence| sequence.is_abandoned()).collect();
        while let Some(index) = self.waiting.iter().position(Sequence::is_abandoned) {
            abandoned.extend(self.waiting.remove(index));
        }
        for sequence in abandoned {
            sequence.end(Ending::Cancelled, &mut self.cache);
        }
    }

    fn has_room(&self, newcomer: Option<(&Found, usize)>) -> bool {
        self.cache.has_room(self.running.iter().map(|sequence| (&sequence.lease, sequence.tokens.len())), newcomer)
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

    /// Starts waiting sequences in the queue's order. Returns the page copies that their leases need, and the claims of
    /// those that wait for a running one.
    fn admit(&mut self) -> (Copies, Vec<Claim>) {
        let (mut copies, mut claims) = (Copies::default(), Vec::new());
        let mut index = 0;
        while self.running.len() < self.capacity.step_tokens
            && let Some(candidate) = self.waiting.get(index)
        {
            if let Some(claim) = self.claim_on_a_leader(candidate) {
                let leader = &mut self.running[claim.sequence].lease;
                leader.marks.add(leader.len() + claim.tokens, Worth::Turn);
                claims.push(claim);
                index += 1;
                continue;
            }
            let found = self.cache.find(candidate.reusable());
            if !self.has_room(Some((&found, candidate.tokens.len()))) {
                self.cache.refresh(&found);
                break;
            }
            let Some(mut sequence) = self.waiting.remove(index) else { break };
            let lease = self.cache.lease(found, &sequence.marks, &mut copies);
            sequence.start(lease);
            self.running.push(sequence);
        }
        (copies, claims)
    }

    /// The tokens that a running sequence is about to compute, and that `candidate` could then reuse.
    fn claim_on_a_leader(&self, candidate: &Sequence) -> Option<Claim> {
        let wanted = candidate.reusable();
        self.running.iter().enumerate().find_map(|(sequence, leader)| {
            let next = leader.lease.len();
            // Comparing one token first spares most pairs a walk over their whole common trunk.
            if wanted.get(next) != Some(&leader.tokens[next]) {
                return None;
            }
            let tokens = common_prefix(wanted, &leader.tokens).saturating_sub(next);
            let claim = || Claim { tokens, ..Claim::own(sequence, candidate.tokens.len() - next, candidate.priority) };
            (tokens > 0 && self.cache.find(wanted).len() <= next).then(claim)
        })
    }

    /// Decides how many tokens each running sequence computes, and reserves their pages.
    fn grant_tokens(&mut self, claims: &[Claim]) -> Vec<usize> {
        let own = |(index, sequence): (usize, &Sequence)| Claim::own(index, sequence.gap(), sequence.priority);
        let own: Vec<Claim> = self.running.iter().enumerate().map(own).collect();
        let shares = self.running.iter_mut().zip(budget::share(&own, claims, self.capacity.step_tokens));
        shares.map(|(sequence, share)| self.cache.reserve(&mut sequence.lease, share, sequence.tokens.len())).collect()
    }

    /// The known tokens that the step after these grants would be given.
    fn upcoming(&self, grants: &[usize]) -> Vec<&[Token]> {
        let going_on = || self.running.iter().zip(grants).filter(|(sequence, count)| sequence.gap_after(**count) > 0);
        let claims = going_on()
            .enumerate()
            .map(|(index, (sequence, &count))| Claim::own(index, sequence.gap_after(count), sequence.priority));
        let next_grants = budget::share(&claims.collect::<Vec<_>>(), &[], self.capacity.step_tokens);
        let known = going_on().map(|(sequence, count)| &sequence.tokens[sequence.lease.len() + count..]);
        known.zip(next_grants).map(|(known, count)| &known[..count.min(known.len())]).collect()
    }

    fn commit(&mut self, grants: &[usize], output: StepOutput) {
        let (mut picks, mut spans) = (output.picks.into_iter(), output.spans.into_iter());
        for (mut sequence, &count) in std::mem::take(&mut self.running).into_iter().zip(grants) {
            if count > 0
                && let Some(Err(error)) = spans.next()
            {
                picks.by_ref().take(sequence.span(count).picks.len()).for_each(drop);
                sequence.end(Ending::Failed(error), &mut self.cache);
                continue;
            }
            let end = sequence.lease.len() + count;
            self.cache.publish(&mut sequence.lease, &sequence.tokens[..end]);
            match sequence.advance(&mut picks) {
                Some(ending) => sequence.end(ending, &mut self.cache),
                None => self.running.push(sequence),
            }
        }
    }

    /// After a failed step no page can be trusted, so the cache starts afresh.
    fn fail_running(&mut self, error: &StepError) {
        for sequence in self.running.drain(..) {
            sequence.end(Ending::Failed(error.clone()), &mut self.cache);
        }
        self.cache = Cache::new(self.capacity);
    }
}

#[cfg(test)]
impl Scheduler {
    pub(crate) fn assert_consistent(&self) {
        self.cache.assert_consistent(self.running.iter().map(|sequence| (&sequence.lease, &sequence.tokens[..])));
        assert!(self.waiting.iter().all(|sequence| sequence.lease.pages().is_empty()));
    }
}
