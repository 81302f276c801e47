//! What can go wrong with a database file, and what the user can do about it.

use std::path::PathBuf;

use rusqlite::ErrorCode;

#[derive(Debug, thiserror::Error)]
#[error("{}: {kind}", path.display())]
pub struct StoreError {
    path: PathBuf,
    kind: StoreErrorKind,
}

impl StoreError {
    pub fn new(path: PathBuf, kind: impl Into<StoreErrorKind>) -> Self {
        let kind = kind.into();
        Self { path, kind }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StoreErrorKind {
    #[error(transparent)]
    File(#[from] std::io::Error),
    #[error(transparent)]
    Database(rusqlite::Error),
    #[error("{0}; move it away, and a new one is started")]
    Damaged(rusqlite::Error),
    #[error("{0}; if the disk is full, `reflexd cache clear` makes room")]
    Unwritable(rusqlite::Error),
    #[error("there is no {0}; name the server's folder with --state-dir")]
    Missing(&'static str),
    #[error("this is another program's database; move it away")]
    Foreign,
    #[error("a newer reflexd wrote it in format {found}, and this one reads format {known}")]
    Newer { found: i32, known: i32 },
    #[error("it has format {0}, which no release wrote; move it away, and a new one is started")]
    Unreleased(i32),
}

impl From<rusqlite::Error> for StoreErrorKind {
    fn from(error: rusqlite::Error) -> Self {
        if matches!(error, rusqlite::Error::FromSqlConversionFailure(..)) {
            return Self::Damaged(error);
        }
        match error.sqlite_error_code() {
            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => Self::Damaged(error),
            // SQLite reports a full disk with either of these codes.
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => Self::Unwritable(error),
            _ => Self::Database(error),
        }
    }
}
