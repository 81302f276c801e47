//! Why a checkpoint cannot be served.

use std::path::{Path, PathBuf};

use reflexd_compute::ComputeError;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error(transparent)]
    Compute(#[from] ComputeError),
}

impl LoadError {
    pub(crate) fn file(path: &Path, problem: impl ToString) -> Self {
        Self::File {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }
}
