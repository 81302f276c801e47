//! Takes over the trajectories that earlier releases kept in the ledger. Their table is the same in
//! each of its formats.
//!
//! The two files cannot share a transaction. So a row leaves the ledger only once its step is
//! safely on the disk, and a step that is there already is not added again.

mod decoding;

use std::path::{Path, PathBuf};

use reflexd_chat::Privacy;
use reflexd_database::{StoreError, StoreErrorKind, connect, empty_log};
use reflexd_wire::RunNames;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};
use tracing::info;

use crate::arrival::Arrival;
use crate::format::{FORMAT, unstorable};
use crate::step;
use crate::transcript::parsed;

const FILE: &str = "ledger.sqlite";
const ROWS_AT_ONCE: usize = 256;

pub(crate) struct OldLedger {
    connection: Connection,
    path: PathBuf,
}

struct Trajectory {
    number: i64,
    request: String,
    conversation: String,
    time: i64,
    path: String,
    body: String,
    reply: String,
    key: String,
}

pub(crate) fn move_trajectories(folder: &Path) -> Result<(), StoreError> {
    let Some(ledger) = OldLedger::open(folder)? else {
        return Ok(());
    };
    info!("moving the ledger's trajectories to the store of runs");
    let mut runs = open_durably(folder).map_err(|kind| FORMAT.error(folder, kind))?;
    while let Some(last) = ledger.copy_some(0, &mut runs, folder)? {
        let delete = "DELETE FROM trajectories WHERE rowid <= ?";
        let deleted = ledger.connection.execute(delete, [last]);
        deleted.map_err(|error| ledger.error(error))?;
    }
    empty_log(&ledger.connection);
    Ok(())
}

/// A commit on this connection outlasts a power cut.
fn open_durably(folder: &Path) -> Result<Connection, StoreErrorKind> {
    let connection = FORMAT.open_to_write(folder)?;
    connection.pragma_update(None, "synchronous", "full")?;
    Ok(connection)
}

impl OldLedger {
    /// Returns `None` unless the folder has a ledger with trajectories in it.
    pub(crate) fn open(folder: &Path) -> Result<Option<Self>, StoreError> {
        let path = folder.join(FILE);
        match open_if_needed(&path) {
            Ok(connection) => Ok(connection.map(|connection| Self { connection, path })),
            Err(kind) => Err(StoreError::new(path, kind)),
        }
    }

    /// Adds all trajectories to `runs`, and leaves the ledger as it is.
    pub(crate) fn copy_all(&self, runs: &mut Connection, folder: &Path) -> Result<(), StoreError> {
        let mut after = 0;
        while let Some(last) = self.copy_some(after, runs, folder)? {
            after = last;
        }
        Ok(())
    }

    /// Copies some of the rows after the one numbered `after`, and returns the number of the last.
    fn copy_some(
        &self,
        after: i64,
        runs: &mut Connection,
        folder: &Path,
    ) -> Result<Option<i64>, StoreError> {
        let in_runs = |error| FORMAT.error(folder, error);
        let behavior = TransactionBehavior::Immediate;
        let transaction = runs.transaction_with_behavior(behavior).map_err(in_runs)?;
        let mut last = None;
        for _ in 0..ROWS_AT_ONCE {
            let Some(trajectory) = self.row_after(last.unwrap_or(after))? else {
                break;
            };
            last = Some(trajectory.number);
            trajectory.add_to(&transaction).map_err(in_runs)?;
        }
        transaction.commit().map_err(in_runs)?;
        Ok(last)
    }

    fn row_after(&self, number: i64) -> Result<Option<Trajectory>, StoreError> {
        let query = "SELECT rowid, request, conversation, time, path, body, reply, key
            FROM trajectories WHERE rowid > ? ORDER BY rowid LIMIT 1";
        let row = self.connection.query_row(query, [number], Trajectory::read);
        row.optional().map_err(|error| self.error(error))
    }

    fn error(&self, error: rusqlite::Error) -> StoreError {
        StoreError::new(self.path.clone(), error)
    }
}

fn open_if_needed(path: &Path) -> Result<Option<Connection>, StoreErrorKind> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let connection = connect(path)?;
    let any_row = "SELECT EXISTS (SELECT 1 FROM trajectories)";
    let has_rows = connection.table_exists(None, "trajectories")?
        && connection.query_row(any_row, [], |row| row.get(0))?;
    Ok(has_rows.then_some(connection))
}

impl Trajectory {
    fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        Ok(Self {
            number: row.get(0)?,
            request: row.get(1)?,
            conversation: row.get(2)?,
            time: row.get(3)?,
            path: row.get(4)?,
            body: row.get(5)?,
            reply: row.get(6)?,
            key: row.get(7)?,
        })
    }

    fn add_to(self, runs: &Connection) -> rusqlite::Result<()> {
        let mut same = runs.prepare_cached(
            "SELECT 1 FROM steps WHERE conversation = ? AND time = ? AND request = ?",
        )?;
        if same.exists(params![self.conversation, self.time, self.request])? {
            return Ok(());
        }

        let body = parsed(&self.body);
        let exchange = decoding::exchange(&self.path, self.body, self.reply);
        let mut names = RunNames::default();
        if exchange.conversation.is_none() {
            // A request that continued a stored response has no history to be placed by.
            names.run = latest_run(runs, &self.conversation, &self.key)?;
        }
        let arrival = Arrival {
            request: &self.request,
            key: &self.key,
            // The ledger did not keep the scope, but no two scopes share a conversation's id.
            scope: &self.conversation,
            salt: body["cache_salt"].as_str().unwrap_or_default(),
            // Nor did it keep the server's policy, so the strictest is assumed.
            privacy: Privacy::LocalPolicy,
            path: &self.path,
            names,
            conversation_id: &self.conversation,
            conversation: exchange.conversation.as_ref(),
        };
        let begun = step::begin(runs, arrival.into_head(self.time))?;
        let begun = begun.map_err(|refusal| unstorable(refusal.message))?;
        begun.finish(runs, exchange)
    }
}

fn latest_run(
    runs: &Connection,
    conversation: &str,
    key: &str,
) -> rusqlite::Result<Option<String>> {
    let query = "SELECT name FROM steps CROSS JOIN runs ON runs.id = run
        WHERE conversation = ? AND key = ? ORDER BY time DESC LIMIT 1";
    let name = runs.query_row(query, [conversation, key], |row| row.get(0));
    name.optional()
}
