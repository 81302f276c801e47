//! What is wrong with one of a model's files.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    path: PathBuf,
    problem: String,
}

impl FileError {
    pub fn new(path: &Path, problem: impl ToString) -> Self {
        Self {
            path: path.to_owned(),
            problem: problem.to_string(),
        }
    }
}

pub(crate) fn cut_off(path: &Path, file_bytes: u64, needed: u64) -> io::Error {
    // In the hub's cache the path is a link, and deleting only that would bring the same bytes
    // back.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    io::Error::other(format!(
        "the file is cut off at {file_bytes} of at least {needed} bytes; \
         delete {} and download or make it again",
        target.display()
    ))
}
