//! Measures the speed and the cost of any OpenAI-compatible server, which it knows only by its URL.
//!
//! Internal to reflexd. Its interface may change in any release.

mod client;
mod costs;
mod decisions;
mod output;
mod pace;
mod progress;
mod raw;
mod replay;
mod report;
mod target;
mod usage;
mod weights;
mod workload;

pub use costs::Prices;
pub use decisions::Options as DecisionsOptions;
pub use output::compare;
pub use raw::Options as RawOptions;
pub use raw::roofline::{ModelCost, Roofline};
pub use replay::Options as ReplayOptions;
pub use report::findings::DeviceCeilings;
pub use report::machine::Processor;
pub use target::{Measurement, Target};
pub use weights::Options as WeightsOptions;
pub use workload::Workload;
