//! A request inside the engine, and the updates that its client receives.

use std::ops::Range;

use reflexd_step::{Mark, Next, Pick, Priority, Request, Sampling, Span, StepError, Token, Worth};

use crate::cache::{Cache, Lease, Outlook};
use crate::reuse::{Obstacle, Reuse};
use crate::store::Store;
use crate::text::{Key, Text};

/// A prompt gets a mark at its end, for when it is sent again, unless it has one among so many of its last tokens.
const LAST_TOKENS: usize = 16;

/// The client's end of a request. It is called on the engine's thread, so it must never block.
pub trait Listener: Send {
    fn send(&mut self, update: Update);

    /// Checked before every step. Once it is true the request is cancelled.
    fn is_gone(&self) -> bool;

    /// Asked before each draw, with the token of the one before it.
    fn after(&mut self, _last: Option<Token>) -> Result<Next, StepError> {
        Ok(Next::Any)
    }

    /// Asked when the request ends. If the reply has called a tool, the next turn will soon come with its result.
    fn awaits_tool(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// Sent once, before any token.
    Started(Reuse),
    /// The next prompt token of a request that scores its prompt.
    Scored(Pick),
    /// The next token of the reply, which may be an end token.
    Generated(Pick),
    /// The last update of every request.
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// An end token was drawn, or the listener allows nothing more.
    EndToken,
    Length,
    Cancelled,
    Failed(StepError),
}

/// A request whose prompt has been hashed.
pub(crate) struct Submission {
    pub(crate) prompt: Text,
    /// The rest of it.
    request: Request,
    pub(crate) listener: Box<dyn Listener>,
}

impl Submission {
    pub(crate) fn new(
        mut request: Request,
        listener: Box<dyn Listener>,
        page_tokens: usize,
        store: Option<&dyn Store>,
    ) -> Self {
        let root = Key::root(store.map(Store::identity).unwrap_or_default(), request.scope);
        let prompt = Text::new(root, std::mem::take(&mut request.prompt), page_tokens);
        store.inspect(|store| {
            store.look_for(&prompt.pages().collect::<Vec<_>>(), prompt.key(prompt.len() / page_tokens))
        });
        Self { prompt, request, listener }
    }
}

pub(crate) struct Sequence {
    /// The prompt, then what has been generated.
    pub(crate) tokens: Text,
    /// Covers the tokens computed so far. Empty while the sequence waits.
    pub(crate) lease: Lease,
    pub(crate) priority: Priority,
    /// The steps that had run when it was submitted.
    pub(crate) arrival: u64,
    /// The tokens of its prompt that were not on the device then.
    pub(crate) uncached: usize,
    pub(crate) marks: Vec<Mark>,
    /// Where its leader's shared tokens end, while it waits for them.
    pub(crate) awaited: Option<usize>,
    pub(crate) failed_restores: usize,
    prompt_len: usize,
    /// Sorted. Kept from step to step, since a long context is slow to scan.
    distinct: Vec<Token>,
    max_len: usize,
    /// The first position that still has to yield a pick, and so cannot come from the cache.
    next_pick: usize,
    end_tokens: Vec<Token>,
    sampling: Sampling,
    allowed: Option<Vec<u32>>,
    started: bool,
    listener: Box<dyn Listener>,
}

impl Sequence {
    /// The prompt must hold between one and `max_len` tokens.
    pub(crate) fn new(Submission { prompt, request, listener }: Submission, max_len: usize, arrival: u64) -> Self {
        let prompt_len = prompt.len();
        let mut distinct = if request.sampling.repetition_penalty == 1.0 { Vec::new() } else { prompt.to_vec() };
        distinct.sort_unstable();
        distinct.dedup();
        let mut marks = request.marks;
        marks.retain(|mark| mark.position < prompt_len);
        let is_at_the_end = |mark: &Mark| mark.worth > Worth::Chance && prompt_len - mark.position <= LAST_TOKENS;
        if request.priority == Priority::Bulk && !marks.iter().any(is_at_the_end) {
            marks.push(Mark { position: prompt_len - 1, worth: Worth::Turn });
        }
        Self {
            marks,
            distinct,
            tokens: prompt,
            lease: Lease::default(),
            priority: request.priority,
            arrival,
            uncached: prompt_len,
            awaited: None,
            failed_restores: 0,
            prompt_len,
            max_len: prompt_len.saturating_add(request.max_tokens).min(max_len),
            next_pick: if request.score_prompt { 0 } else { prompt_len - 1 },
            end_tokens: request.end_tokens,
            sampling: request.sampling,
            allowed: None,
            started: false,
            listener,
        }
    }

