//! A request inside the engine, and the updates that its client receives.

use std::ops::Range;

use reflexd_step::{Mark, Next, Pick, Priority, Request, Sampling, Span, StepError, Token, Worth};

use crate::cache::{Cache, Lease, Outlook};
use crate::reuse::{Obstacle, Reuse};
use crate::speculation::{Archive, Drafter};
use crate::store::Store;
use crate::text::{Key, Text};

/// A prompt gets a mark at its end, for when it is sent again, unless it has one among so many of its last tokens.
const LAST_TOKENS: usize = 16;

/// So many of a prompt's last tokens are archived with its reply, so that the start of a reply can be drafted too.
const LEAD_IN_TOKENS: usize = 8;

/// The client's end of a request. It is called on the engine's thread, so it must never block.
pub trait Listener: Send {
    fn send(&mut self, update: Update);

    /// Checked before every step. Once it is true the request is cancelled.
    fn is_gone(&self) -> bool;

    /// Asked before each draw, with the token of the one before it.
    fn after(&mut self, _last: Option<Token>) -> Result<Next, StepError> {
        Ok(Next::Any)
    }

    /// At most so many of the tokens that are all but certain to come next.
    fn forced(&self, _most: usize) -> Vec<Token> {
        Vec::new()
    }

    /// What `after` would say to each of these tokens in turn. It may stop short, and must at one that it would not allow.
    fn foresee(&mut self, draft: &[Token]) -> Vec<Next> {
        vec![Next::Any; draft.len()]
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

/// A request whose prompt has been hashed and indexed.
pub(crate) struct Submission {
    pub(crate) prompt: Text,
    /// The rest of it.
    request: Request,
    drafter: Option<Drafter>,
    pub(crate) listener: Box<dyn Listener>,
}

impl Submission {
    pub(crate) fn new(
        mut request: Request,
        listener: Box<dyn Listener>,
        page_tokens: usize,
        store: Option<&dyn Store>,
        speculates: bool,
    ) -> Self {
        let root = Key::root(
            store.map(Store::identity).unwrap_or_default(),
            request.scope,
        );
        let prompt = Text::new(root, std::mem::take(&mut request.prompt), page_tokens);
        store.inspect(|store| {
            store.look_for(
                &prompt.pages().collect::<Vec<_>>(),
                prompt.key(prompt.len() / page_tokens),
            )
        });
        // The first token is never drafted, and the last needs no draft.
        let drafter = (speculates && request.max_tokens > 2).then(|| Drafter::new(&prompt));
        Self {
            prompt,
            request,
            drafter,
            listener,
        }
    }
}

pub(crate) struct Sequence {
    /// The prompt, then what has been generated, and during a step what is drafted.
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
    /// For the next draw, and for the one after each drafted token.
    allowed: Vec<Next>,
    drafter: Option<Drafter>,
    started: bool,
    listener: Box<dyn Listener>,
}

impl Sequence {
    /// The prompt must hold between one and `max_len` tokens.
    pub(crate) fn new(submission: Submission, max_len: usize, arrival: u64) -> Self {
        let Submission {
            prompt,
            request,
            drafter,
            listener,
        } = submission;
        let prompt_len = prompt.len();
        let mut distinct = if request.sampling.repetition_penalty == 1.0 {
            Vec::new()
        } else {
            prompt.to_vec()
        };
        distinct.sort_unstable();
        distinct.dedup();
        let mut marks = request.marks;
        marks.retain(|mark| mark.position < prompt_len);
        let is_at_the_end =
            |mark: &Mark| mark.worth > Worth::Chance && prompt_len - mark.position <= LAST_TOKENS;
        if request.priority == Priority::Bulk && !marks.iter().any(is_at_the_end) {
            marks.push(Mark {
                position: prompt_len - 1,
                worth: Worth::Turn,
            });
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
            next_pick: if request.score_prompt {
                0
            } else {
                prompt_len - 1
            },
            end_tokens: request.end_tokens,
            sampling: request.sampling,
            allowed: vec![Next::Any],
            drafter,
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
        reuse.obstacle = if self.failed_restores > 0 {
            Some(Obstacle::Unreadable)
        } else {
            reuse.obstacle
        };
        if !std::mem::replace(&mut self.started, true) {
            self.listener.send(Update::Started(reuse));
        }
    }

    /// Whether all that it has to compute is the token that it drew last.
    pub(crate) fn is_streaming(&self) -> bool {
        self.gap() == 1 && self.tokens.len() > self.prompt_len
    }

    pub(crate) fn drafted(&self) -> usize {
        self.allowed.len() - 1
    }

    /// Appends at most so many guesses to its tokens, and says how many.
    pub(crate) fn draft(&mut self, archive: &Archive, price: f32, most: usize) -> usize {
        let is_streaming = self.is_streaming();
        let Some(drafter) = self.drafter.as_mut().filter(|_| is_streaming) else {
            return 0;
        };
        let forced = self.listener.forced(drafter.forced_wanted(price).min(most));
        let mut draft = drafter.draft(&self.tokens, archive, forced, price);
        let before_the_end = draft
            .iter()
            .take_while(|token| !self.end_tokens.contains(token))
            .count();
        draft.truncate(
            before_the_end
                .min(most)
                .min(self.max_len - self.tokens.len() - 1),
        );
        if draft.is_empty() {
            return 0;
        }
        for (&token, next) in draft.iter().zip(self.listener.foresee(&draft)) {
            if next == Next::End {
                break;
            }
            self.allowed.push(next);
            self.tokens.push(token);
        }
        self.drafted()
    }

    pub(crate) fn shorten_draft(&mut self, len: usize) {
        self.tokens
            .truncate(self.tokens.len() - self.drafted() + len);
        self.allowed.truncate(len + 1);
    }

    pub(crate) fn stop_drafting(&mut self) {
        self.shorten_draft(0);
        self.drafter = None;
    }

    pub(crate) fn archive_reply(&self, archive: &mut Archive) {
        if self.drafter.is_some() {
            archive.add(
                self.tokens.root(),
                &self.tokens[self.prompt_len.saturating_sub(LEAD_IN_TOKENS)..],
            );
        }
    }

    /// The work of computing the next `count` tokens.
    pub(crate) fn span(&self, count: usize) -> Span<'_> {
        let positions = self.lease.len()..self.lease.len() + count;
        Span {
            tokens: &self.tokens,
            known: self.tokens.len() - self.drafted(),
            prompt_len: self.prompt_len,
            distinct: &self.distinct,
            picks: self.picks_until(positions.end),
            draws_next: self.draws_next(count),
            positions,
            pages: self.lease.pages(),
            window_pages: self.lease.window_pages(),
            state: self.lease.state(),
            sampling: &self.sampling,
            allowed: &self.allowed,
        }
    }

    fn draws_next(&self, count: usize) -> bool {
        count == self.gap() && self.tokens.len() + 1 < self.max_len
    }

    /// Its gap once it has computed `count` more tokens.
    pub(crate) fn gap_after(&self, count: usize) -> usize {
        self.gap() - count + usize::from(self.draws_next(count))
    }

    pub(crate) fn picks_until(&self, end: usize) -> Range<usize> {
        let end = end.min(self.max_len - 1);
        self.next_pick.min(end)..end
    }

    /// Takes the picks of a step that has computed `count` more tokens, and publishes those that were right.
    /// Returns how many of them were drafted.
    pub(crate) fn advance(
        &mut self,
        count: usize,
        picks: impl Iterator<Item = Result<Pick, StepError>>,
        cache: &mut Cache,
    ) -> (usize, Option<Ending>) {
        let (end, known) = (self.lease.len() + count, self.tokens.len() - self.drafted());
        let draft = self.tokens[known..].to_vec();
        self.shorten_draft(0);
        let (mut right, mut ending) = (0, None);
        for pick in picks {
            ending = self.accept(pick);
            if ending.is_some()
                || draft
                    .get(right)
                    .is_some_and(|guess| self.tokens.last() != Some(guess))
            {
                break;
            }
            right = draft.len().min(right + 1);
        }
        match draft.len() {
            0 => cache.publish(&mut self.lease, &self.tokens, end),
            _ => cache.publish_draft(&mut self.lease, &self.tokens, known + right, end),
        }
        let is_complete = self.gap() == 0
            || (self.tokens.len() == self.max_len && self.max_len > self.prompt_len);
        (right, ending.or(is_complete.then_some(Ending::Length)))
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
        let ending = self
            .end_tokens
            .contains(&pick.token)
            .then_some(Ending::EndToken);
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
        self.allowed[0] = match self.listener.after(last) {
            Ok(Next::End) => return Some(Ending::EndToken),
            Ok(next) => next,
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
