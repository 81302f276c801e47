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
mod cascade;
mod conversations;
mod database;
mod decide;
mod gate;
mod judge;
mod learn;
mod ledger;
mod model_names;
mod options;
mod text;
mod threshold;
mod turn;
mod upstream;

pub use blocking::off_the_runtime;
pub use cascade::Cascade;
pub use conversations::conversation_id;
pub use database::StoreError;
pub use learn::{
    Calibration, Change, Encoder, HeadReport, LabelledRow, Learner, Models, Sentence, Shortfall,
    Terms, Trial,
};
pub use ledger::{Balance, Journal, Ledger, RouteTotal, Spending, Stretch, Totals, Trajectory};
pub use model_names::AUTO;
pub use options::{OnFailure, Options};
pub use text::tidy;
pub use threshold::max_loss_of;
pub use upstream::{Upstream, UpstreamConfig};
