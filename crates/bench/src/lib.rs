//! Measures the speed and the cost of any OpenAI-compatible server, which it knows only by its URL.
//!
//! Internal to reflexd. Its interface may change in any release.

mod client;
mod costs;
mod decisions;
mod pace;
mod raw;
mod replay;
mod report;
mod target;
mod weights;
mod workload;

pub use costs::Prices;
pub use decisions::Options as DecisionsOptions;
pub use raw::{Demands, Options as RawOptions, Yardstick};
pub use replay::Options as ReplayOptions;
pub use report::{DeviceCeilings, Processor};
pub use target::{Measurement, Target, compare};
pub use weights::Options as WeightsOptions;
pub use workload::Workload;
