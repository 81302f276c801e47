//! The operations that a model is made of, and their CPU kernels. This crate knows no requests or architectures.
//!
//! Internal to reflexd. Its interface may change in any release.

mod backend;
mod batch;
mod ceilings;
#[allow(unsafe_code)]
mod cpu;
mod host_rows;
mod kv_format;
mod porter;
mod recurrence;
mod reference;
mod routes;
mod sampler;

pub use backend::{
    Activation, Backend, ComputeError, HeadNorms, Heads, Norm, PAGE_TOKENS, Precision, Rotation,
    Values,
};
pub use batch::{Batch, Neighbour, Sequence, StateSlots};
pub use ceilings::Ceilings;
pub use cpu::{Cpu, InstructionSet, Workers};
pub use host_rows::HostRows;
pub use kv_format::KvFormat;
pub use porter::{HostMemory, Porter};
pub use recurrence::{DeltaRule, Recurrence, RecurrenceRows};
pub use reference::Reference;
pub use reflexd_quant::{BLOCK, Group, MatrixSource, PART_ROWS, Part, WeightFormat};
pub use routes::Router;
pub use sampler::{Adjustment, Draw, Sampler, all_finite};
