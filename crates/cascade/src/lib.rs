//! Answers locally where a small model is confident, and pays an upstream model for the rest.
//!
//! `Cascade::decide` answers typed questions, and `Cascade::respond` answers a chat turn. Both
//! have the `judge` score a local answer, let the `gate` keep or escalate it, call an `upstream`
//! if they must, and record the result in the `ledger`. From the escalations, `learn` trains a
//! head for each recurring question and certifies a threshold for it.
//!
//! This crate knows no kernels and serves no HTTP. It is internal to reflexd, and its interface
//! may change in any release.

mod blocking;
mod cache_use;
mod cascade;
mod conversations;
mod curation;
mod decide;
mod gate;
mod judge;
mod learn;
mod ledger;
mod model_names;
mod options;
mod threshold;
mod turn;
mod upstream;

pub use blocking::run_blocking;
pub use cache_use::CacheUse;
pub use cascade::Cascade;
pub use conversations::conversation_id;
pub use curation::{Commission, CuratorModel};
pub use learn::{
    Calibration, Encoder, HeadChange, HeadReport, Learner, Models, OperatingPoint,
    ROWS_PER_SAMPLED_ROW, Shortfall, StateEmbedding, Trial, min_sampled_rows,
};
pub use ledger::{
    CacheSaving, CascadeSaving, DailyBalance, DraftTotals, FailedCall, HeadInterval, Health,
    KeyCacheSaving, Ledger, LedgerReader, Outlook, OutlookSums, Quality, RouteTotal, Spending,
    Totals, UnansweredCalls,
};
pub use options::{CascadeOptions, OnFailure};
pub use reflexd_database::StoreError;
pub use threshold::max_loss_of;
pub use upstream::{Check, Checkup, Meter, Problem, Upstream, UpstreamConfig};
