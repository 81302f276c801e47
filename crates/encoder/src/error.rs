//! Why an encoder cannot be loaded.

use reflexd_checkpoint::FileError;
use reflexd_compute::ComputeError;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Compute(#[from] ComputeError),
}
