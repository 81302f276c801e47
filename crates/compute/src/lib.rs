//! The operations that a model is made of, and their CPU kernels. This crate knows no requests or
//! model families.
//!
//! Start at [`Backend`], which says what each operation does. [`Reference`] spells the same out in
//! plain loops, and [`Cpu`] does it fast.
//!
//! Internal to reflexd. Its interface may change in any release.

mod activation;
mod adapter;
mod attention;
mod backend;
mod batch;
mod ceilings;
mod convolution;
mod copier;
#[allow(unsafe_code)]
mod cpu;
mod delta_net;
mod draw;
mod error;
mod expert_metrics;
mod experts;
mod host_rows;
mod index;
mod kv_format;
mod norm;
mod reference;
mod routes;
mod sampler;
mod streams;

pub use activation::Activation;
pub use adapter::{AdaptedRows, LayerChanges, LowRank};
pub use attention::{HeadNorms, Heads, PAGE_TOKENS, QueryGrowth, Rope, Values};
pub use backend::{Backend, Precision};
pub use batch::{Batch, PrefixOrderEntry, Sequence, StateSlots, Verdict};
pub use ceilings::Ceilings;
pub use convolution::Convolution;
pub use copier::{HostMemory, SlotCopier};
pub use cpu::{Cpu, InstructionSet, Workers};
pub use delta_net::{DeltaNetBuffers, DeltaNetShape, DeltaNetWeights};
pub use draw::{
    Adjustment, CHECKED, DRAWN, DraftCheck, Draw, Drawn, Report, Scores, UNREAD, UnreadAdjustment,
    UnreadUniform,
};
pub use error::ComputeError;
pub use expert_metrics::ExpertMetrics;
pub use experts::{
    ClampedExperts, ExpertBuffers, ExpertKind, ExpertSources, ExpertWeights, SharedExpert,
};
pub use host_rows::{HostRows, TableShape};
pub use index::{Index, IndexWeights};
pub use kv_format::KvFormat;
pub use norm::Norm;
pub use reference::Reference;
pub use reflexd_quant::{
    Coding, GROUP_WEIGHTS, Group, MatrixSource, PART_ROWS, Part, WeightFormat,
};
pub use routes::{Router, Routes};
pub use sampler::Sampler;
