//! The back end for NVIDIA GPUs. It needs no CUDA to build, and finds the driver and cuBLAS at run
//! time. This crate knows no requests or model families.
//!
//! Start at `backend/operations.rs`, where each operation becomes a command that names a kernel of
//! `kernels/`. `queue` then runs a whole step's commands at once.
//!
//! Internal to reflexd. Its interface may change in any release.

mod adapter;
mod attention;
mod backend;
mod buffer;
mod copier;
#[allow(unsafe_code)]
mod cublas;
mod delta_net;
#[allow(unsafe_code)]
mod driver;
mod elementwise;
mod file_rows;
mod host_experts;
mod mapped_tables;
mod matrix;
#[allow(unsafe_code)]
mod module;
mod padding;
#[allow(unsafe_code)]
mod pinned;
#[allow(unsafe_code)]
mod probe;
mod ptx;
mod queue;
mod routes;
mod routing;
mod sample;
mod scratch;
mod self_test;
mod streams;
mod tuning;

pub use backend::Cuda;
pub use driver::MemoryInfo;
pub use host_experts::{ExpertCache, ExpertShares};
pub use probe::{Driver, Gpu, GpuUnavailable};
pub use queue::{Choices, KernelPolicy, STEP_SIZES};
pub use tuning::{Pass, Tuning};
