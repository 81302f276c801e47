//! The learner's SQLite file. Its schema calls a task a `lesson`, a split a `role`, and the
//! out-of-distribution detector `familiarity`.

mod columns;
pub(super) mod examples;
pub(super) mod heads;
pub(super) mod tasks;

use std::sync::Arc;

use rusqlite::Connection;
use tokio::sync::oneshot;

use super::task::Task;
use crate::database::{Database, Format};

pub(super) const FORMAT: Format = Format {
    file: "heads.sqlite",
    description: "store of learned heads",
    magic: *b"RFXH",
    schema: include_str!("schema.sql"),
    oldest_version: 1,
    migrations: &[include_str!("from_1.sql")],
};

/// The result of a write that is queued. The write happens whether or not this is awaited.
type QueuedWrite = oneshot::Receiver<Result<(), String>>;

pub(super) fn save(database: &Database, task: &Arc<Task>) -> QueuedWrite {
    save_with(database, task, |_| Ok(()))
}

/// Queues a change, and in the same transaction saves the task as it will be by then.
pub(super) fn save_with(
    database: &Database,
    task: &Arc<Task>,
    change: impl FnOnce(&Connection) -> rusqlite::Result<()> + Send + 'static,
) -> QueuedWrite {
    let task = Arc::clone(task);
    database.submit(move |writer| {
        let saved = task.state().clone();
        if !saved.is_forgotten {
            writer.commit(|transaction| {
                change(transaction)?;
                tasks::save(transaction, &task, &saved)
            })?;
        }

        let mut state = task.state();
        if state.revision == saved.revision {
            state.has_unsaved_evidence = false;
            state.unsaved_head_examples = None;
        }
        Ok(())
    })
}

/// Queues the deletion of a task, and keeps any later write from bringing it back.
pub(super) fn erase(database: &Database, task: &Task) -> QueuedWrite {
    task.state().is_forgotten = true;
    let id = task.id.clone();
    database.submit(move |writer| writer.commit(|transaction| tasks::delete(transaction, &id)))
}
