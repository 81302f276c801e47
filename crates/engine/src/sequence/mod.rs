//! A request inside the engine: its tokens, its lease on the cache, and how a step moves it on.

mod ahead;
mod drafts;

use std::collections::VecDeque;
use std::ops::Range;

use reflexd_step::{
    Adapter, AllowedTokens, Mark, Pick, Priority, SamplingParams, Span, SpanOutput, StepError,
    Token, Worth,
};

pub(crate) use self::ahead::Share;
use crate::cache::{Cache, Lease, Retention};
use crate::cached_tokens::{CachedTokens, Obstacle};
use crate::hashed_tokens::HashedTokens;
use crate::listener::{Ending, Listener, Update};
use crate::speculation::{DraftSource, Drafter};
use crate::submission::Submission;

/// A prompt gets a mark at its end, in case it is sent again, unless it already has one within this
/// many tokens of its end.
const END_MARK_TOKENS: usize = 16;

pub(crate) struct Sequence {
    /// The prompt, then what has been generated, and during a step what is drafted.
    pub(crate) tokens: HashedTokens,
    /// Covers the tokens computed so far. It is empty while the sequence is in the queue.
    pub(crate) lease: Lease,
    /// Its part of the step that runs, if it has one.
    pub(crate) share: Option<Share>,
    pub(crate) priority: Priority,
    /// How many steps had run when the sequence was submitted.
    pub(crate) arrival_step: u64,
    /// How many of the prompt's tokens were not on the device when it was submitted.
    pub(crate) uncached_tokens: usize,
    pub(crate) marks: Vec<Mark>,
    /// The length of the prefix that a running sequence is computing, while this one waits for it.
    pub(crate) awaited_prefix_len: Option<usize>,
    pub(crate) failed_restores: usize,
    /// Where its latest draft came from.
    pub(crate) draft_source: DraftSource,
    /// How many tokens the MTP head is to propose in the step that is planned or runs.
    pub(crate) proposal_len: usize,
    prompt_len: usize,
    /// The tokens that a repetition penalty applies to, sorted. They are kept from step to step,
    /// since a long context is slow to scan.
    distinct_tokens: Vec<Token>,
    max_len: usize,
    /// The positions of the prompt whose next token has yet to be scored.
    unscored: VecDeque<usize>,
    /// The position from which the next token will be drawn.
    next_draw: usize,
    end_tokens: Vec<Token>,
    adapter: Option<Adapter>,
    sampling: SamplingParams,
    /// What the next draw may give, and then what the draw after each drafted token may give.
    allowed: Vec<AllowedTokens>,
    drafter: Option<Drafter>,
    has_started: bool,
    listener: Box<dyn Listener>,
}

/// What came of one step of a sequence.
pub(crate) struct Progress {
    pub(crate) accepted_drafts: usize,
    /// Whether each of the head's guesses was right, whether or not it was drafted.
    pub(crate) head_guesses: Vec<bool>,
    pub(crate) ending: Option<Ending>,
}

/// What an ended sequence still holds of the cache.
pub(crate) struct Remains {
    lease: Lease,
    tokens: HashedTokens,
    retention: Retention,
}

impl Remains {
    pub(crate) fn release(self, cache: &mut Cache) {
        cache.release(self.lease, &self.tokens, self.retention);
    }

    #[cfg(test)]
    pub(crate) fn holdings(&self) -> (&Lease, &[Token]) {
        (&self.lease, &self.tokens)
    }
}

impl Sequence {
    /// The prompt must hold between one and `max_len` tokens.
    pub(crate) fn new(submission: Submission, max_len: usize, arrival_step: u64) -> Self {
        let Submission {
            prompt,
            request,
            drafter,
            listener,
        } = submission;
        let prompt_len = prompt.len();
        Self {
            marks: prompt_marks(request.marks, request.priority, prompt_len),
            distinct_tokens: penalized_tokens(&prompt, &request.sampling),
            tokens: prompt,
            lease: Lease::default(),
            share: None,
            priority: request.priority,
            arrival_step,
            uncached_tokens: prompt_len,
            awaited_prefix_len: None,
            failed_restores: 0,
            draft_source: DraftSource::default(),
            proposal_len: 0,
            prompt_len,
            max_len: prompt_len.saturating_add(request.max_tokens).min(max_len),
            unscored: request.scored.positions(prompt_len).into(),
            next_draw: prompt_len - 1,
            end_tokens: request.end_tokens,
            adapter: request.adapter,
            sampling: request.sampling,
            allowed: vec![AllowedTokens::Any],
            drafter,
            has_started: false,
            listener,
        }
    }

