//! Model families, the layers that they are made of, tables and sampling. This crate knows no
//! scheduling and no particular device.
//!
//! A [`Checkpoint`] is a model's files, matched with a family from the registry. A [`Model`] is
//! that family's decoder on a back end, and runs the scheduler's steps.
//!
//! Internal to reflexd. Its interface may change in any release.

mod adapters;
mod checkpoint;
mod config;
mod cost;
mod decoder;
mod dry_run;
mod error;
mod executor;
mod families;
mod footprint;
mod kv_cache;
mod layers;
mod pool;
mod quantization;
mod registry;
mod rope;
mod sampler;
mod spec;
mod stage;
mod step;
mod tables;
mod weight_loader;

pub use checkpoint::Checkpoint;
pub use config::Config;
pub use cost::StepCost;
pub use error::LoadError;
pub use executor::{Model, ModelOptions, Stages};
pub use families::memory::HEAD_NORM_EPSILON;
pub use footprint::{Bytes, Footprint};
pub use kv_cache::{CacheCosts, CacheSize};
pub use quantization::Quantization;
pub use reflexd_compute::ExpertMetrics;
pub use stage::Stage;
pub use tables::{Placement, TableMetrics, TableOptions};
