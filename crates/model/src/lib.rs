//! Checkpoints, architectures, tables and sampling. This crate knows no scheduling and no particular device.
//!
//! Internal to reflexd. Its interface may change in any release.

mod architectures;
mod checkpoint;
mod config;
pub mod convert;
mod demands;
mod encoder;
mod error;
mod executor;
pub mod files;
mod generation;
pub mod gguf;
mod layers;
mod loader;
mod pools;
mod rope;
mod sampler;
mod tables;
mod tensors;

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use demands::Demands;
pub use encoder::{Embedding, SentenceEncoder};
pub use error::LoadError;
pub use executor::{Model, ModelOptions};
pub use generation::GenerationDefaults;
pub use loader::Quantization;
pub use pools::{CacheCosts, CacheSize};
pub use tables::{Placement, TableMetrics, TableOptions};
