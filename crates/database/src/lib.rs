//! An SQLite file that one thread writes, in the order that the writes are submitted.
//!
//! Internal to reflexd. Its interface may change in any release.

mod error;
mod format;

use std::path::Path;
use std::sync::mpsc;

use rusqlite::{Connection, Transaction, TransactionBehavior};
use tokio::sync::oneshot;

pub use self::error::{StoreError, StoreErrorKind};
pub use self::format::{Format, connect, empty_log};

/// A handle to the writer's thread. The default one has no file, and drops every job.
#[derive(Clone, Default)]
pub struct Database(Option<mpsc::Sender<Job>>);

enum Job {
    Run(Box<dyn FnOnce(&mut Writer) + Send>),
    /// The sender is dropped once the file is closed.
    Close(oneshot::Sender<()>),
}

pub struct Writer {
    connection: Connection,
    description: &'static str,
    is_failing: bool,
}

impl Database {
    pub fn open(folder: &Path, format: &Format) -> Result<Self, StoreError> {
        Self::start(folder, format).map_err(|kind| format.error(folder, kind))
    }

    fn start(folder: &Path, format: &Format) -> Result<Self, StoreErrorKind> {
        let writer = Writer {
            connection: format.open_to_write(folder)?,
            description: format.description,
            is_failing: false,
        };
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new()
            .name(format.file.into())
            .spawn(move || writer.run(&queue))?;
        Ok(Self(Some(jobs)))
    }

    /// Returns once all that has been queued is in the file itself. Later jobs are dropped.
    pub async fn close(&self) {
        let (done, closed) = oneshot::channel();
        if let Some(jobs) = &self.0
            && jobs.send(Job::Close(done)).is_ok()
        {
            closed.await.ok();
        }
    }

    /// The job is queued at once, and runs whether or not its result is awaited.
    pub fn submit<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Writer) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (sender, receiver) = oneshot::channel();
        let run = |writer: &mut Writer| {
            let result = job(writer);
            sender.send(result).ok();
        };
        if let Some(jobs) = &self.0 {
            jobs.send(Job::Run(Box::new(run))).ok();
        }
        receiver
    }
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Job>) {
        for job in queue {
            match job {
                Job::Run(run) => run(&mut self),
                Job::Close(_done) => return self.close(),
            }
        }
    }

    /// SQLite empties its write-ahead log by itself only when the last connection closes, and
    /// another may still be open.
    fn close(self) {
        if !self.empty_log() {
            tracing::warn!(
                "the newest of the {} is still in the -wal file beside it, so copy both",
                self.description
            );
        }
    }

    pub fn empty_log(&self) -> bool {
        empty_log(&self.connection)
    }

    /// Runs `write` in a transaction. A full disk fails every write, so of several failures in a
    /// row only the first is logged.
    pub fn commit<T>(
        &mut self,
        write: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> Result<T, String> {
        let result = self.try_to_commit(write);
        if let Err(error) = &result
            && !self.is_failing
        {
            tracing::error!(
                "the {} cannot be written, and will miss entries until it can: {error}",
                self.description
            );
        }
        self.is_failing = result.is_err();
        result.map_err(|error| error.to_string())
    }

    fn try_to_commit<T>(
        &mut self,
        write: impl FnOnce(&Transaction<'_>) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        let transaction = self
            .connection
            .transaction_with_behavior(TransactionBehavior::Immediate)?;
        let value = write(&transaction)?;
        transaction.commit()?;
        Ok(value)
    }
}
