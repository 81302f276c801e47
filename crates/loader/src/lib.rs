//! Puts a model on a device, divides the memory, opens the cache's tiers and starts the engine.
//!
//! Internal to reflexd. Its interface may change in any release.

mod device;
pub mod fingerprint;
mod load;
pub mod memory;
mod options;
mod tables;
mod tiers;

pub use device::{Opened, Purpose, default_threads, open_cpu, open_gpu};
pub use load::{Running, Stopped, load, load_prompter, without_panic};
pub use options::{Device, LoadOptions};
