//! The contract between the scheduler and a model: plain integers in, plain integers out.
//!
//! Internal to reflexd. Its interface may change in any release.

mod plan;
mod request;

pub use plan::{
    Capacity, Executor, Logprobs, PageCopy, PageId, Pick, Pipeline, SidePool, Span, SpanOutput,
    StateMove, StepError, StepOutput, StepPlan, Upcoming, max_window_pages,
};
pub use request::{
    Adapter, AllowedTokens, Mark, Priority, Request, SamplingParams, Scope, Scored, Token, Worth,
};
