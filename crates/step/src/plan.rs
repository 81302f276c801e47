//! One step of work, and what comes of it.

use std::ops::Range;

use crate::{Next, Sampling, Token};

/// Runs steps. It owns the bytes of the KV pages; the scheduler decides what each page is for.
pub trait Executor {
    fn capacity(&self) -> Capacity;

    /// After an error the contents of all pages are unknown.
    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError>;
}

/// What an executor has room for.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
    pub page_tokens: usize,
    /// The most tokens that one step may compute.
    pub step_tokens: usize,
    pub side: SidePool,
}

/// Memory for the layers that need no pages for a whole context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SidePool {
    None,
    /// For layers that see only so many tokens. It has at least [`window_pages`], or as many pages as the main pool.
    Window {
        tokens: usize,
        pages: usize,
    },
    /// For recurrent layers. It has at least two slots.
    States {
        slots: usize,
    },
}

/// The most pages of a window that one sequence needs in one step.
pub fn window_pages(window: usize, step_tokens: usize, page_tokens: usize) -> usize {
    window.saturating_add(step_tokens - 1).div_ceil(page_tokens) + 1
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCopy {
    pub from: PageId,
    pub to: PageId,
}

/// The slots of a sequence's recurrent state before a step and after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateMove {
    /// `None` at the sequence's start. Other spans may read it too, unless it is also `to`.
    pub from: Option<u32>,
    pub to: u32,
}

#[derive(Debug)]
pub struct StepPlan<'a> {
    /// Made in order, before any span is computed.
    pub copies: &'a [PageCopy],
    pub window_copies: &'a [PageCopy],
    pub spans: Vec<Span<'a>>,
    /// The tokens that the next step will compute if no request comes or goes, but for those that this one draws.
    pub upcoming: Vec<&'a [Token]>,
}

/// Consecutive tokens of one sequence to compute. A prefill chunk and a decode step differ only in length.
#[derive(Debug)]
pub struct Span<'a> {
    /// Every known token of the sequence, and then any that are drafted.
    pub tokens: &'a [Token],
    pub known: usize,
    pub prompt_len: usize,
    /// Each known token once, if the request has a repetition penalty.
    pub distinct: &'a [Token],
    /// The positions to compute. All earlier ones are in `pages` already.
    pub positions: Range<usize>,
    /// The positions, among those computed, that each yield a [`Pick`] for the position after. Where that token is
    /// known it is scored; otherwise it is drawn, as if the tokens before it had been.
    pub picks: Range<usize>,
    /// Whether it draws a token that the next step will compute, unless that token ends the reply.
    pub draws_next: bool,
    /// Position `p` lives in `pages[p / page_tokens]`.
    pub pages: &'a [PageId],
    /// Likewise in a side pool for windows. Pages that no position of the span sees may be anybody's.
    pub window_pages: &'a [PageId],
    /// Present with a side pool for states.
    pub state: Option<StateMove>,
    pub sampling: &'a Sampling,
    /// For each draw in turn, the tokens that may be drawn. Without an entry all may.
    pub allowed: &'a [Next],
}

#[derive(Debug)]
pub struct StepOutput {
    /// One for each position in each span's `picks`, in order. An error ends that request alone.
    pub picks: Vec<Result<Pick, StepError>>,
    /// One for each span. An error ends that request alone, and what the span has written and picked is void.
    pub spans: Vec<Result<(), StepError>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pick {
    pub token: Token,
    pub logprobs: Option<Logprobs>,
}

/// Log-probabilities as the model gave them, before bias, penalties and temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub picked: f32,
    /// Likeliest first.
    pub top: Vec<(Token, f32)>,
    /// One for each of the request's `labels`.
    pub labels: Vec<f32>,
    /// If it has labels, the final hidden state that the logits were computed from.
    pub hidden: Vec<f32>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StepError(pub String);
