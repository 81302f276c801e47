//! The contract between the scheduler and a model: plain integers in, plain integers out.
//!
//! Internal to reflexd. Its interface may change in any release.

mod plan;
mod request;

pub use plan::{
    Capacity, Executor, Logprobs, PageCopy, PageId, Pick, SidePool, Span, StateMove, StepError,
    StepOutput, StepPlan, window_pages,
};
pub use request::{Mark, Next, Priority, Request, Sampling, Scope, Token, Worth};