    /// The number of tokens that are known but not yet computed.
    pub(crate) fn num_uncomputed(&self) -> usize {
        self.tokens.len() - self.lease.len()
    }

    /// What `num_uncomputed` will be once a step has computed `count` more tokens.
    pub(crate) fn num_uncomputed_after(&self, count: usize) -> usize {
        self.num_uncomputed() - count + usize::from(self.draws_next(self.lease.len() + count))
    }

    /// How many of its first tokens the cache may supply. A position that has yet to yield a pick
    /// must be computed.
    pub(crate) fn max_cached_len(&self) -> usize {
        self.unscored.front().copied().unwrap_or(self.next_draw)
    }

    /// Whether all that it has to compute is the token that it drew last.
    pub(crate) fn is_decoding(&self) -> bool {
        self.num_uncomputed() == 1 && self.tokens.len() > self.prompt_len
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.listener.is_cancelled()
    }

    /// Tells the client what was cached, unless the sequence only resumes after a preemption.
    pub(crate) fn start(&mut self, mut cached_tokens: CachedTokens) {
        if self.has_started {
            return;
        }
        self.has_started = true;
        if self.failed_restores > 0 {
            cached_tokens.obstacle = Some(Obstacle::Unreadable);
        }
        self.listener.send(Update::Started(cached_tokens));
    }

