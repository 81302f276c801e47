//! Opens the ledger's file, and knows its format's version.

use std::fs::{DirBuilder, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

const NAME: &str = "ledger.sqlite";

/// SQLite's `user_version`. A new one needs a migration from each before it, and a file in `tests/formats`.
const FORMAT: i32 = 1;

/// SQLite's `application_id`.
const MAGIC: i32 = i32::from_be_bytes(*b"RFXL");

/// Several servers may share the file.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct LedgerError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error(transparent)]
    File(#[from] std::io::Error),
    #[error(transparent)]
    Database(#[from] rusqlite::Error),
    #[error("there is no ledger; name the server's folder with --state-dir")]
    Missing,
    #[error("this is another program's database; move it away")]
    Foreign,
    #[error("a newer reflexd wrote it in format {0}, and this one reads format {FORMAT}")]
    Newer(i32),
}

pub(super) fn blame<T>(folder: &Path, outcome: Result<T, Problem>) -> Result<T, LedgerError> {
    outcome.map_err(|problem| LedgerError { path: folder.join(NAME), problem })
}

/// Creates what is missing, for its owner's eyes only.
pub(super) fn open_to_write(folder: &Path) -> Result<Connection, Problem> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.map_err(
        |error| if error.kind() == ErrorKind::AlreadyExists { ErrorKind::NotADirectory.into() } else { error },
    )?;
    match OpenOptions::new().write(true).create_new(true).mode(0o600).open(folder.join(NAME)) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
        _ => {}
    }
    let mut connection = connect(folder)?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    if is_blank(&transaction)? {
        transaction.execute_batch(include_str!("schema.sql"))?;
        transaction.pragma_update(None, "application_id", MAGIC)?;
    }
    // This also finds out now whether the file can be written.
    transaction.pragma_update(None, "user_version", FORMAT)?;
    transaction.commit()?;
    // With these a commit survives the process without waiting for the disk, and a reader stalls no server.
    connection.pragma_update(None, "journal_mode", "wal")?;
    connection.pragma_update(None, "synchronous", "normal")?;
    Ok(connection)
}

pub(super) fn open_to_read(folder: &Path) -> Result<Connection, Problem> {
    let connection = folder.join(NAME).try_exists()?.then(|| connect(folder)).ok_or(Problem::Missing)??;
    if is_blank(&connection)? { Err(Problem::Missing) } else { Ok(connection) }
}

fn connect(folder: &Path) -> Result<Connection, Problem> {
    // An absolute path cannot be taken for a `file:` URI.
    let connection =
        Connection::open_with_flags(std::path::absolute(folder.join(NAME))?, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    Ok(connection)
}

/// Fails unless it is blank, or a ledger that this version can read.
fn is_blank(connection: &Connection) -> Result<bool, Problem> {
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    match (pragma("application_id")?, pragma("user_version")?, pragma("schema_version")?) {
        (0, 0, 0) => Ok(true),
        (MAGIC, FORMAT, _) => Ok(false),
        (MAGIC, format, _) if format > FORMAT => Err(Problem::Newer(format)),
        _ => Err(Problem::Foreign),
    }
}
