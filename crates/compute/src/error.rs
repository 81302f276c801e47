//! The ways in which a back end can fail.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum ComputeError {
    #[error("out of memory: could not reserve {} MiB ({cause})", bytes.div_ceil(1 << 20))]
    OutOfMemory { bytes: usize, cause: io::Error },
    #[error(
        "out of GPU memory: {} MiB were needed, and {} MiB are free",
        bytes.div_ceil(1 << 20),
        free >> 20
    )]
    OutOfDeviceMemory { bytes: usize, free: usize },
    /// The device failed, or cannot do what was asked of it.
    #[error("{0}")]
    Device(String),
    #[error("could not start a compute thread ({0})")]
    Thread(io::Error),
    /// Weights could not be read from their `MatrixSource`.
    #[error(transparent)]
    Source(io::Error),
}