    /// The number of tokens known but not yet computed.
    pub(crate) fn gap(&self) -> usize {
        self.tokens.len() - self.lease.len()
    }

    /// How many of its tokens the cache may supply.
    pub(crate) fn reusable(&self) -> usize {
        self.next_pick
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.listener.is_gone()
    }

    /// Starts, or resumes after a preemption.
    pub(crate) fn start(&mut self, mut reuse: Reuse) {
        reuse.obstacle = if self.failed_restores > 0 { Some(Obstacle::Unreadable) } else { reuse.obstacle };
        if !std::mem::replace(&mut self.started, true) {
            self.listener.send(Update::Started(reuse));
        }
    }

    /// The work of computing the next `count` tokens.
    pub(crate) fn span(&self, count: usize) -> Span<'_> {
        let positions = self.lease.len()..self.lease.len() + count;
        Span {
            tokens: &self.tokens,
            prompt_len: self.prompt_len,
            distinct: &self.distinct,
            picks: self.picks_until(positions.end),
            draws_next: self.draws_next(count),
            positions,
            pages: self.lease.pages(),
            window_pages: self.lease.window_pages(),
            state: self.lease.state(),
            sampling: &self.sampling,
            allowed: self.allowed.as_deref(),
        }
    }

    fn draws_next(&self, count: usize) -> bool {
        count == self.gap() && self.tokens.len() + 1 < self.max_len
    }

    /// Its gap once it has computed `count` more tokens.
    pub(crate) fn gap_after(&self, count: usize) -> usize {
        self.gap() - count + usize::from(self.draws_next(count))
    }

    fn picks_until(&self, end: usize) -> Range<usize> {
        let end = end.min(self.max_len - 1);
        self.next_pick.min(end)..end
    }

    /// Takes this sequence's share of a step's picks, once its lease covers the step.
    pub(crate) fn advance(&mut self, picks: &mut impl Iterator<Item = Result<Pick, StepError>>) -> Option<Ending> {
        let mut ending = None;
        for pick in picks.take(self.picks_until(self.lease.len()).len()) {
            // Even after an ending the rest must be drained, or the next sequence would take them.
            ending = ending.or_else(|| self.accept(pick));
        }
        let is_complete = self.gap() == 0 || (self.tokens.len() == self.max_len && self.max_len > self.prompt_len);
        ending.or(is_complete.then_some(Ending::Length))
    }

    fn accept(&mut self, pick: Result<Pick, StepError>) -> Option<Ending> {
        let pick = match pick {
            Ok(pick) => pick,
            Err(error) => return Some(Ending::Failed(error)),
        };
        self.next_pick += 1;
        if self.next_pick < self.prompt_len {
            self.listener.send(Update::Scored(pick));
            return None;
        }
        let ending = self.end_tokens.contains(&pick.token).then_some(Ending::EndToken);
        self.tokens.push(pick.token);
        if !self.distinct.is_empty()
            && let Err(place) = self.distinct.binary_search(&pick.token)
        {
            self.distinct.insert(place, pick.token);
        }
        let token = pick.token;
        self.listener.send(Update::Generated(pick));
        ending.or_else(|| self.ask_what_may_follow(Some(token)))
    }

    pub(crate) fn ask_what_may_follow(&mut self, last: Option<Token>) -> Option<Ending> {
        self.allowed = match self.listener.after(last) {
            Ok(Next::Any) => None,
            Ok(Next::Among(tokens)) => Some(tokens),
            Ok(Next::End) => return Some(Ending::EndToken),
            Err(error) => return Some(Ending::Failed(error)),
        };
        None
    }

    /// Gives the lease back. What it has computed stays cached until it is evicted.
    pub(crate) fn pause(&mut self, cache: &mut Cache) {
        cache.release(std::mem::take(&mut self.lease), &self.tokens, Outlook::Soon);
    }

    /// Consumes the sequence, so that it ends exactly once.
    pub(crate) fn end(mut self, ending: Ending, cache: &mut Cache) {
        let outlook = match (&ending, self.priority) {
            (Ending::Failed(_), _) => Outlook::Spoilt,
            (_, Priority::Decision) => Outlook::Unlikely,
            (_, Priority::Bulk) if self.listener.awaits_tool() => Outlook::Soon,
            (_, Priority::Bulk) => Outlook::Likely,
        };
        self.listener.send(Update::Ended(ending));
        cache.release(self.lease, &self.tokens, outlook);
    }
}
