//! Answers locally where a small model is sure, and pays an upstream for the rest. This crate knows no kernels, and
//! serves no HTTP.
//!
//! Internal to reflexd. Its interface may change in any release.

mod blocking;
mod cascade;
mod database;
mod decide;
mod gate;
mod judge;
mod learn;
mod ledger;
mod model_names;
mod text;
mod turn;
mod upstream;

pub use blocking::off_the_runtime;
pub use cascade::{AUTO, Cascade, OnFailure, Options};
pub use database::StoreError;
pub use gate::max_loss_of;
pub use learn::{
    Calibration, Change, Encoder, HeadReport, LabelledRow, Learner, Models, Sentence, Shortfall,
    Terms, Trial,
};
pub use ledger::{Balance, Journal, Ledger, RouteTotal, Spending, Stretch, Totals, Trajectory};
pub use text::tidy;
pub use turn::conversation_id;
pub use upstream::{Upstream, UpstreamConfig};
