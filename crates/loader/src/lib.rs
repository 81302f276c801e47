//! Puts a model on a device, divides the memory, opens the cache's tiers and starts the engine.
//!
//! Internal to reflexd. Its interface may change in any release.

mod device;
mod encoder;
mod engine;
mod executor;
mod fingerprint;
mod fit;
mod kernels;
mod lack;
mod load;
pub mod memory;
mod options;
mod plan;
mod planning;
mod pool;
mod sampling;
mod tables;
mod tiers;
mod tokenizer;

pub use device::{OpenDevice, OpenGpu, default_threads, open_cpu, open_gpu};
pub use encoder::{LoadedEncoder, load_encoder};
pub use engine::EngineStopped;
pub use fit::{check_fit, describe_plan};
pub use lack::TooLittleMemory;
pub use load::{RunningModel, check_tokenizer, load};
pub use options::{Device, ExpertPlacement, Kernels, LoadOptions, ModelRole};
pub use pool::{PoolEntry, load_pool};
pub use tokenizer::load_processor;
