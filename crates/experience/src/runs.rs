//! The handle through which a server changes the store of runs. One thread does the writing, in the
//! order of the calls.

use std::path::{Path, PathBuf};
use std::time::Duration;

use reflexd_chat::{ApiError, ErrorKind, RunLabel};
use reflexd_database::{Database, StoreError, Writer};
use rusqlite::{Connection, OptionalExtension, params};
use tracing::{info, warn};

use crate::arrival::Arrival;
use crate::format::{FORMAT, now};
use crate::playbook::Assignment;
use crate::reader::RunReader;
use crate::step::{self, Begun, Exchange};
use crate::{old_ledger, removal};

#[derive(Clone)]
pub struct Runs {
    database: Database,
    folder: PathBuf,
}

/// A step that has its place in a run, and waits for its reply.
pub struct OpenStep {
    database: Database,
    pub(crate) begun: Begun,
}

impl Runs {
    /// This first takes over the trajectories of an older ledger in the folder.
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        old_ledger::move_trajectories(folder)?;
        Ok(Self {
            database: Database::open(folder, &FORMAT)?,
            folder: folder.to_owned(),
        })
    }

    /// Returns once all that has been recorded is in the file.
    pub async fn close(&self) {
        self.database.close().await;
    }

    pub fn reader(&self) -> Result<RunReader, StoreError> {
        RunReader::open_as_it_is(&self.folder)
    }

    /// A connection for reading, beside the writer's.
    pub(crate) fn connect(&self) -> Result<Connection, StoreError> {
        let connection = FORMAT.open_to_read(&self.folder);
        connection.map_err(|kind| FORMAT.error(&self.folder, kind))
    }

    pub(crate) fn error(&self, error: rusqlite::Error) -> StoreError {
        FORMAT.error(&self.folder, error)
    }

    /// Puts a request into its run, which can be scored from then on. An answer is worth more than
    /// its record, so a failure to write is only logged, and gives `None`.
    ///
    /// This hashes and waits, so it belongs on a thread that may block.
    pub fn begin(&self, arrival: Arrival<'_>) -> Result<Option<OpenStep>, ApiError> {
        let head = arrival.into_head(now());
        let job = |writer: &mut Writer| writer.commit(|transaction| step::begin(transaction, head));
        let Ok(Ok(begun)) = self.database.submit(job).blocking_recv() else {
            return Ok(None);
        };
        Ok(Some(OpenStep {
            database: self.database.clone(),
            begun: begun?,
        }))
    }

    /// Replaces a run's reward and its note, which are for its steps so far. Returns whether the
    /// key has such a run.
    pub async fn score(
        &self,
        key: String,
        run: String,
        reward: f64,
        note: Option<String>,
    ) -> Result<bool, ApiError> {
        let update = move |connection: &Connection| {
            let update = "UPDATE runs SET reward = ?, note = ?, updated = ?,
                    scored_steps = (SELECT count(*) FROM steps WHERE run = runs.id)
                WHERE name = ? AND key = ? RETURNING id";
            let values = params![reward, note, now(), run, key];
            let scored = connection.query_row(update, values, |row| row.get(0));
            let Some(run) = scored.optional()? else {
                return Ok(false);
            };
            Assignment::take_reward(connection, run)?;
            Ok(true)
        };
        self.write(update).await
    }

    /// Returns whether the key had such a run.
    pub async fn delete(&self, key: String, run: String) -> Result<bool, ApiError> {
        let delete = move |connection: &Connection| removal::delete_named(connection, &key, &run);
        let was_there = self.write(delete).await?;
        if was_there {
            self.erase_log().await;
        }
        Ok(was_there)
    }

    /// Deletes the runs that have had neither a step nor a reward for so long.
    pub async fn prune(&self, age: Duration) {
        let age = i64::try_from(age.as_millis()).unwrap_or(i64::MAX);
        let time = now().saturating_sub(age);
        let delete = move |connection: &Connection| removal::delete_some_before(connection, time);
        let mut total = 0;
        while let Ok(count @ 1..) = self.write(delete).await {
            total += count;
        }
        if total > 0 {
            self.erase_log().await;
            info!("deleted {total} runs for their age");
        }
    }

    /// SQLite overwrites deleted rows in the file, but its write-ahead log has older copies.
    pub(crate) async fn erase_log(&self) {
        let emptied = self.database.submit(|writer| writer.empty_log());
        if emptied.await != Ok(true) {
            warn!("a reader has the store of runs open, so deleted text is still in its files");
        }
    }

    /// For a thread that may block. A failure is only logged.
    pub(crate) fn write_and_wait(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<()> + Send + 'static,
    ) {
        let job = |writer: &mut Writer| writer.commit(|transaction| change(transaction));
        self.database.submit(job).blocking_recv().ok();
    }

    pub(crate) async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        let job = |writer: &mut Writer| writer.commit(|transaction| change(transaction));
        let cause = match self.database.submit(job).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(cause)) => cause,
            Err(_) => "it is closed".to_owned(),
        };
        let message = format!("The store of runs cannot be written: {cause}.");
        Err(ApiError::new(ErrorKind::Internal, message))
    }
}

impl OpenStep {
    pub fn label(&self) -> &RunLabel {
        &self.begun.label
    }

    /// Queues the record at once. The future ends when it is written.
    pub fn finish(self, exchange: Exchange) -> impl Future<Output = ()> + use<> {
        let begun = self.begun;
        let job = |writer: &mut Writer| writer.commit(|file| begun.finish(file, exchange));
        let written = self.database.submit(job);
        async {
            written.await.ok();
        }
    }
}
