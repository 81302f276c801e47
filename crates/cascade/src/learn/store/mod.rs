//! The learner's SQLite file. Its schema calls a task a `lesson`, a split a `role`, and the
//! out-of-distribution detector `familiarity`.

mod columns;
pub(super) mod examples;
pub(super) mod heads;
pub(super) mod tasks;

use std::sync::Arc;

use reflexd_database::{Database, Format};
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::task::Task;

pub(super) const FORMAT: Format = Format {
    file: "heads.sqlite",
    description: "store of learned heads",
    magic: *b"RFXH",
    schema: include_str!("schema.sql"),
    oldest_version: 1,
    migrations: &[include_str!("from_1.sql"), include_str!("from_2.sql")],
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

#[cfg(test)]
mod tests {
    use ndarray::array;
    use rusqlite::{Connection, params};
    use serde_json::{Value, json};

    use super::columns::to_blob;
    use super::heads;
    use crate::learn::evidence::Evidence;

    /// The parts of format 2 that its migration changes.
    fn format_2() -> Connection {
        let connection = Connection::open_in_memory().unwrap();
        let schema = "CREATE TABLE evidence (evidence);
            CREATE TABLE heads (lesson, version, inputs, weights, centres, owners, slope)";
        connection.execute_batch(schema).unwrap();
        connection
    }

    fn migrate(connection: &Connection) {
        connection
            .execute_batch(include_str!("from_2.sql"))
            .unwrap();
    }

    #[test]
    fn a_head_of_format_2_scores_by_its_one_nearest_neighbour() {
        let connection = format_2();
        let values = params![
            to_blob(&array![0.0, 0.0, 0.0, 0.0], f32::to_le_bytes),
            to_blob(&array![1.0, 5.0, 2.0], f32::to_le_bytes),
            to_blob(&array![0, 0, 1], u32::to_le_bytes),
        ];
        let insert = "INSERT INTO heads VALUES ('task', 1, 'encoder', ?, ?, ?, 0.5)";
        connection.execute(insert, values).unwrap();
        migrate(&connection);

        // The nearest neighbours are at the squared distances 1 and 4.
        let head = heads::load(&connection, "task", 1, 2).unwrap().unwrap();
        let scores = head.score_row(vec![0.0]).unwrap();
        assert!((scores[0] / scores[1] - 1.5_f64.exp()).abs() < 1e-6);
    }

    #[test]
    fn evidence_of_format_2_keeps_its_losses_and_only_the_risk_that_it_had_left() {
        let wrong = 0.912_345_678_901_234_6_f64;
        let stored = json!({
            "count": 300, "wrong": [wrong], "earlier": [260, 280],
            "by_answer": [
                {"count": 200, "wrong": [wrong], "earlier": [150]},
                {"count": 100, "wrong": [], "earlier": []},
            ],
        });
        let connection = format_2();
        let insert = "INSERT INTO evidence VALUES (?)";
        connection.execute(insert, [stored.to_string()]).unwrap();
        migrate(&connection);

        let text: String = connection
            .query_row("SELECT evidence FROM evidence", [], |row| row.get(0))
            .unwrap();
        assert_eq!(text.matches(&wrong.to_string()).count(), 2, "{text}");
        let evidence: Evidence = serde_json::from_str(&text).unwrap();
        assert!((evidence.threshold(0.02, 0).unwrap() - wrong).abs() < 1e-15);

        // The tests of format 2 took 1/4, 3/20 and 1/10 of the 5%.
        let migrated: Value = json!(evidence);
        let by_answer = &migrated["by_answer"];
        for (tally, count, risk) in [
            (&migrated, 300, 0.025),
            (&by_answer[0], 200, 0.03),
            (&by_answer[1], 100, 0.0375),
        ] {
            assert_eq!(tally["first_count"], count);
            assert!((tally["risk"].as_f64().unwrap() - risk).abs() < 1e-12);
        }
    }
}
