//! The plan of one step, its output, and the executor that turns the one into the other.

use std::ops::Range;

use crate::request::{Adapter, AllowedTokens, SamplingParams, Token};

/// Runs steps. It owns the bytes of the KV pages; the scheduler decides what each page is for.
pub trait Executor {
    fn capacity(&self) -> Capacity;

    /// After an error the contents of all pages are unknown.
    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError>;

    /// This is present if the executor works while its caller goes on.
    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        None
    }
}

/// Runs steps in the order of their starts. A step may be started while one other is unfinished, so
/// that the device does not wait for the host between the two.
///
/// After an error the contents of all pages are unknown, and no step is left to finish.
pub trait Pipeline {
    fn start(&mut self, plan: &StepPlan<'_>) -> Result<(), StepError>;

    /// Waits for the oldest step that is unfinished.
    fn finish(&mut self) -> Result<StepOutput, StepError>;
}

/// What an executor has room for.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
    pub page_tokens: usize,
    /// The most tokens that one step may compute.
    pub step_tokens: usize,
    pub side: SidePool,
    /// The most tokens in a short step, or zero if the model has no MTP head. Only in such a step
    /// does the head propose tokens, and are recurrent states rewound past rejected ones.
    pub short_step_tokens: usize,
}

/// A second pool of memory, for the layers that do not need pages for a whole context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SidePool {
    None,
    /// The pool of sliding-window layers, which attend only to the last `tokens` tokens. It has at
    /// least [`max_window_pages`] pages, or as many as the main pool.
    Window {
        tokens: usize,
        pages: usize,
    },
    /// The pool of recurrent layers' states. It has at least two slots.
    States {
        slots: usize,
    },
}

/// The most pages of a window that one sequence needs in one step.
pub fn max_window_pages(window: usize, step_tokens: usize, page_tokens: usize) -> usize {
    let tokens = window.saturating_add(step_tokens - 1);
    // The tokens need not start at a page boundary, which may cost one more page.
    tokens.div_ceil(page_tokens) + 1
}

impl Capacity {
    /// The number of tokens that fit in all pages together.
    pub fn tokens(&self) -> usize {
        self.pages * self.page_tokens
    }
}

/// A page of keys and values, across all layers of a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageId(pub u32);

impl PageId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Gives a sequence its own copy of a page that it shares only in part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    pub from: PageId,
    pub to: PageId,
}

/// The slots of a sequence's recurrent state before a step and after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateMove {
    /// This is `None` at the sequence's start. Other spans may read the slot too, unless it is also
    /// `to`.
    pub from: Option<u32>,
    pub to: u32,
}

/// One batch of work, which takes one forward pass.
#[derive(Debug)]
pub struct StepPlan<'a> {
    /// The copies within the main pool. They are made in order, before any span is computed.
    pub copies: &'a [PageCopy],
    /// The copies within the pool of windows, which are made in the same way.
    pub window_copies: &'a [PageCopy],
    pub spans: Vec<Span<'a>>,
    /// The tokens that the next step will compute if no request comes or goes, apart from those
    /// that this step draws. The executor may prefetch what they need.
    pub upcoming: Vec<Upcoming<'a>>,
}

/// Some consecutive tokens of one sequence.
#[derive(Debug)]
pub struct Upcoming<'a> {
    /// The sequence from its start, since what a token needs may depend on those before it.
    pub tokens: &'a [Token],
    pub positions: Range<usize>,
}

/// Consecutive tokens of one sequence to compute. A prefill chunk and a decode step differ only in
/// length.
#[derive(Debug)]
pub struct Span<'a> {
    /// Every known token of the sequence, and then any that are drafted.
    pub tokens: &'a [Token],
    /// How many of `tokens` are known, and not drafted.
    pub known_len: usize,
    pub prompt_len: usize,
    /// The known tokens without duplicates. It is empty unless there is a repetition penalty.
    pub distinct_tokens: &'a [Token],
    /// The positions to compute. All earlier ones are in `pages` already.
    pub positions: Range<usize>,
    /// The positions, among those computed, that each yield a [`Pick`] for the position after, in
    /// ascending order. If the token there is known, it is scored. Otherwise one is drawn, as if
    /// the drafted tokens before it had been drawn too.
    pub picks: Vec<usize>,
    /// How many tokens the span gives for the next step to compute, unless the reply ends. The
    /// first is drawn. Any others are a proposal of the MTP head, which needs `pages` to have room
    /// for as many positions after `positions`.
    pub next_tokens: usize,
    /// If this is present, the span's one position comes just after `tokens`. Its token is the pick
    /// with this index in the step before, which a [`Pipeline`] has yet to finish.
    pub unread_pick: Option<usize>,
    /// The page table: position `p` lives in `pages[p / page_tokens]`.
    pub pages: &'a [PageId],
    /// The page table in the pool of windows, if there is one. Pages that no position of the span
    /// attends to may belong to other sequences.
    pub window_pages: &'a [PageId],
    /// This is present if the model has recurrent layers.
    pub state: Option<StateMove>,
    pub adapter: Option<&'a Adapter>,
    pub sampling: &'a SamplingParams,
    /// For each draw in turn, the tokens that may be drawn. A draw without an entry is free.
    pub allowed: &'a [AllowedTokens],
}

impl Span<'_> {
    pub fn draws_next(&self) -> bool {
        self.next_tokens > 0
    }

    pub fn proposal_len(&self) -> usize {
        self.next_tokens.saturating_sub(1)
    }

    /// The drafted tokens that it computes.
    pub fn draft(&self) -> &[Token] {
        &self.tokens[self.known_len..]
    }
}

#[derive(Debug)]
pub struct StepOutput {
    /// Has a result for each position in each span's `picks`, in order. An error ends only that
    /// request.
    pub picks: Vec<Result<Pick, StepError>>,
    /// Has a result for each span. An error ends only that request, and makes void what the span
    /// has written and picked.
    pub spans: Vec<Result<SpanOutput, StepError>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpanOutput {
    /// How many of the span's last positions its recurrent state leaves out. In a short step those
    /// are the drafted tokens from the first that was not drawn.
    pub rewound: usize,
    /// The MTP head's guess at what follows the last pick that has only right tokens before it.
    pub proposal: Vec<Token>,
}

/// A token that was drawn, or a known one that was scored.
#[derive(Clone, Debug, PartialEq)]
pub struct Pick {
    pub token: Token,
    pub logprobs: Option<Logprobs>,
}

/// Log-probabilities as the model gave them, before bias, penalties and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub picked: f32,
    /// The likeliest tokens, in descending order.
    pub top: Vec<(Token, f32)>,
    /// The log-probability of each of the request's `labels`.
    pub labels: Vec<f32>,
    /// The final hidden state that the logits were computed from, if the request has labels.
    pub hidden: Vec<f32>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StepError(pub String);