    /// The work of computing the next `count` tokens.
    pub(crate) fn span(&self, count: usize) -> Span<'_> {
        self.span_at(self.lease.len()..self.lease.len() + count)
    }

    fn span_at(&self, positions: Range<usize>) -> Span<'_> {
        Span {
            tokens: &self.tokens,
            known_len: self.num_known(),
            prompt_len: self.prompt_len,
            distinct_tokens: &self.distinct_tokens,
            picks: self.picks_in(&positions),
            next_tokens: usize::from(self.draws_next(positions.end)) + self.proposal_len,
            unread_pick: None,
            positions,
            pages: self.lease.pages(),
            window_pages: self.lease.window_pages(),
            state: self.lease.state_move(),
            adapter: self.adapter.as_ref(),
            sampling: &self.sampling,
            allowed: &self.allowed,
        }
    }

    /// The positions of a span that yield a pick.
    fn picks_in(&self, positions: &Range<usize>) -> Vec<usize> {
        let index_of = |position| self.unscored.partition_point(|&other| other < position);
        let scored = index_of(positions.start)..index_of(positions.end);
        let drawn = self.next_draw.max(positions.start)..positions.end.min(self.max_len - 1);
        self.unscored.range(scored).copied().chain(drawn).collect()
    }

    fn num_known(&self) -> usize {
        self.tokens.len() - self.num_drafted()
    }

    /// Whether a span that ends at `end` draws a token that is to be computed.
    fn draws_next(&self, end: usize) -> bool {
        end >= self.tokens.len() && end + 1 < self.max_len
    }

    /// Takes the picks of a step that has computed `count` more tokens, and commits those tokens to
    /// the cache, apart from drafted ones that were rejected.
    pub(crate) fn advance(
        &mut self,
        count: usize,
        picks: impl Iterator<Item = Result<Pick, StepError>>,
        output: &SpanOutput,
        cache: &mut Cache,
    ) -> Progress {
        let computed_len = self.lease.len() + count;
        let known_len = self.num_known();
        let draft = self.tokens[known_len..].to_vec();
        self.truncate_draft(0);

        let mut progress = self.take_picks(picks, &draft);
        if let Some(drafter) = &mut self.drafter {
            let generated = &self.tokens[known_len..];
            progress.head_guesses = drafter.replace_proposal(generated, &output.proposal);
        }

        let proposal_len = std::mem::take(&mut self.proposal_len);
        if draft.is_empty() && proposal_len == 0 {
            cache.commit(&mut self.lease, &self.tokens, computed_len);
        } else {
            let accepted_len = known_len + progress.accepted_drafts;
            let state_len = computed_len - output.rewound;
            cache.commit_draft(&mut self.lease, &self.tokens, accepted_len, state_len);
        }

        let is_reply_full = self.tokens.len() == self.max_len && self.max_len > self.prompt_len;
        if progress.ending.is_none() && (self.num_uncomputed() == 0 || is_reply_full) {
            progress.ending = Some(Ending::Length);
        }
        progress
    }

    /// Takes picks until the request ends, or until one differs from the drafted token in its
    /// place. The picks after that one were drawn from a wrong prefix.
    fn take_picks(
        &mut self,
        picks: impl Iterator<Item = Result<Pick, StepError>>,
        draft: &[Token],
    ) -> Progress {
        let mut accepted_drafts = 0;
        let mut ending = None;
        for pick in picks {
            ending = match pick {
                Ok(pick) => self.take_pick(pick),
                Err(error) => Some(Ending::Failed(error)),
            };
            if ending.is_some() {
                break;
            }
            if let Some(drafted) = draft.get(accepted_drafts) {
                if self.tokens.last() != Some(drafted) {
                    break;
                }
                accepted_drafts += 1;
            }
        }
        Progress {
            accepted_drafts,
            head_guesses: Vec::new(),
            ending,
        }
    }

    fn take_pick(&mut self, pick: Pick) -> Option<Ending> {
        if self.unscored.pop_front().is_some() {
            self.listener.send(Update::Scored(pick));
            return None;
        }

        self.next_draw += 1;
        let token = pick.token;
        self.tokens.push(token);
        if !self.distinct_tokens.is_empty()
            && let Err(index) = self.distinct_tokens.binary_search(&token)
        {
            self.distinct_tokens.insert(index, token);
        }
        self.listener.send(Update::Generated(pick));

        if self.end_tokens.contains(&token) {
            return Some(Ending::EndToken);
        }
        self.update_allowed(Some(token))
    }

    /// Asks the listener what may follow `last`. Returns an ending if nothing may.
    pub(crate) fn update_allowed(&mut self, last: Option<Token>) -> Option<Ending> {
        match self.listener.allowed_after(last) {
            Ok(AllowedTokens::End) => Some(Ending::EndToken),
            Ok(next) => {
                self.allowed[0] = next;
                None
            }
            Err(error) => Some(Ending::Failed(error)),
        }
    }

    /// Gives the lease back. What the sequence has computed stays cached until it is evicted.
    pub(crate) fn preempt(&mut self, cache: &mut Cache) {
        let lease = std::mem::take(&mut self.lease);
        cache.release(lease, &self.tokens, Retention::ResumesSoon);
    }

    /// Consumes the sequence, so that it ends exactly once.
    pub(crate) fn end(self, ending: Ending, cache: &mut Cache) {
        self.report_end(ending).release(cache);
    }

    /// Does what `end` does, but leaves the lease to be released once no step writes to it.
    pub(crate) fn report_end(mut self, ending: Ending) -> Remains {
        let retention = if matches!(ending, Ending::Failed(_)) {
            Retention::PagesOnly
        } else if self.priority == Priority::Decision {
            Retention::Low
        } else if self.listener.awaits_tool() {
            Retention::ResumesSoon
        } else {
            Retention::Normal
        };
        self.listener.send(Update::Ended(ending));
        Remains {
            lease: self.lease,
            tokens: self.tokens,
            retention,
        }
    }
}

/// The request's marks that lie within its prompt, and one for the prompt's end if that needs it.
fn prompt_marks(mut marks: Vec<Mark>, priority: Priority, prompt_len: usize) -> Vec<Mark> {
    marks.retain(|mark| mark.position < prompt_len);

    let has_end_mark = marks
        .iter()
        .any(|mark| mark.worth > Worth::Unlikely && prompt_len - mark.position <= END_MARK_TOKENS);
    if priority == Priority::Bulk && !has_end_mark {
        marks.push(Mark {
            position: prompt_len - 1,
            worth: Worth::NextTurn,
        });
    }
    marks
}

/// The prompt's distinct tokens in order, or none if there is no repetition penalty.
fn penalized_tokens(prompt: &[Token], sampling: &SamplingParams) -> Vec<Token> {
    if sampling.repetition_penalty == 1.0 {
        return Vec::new();
    }
    let mut tokens = prompt.to_vec();
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}
