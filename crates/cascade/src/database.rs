//! An SQLite file with a versioned format. One thread does all the writing, in the order that it is asked.

use std::fs::{DirBuilder, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use rusqlite::backup::Backup;
use rusqlite::{Connection, ErrorCode, OpenFlags, Transaction, TransactionBehavior};
use tokio::sync::oneshot;

/// Several servers may share a file.
const LOCK_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Format {
    pub(crate) file: &'static str,
    /// What messages call it.
    pub(crate) content: &'static str,
    /// SQLite's `application_id`.
    pub(crate) magic: [u8; 4],
    pub(crate) schema: &'static str,
    /// The first that was released.
    pub(crate) oldest_version: i32,
    /// Each leads to the next version, starting from that. Every version has a file in `tests/formats`.
    pub(crate) migrations: &'static [&'static str],
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct StoreError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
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

impl From<rusqlite::Error> for Problem {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => Self::Damaged(error),
            // A full disk shows as either.
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => Self::Unwritable(error),
            _ if matches!(error, rusqlite::Error::FromSqlConversionFailure(..)) => {
                Self::Damaged(error)
            }
            _ => Self::Database(error),
        }
    }
}

enum Job {
    Run(Box<dyn FnOnce(&mut Writer) + Send>),
    /// The sender is dropped once the file is closed.
    Close(oneshot::Sender<()>),
}

/// The default one keeps nothing.
#[derive(Clone, Default)]
pub(crate) struct Database(Option<mpsc::Sender<Job>>);

pub(crate) struct Writer {
    connection: Connection,
    content: &'static str,
    is_failing: bool,
}

impl Format {
    /// SQLite's `user_version`.
    fn version(&self) -> i32 {
        self.oldest_version + self.migrations.len() as i32
    }

    pub(crate) fn blame<T>(
        &self,
        folder: &Path,
        outcome: Result<T, Problem>,
    ) -> Result<T, StoreError> {
        outcome.map_err(|problem| StoreError {
            path: folder.join(self.file),
            problem,
        })
    }
}

impl Database {
    pub(crate) fn open(folder: &Path, format: &Format) -> Result<Self, StoreError> {
        let start = || {
            let writer = Writer {
                connection: open_to_write(folder, format)?,
                content: format.content,
                is_failing: false,
            };
            let (jobs, queue) = mpsc::channel::<Job>();
            std::thread::Builder::new()
                .name(format.file.into())
                .spawn(move || writer.work(&queue))?;
            Ok(Self(Some(jobs)))
        };
        format.blame(folder, start())
    }

    /// Returns once all that has been queued is in the file itself. Later jobs are dropped.
    pub(crate) async fn close(&self) {
        let (done, closed) = oneshot::channel();
        if let Some(jobs) = &self.0
            && jobs.send(Job::Close(done)).is_ok()
        {
            closed.await.ok();
        }
    }

    /// The job is queued at once, and runs whether or not its outcome is awaited.
    pub(crate) fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Writer) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (done, outcome) = oneshot::channel();
        if let Some(jobs) = &self.0 {
            jobs.send(Job::Run(Box::new(|writer| drop(done.send(job(writer))))))
                .ok();
        }
        outcome
    }
}

impl Writer {
    fn work(mut self, queue: &mpsc::Receiver<Job>) {
        for job in queue {
            match job {
                Job::Run(run) => run(&mut self),
                Job::Close(_done) => return self.close(),
            }
        }
    }

    /// SQLite empties its write-ahead log by itself only when the last connection closes, and another may be open.
    fn close(self) {
        let is_held_up = self
            .connection
            .query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| {
                row.get::<_, bool>(0)
            });
        if is_held_up != Ok(false) {
            tracing::warn!(
                "the newest of the {} is still in the -wal file beside it, so copy both",
                self.content
            );
        }
    }

    /// A full disk fails every write, and is logged once.
    pub(crate) fn commit<T>(
        &mut self,
        write: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> Result<T, String> {
        let transaction = self
            .connection
            .transaction_with_behavior(TransactionBehavior::Immediate);
        let outcome = transaction
            .and_then(|open| write(&open).and_then(|value| open.commit().map(|()| value)));
        if let (Err(error), false) = (&outcome, self.is_failing) {
            tracing::error!(
                "the {} cannot be written, and will miss entries until it can: {error}",
                self.content
            );
        }
        self.is_failing = outcome.is_err();
        outcome.map_err(|error| error.to_string())
    }
}

/// Creates what is missing, for its owner's eyes only.
fn open_to_write(folder: &Path, format: &Format) -> Result<Connection, Problem> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.map_err(|error| {
        if error.kind() == ErrorKind::AlreadyExists {
            ErrorKind::NotADirectory.into()
        } else {
            error
        }
    })?;
    let path = folder.join(format.file);
    match OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)
    {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
        _ => {}
    }
    let mut connection = connect(&path)?;
    bring_up_to_date(&mut connection, format)?;
    // With these a commit survives the process without waiting for the disk, and a reader stalls no server.
    connection.pragma_update(None, "journal_mode", "wal")?;
    connection.pragma_update(None, "synchronous", "normal")?;
    Ok(connection)
}

/// All at once or not at all. This also finds out whether the file can be written.
fn bring_up_to_date(connection: &mut Connection, format: &Format) -> Result<(), Problem> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    match stored_version(&transaction, format)? {
        None => {
            transaction.execute_batch(format.schema)?;
            transaction.pragma_update(None, "application_id", i32::from_be_bytes(format.magic))?;
        }
        Some(found) => {
            for steps in &format.migrations[(found - format.oldest_version) as usize..] {
                transaction.execute_batch(steps)?;
            }
        }
    }
    transaction.pragma_update(None, "user_version", format.version())?;
    Ok(transaction.commit()?)
}

/// An older file is migrated in a temporary copy, since it may be read-only, or in use by an older server.
pub(crate) fn open_to_read(folder: &Path, format: &Format) -> Result<Connection, Problem> {
    let path = folder.join(format.file);
    let connection = path
        .try_exists()?
        .then(|| connect(&path))
        .ok_or(Problem::Missing(format.content))??;
    if stored_version(&connection, format)?.ok_or(Problem::Missing(format.content))?
        == format.version()
    {
        return Ok(connection);
    }
    let mut copy = Connection::open("")?;
    Backup::new(&connection, &mut copy)?.run_to_completion(
        i32::MAX,
        Duration::from_millis(50),
        None,
    )?;
    bring_up_to_date(&mut copy, format)?;
    Ok(copy)
}

fn connect(path: &Path) -> Result<Connection, Problem> {
    // An absolute path cannot be taken for a `file:` URI.
    let connection = Connection::open_with_flags(
        std::path::absolute(path)?,
        OpenFlags::SQLITE_OPEN_READ_WRITE,
    )?;
    connection.busy_timeout(LOCK_PATIENCE)?;
    Ok(connection)
}

/// `None` if it is blank. Fails unless this release can read it.
fn stored_version(connection: &Connection, format: &Format) -> Result<Option<i32>, Problem> {
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    let (magic, found) = (pragma("application_id")?, pragma("user_version")?);
    match (magic, found, pragma("schema_version")?) {
        (0, 0, 0) => Ok(None),
        _ if magic.to_be_bytes() != format.magic => Err(Problem::Foreign),
        _ if found < format.oldest_version => Err(Problem::Unreleased(found)),
        _ if found > format.version() => Err(Problem::Newer {
            found,
            known: format.version(),
        }),
        _ => Ok(Some(found)),
    }
}
