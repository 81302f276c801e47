//! Stores each task's state, with its evidence and its out-of-distribution detector.

use std::sync::Arc;

use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use serde_json::json;

use super::columns::{parse_json, read_centroids, read_inputs, to_blob};
use super::{examples, heads};
use crate::learn::ood::OodDetector;
use crate::learn::task::{Task, TaskInfo, TaskState};

pub(in crate::learn) fn load_all(connection: &Connection) -> Result<Vec<Task>> {
    let query = "SELECT lessons.*, evidence FROM lessons LEFT JOIN evidence ON lesson = id";
    let mut statement = connection.prepare(query)?;
    statement
        .query_map([], |row| read(connection, row))?
        .collect()
}

fn read(connection: &Connection, row: &Row<'_>) -> Result<Task> {
    let id: String = row.get("id")?;
    let info = TaskInfo {
        scope: row.get("scope")?,
        models: row.get("models")?,
        kind: row.get("kind")?,
        title: row.get("title")?,
        options: row.get::<_, u16>("options")?.into(),
    };

    let mut state: TaskState = parse_json(&row.get::<_, String>("state")?)?;
    if let Some(evidence) = row.get::<_, Option<String>>("evidence")? {
        state.certificate.evidence = Arc::new(parse_json(&evidence)?);
    }
    state.head = heads::load(connection, &id, state.version, info.options)?.map(Arc::new);
    state.ood_detector = load_ood_detector(connection, &id)?.map(Arc::new);

    if state.head.is_none() && state.version > 0 {
        // A write has failed, and the evidence is about a head that is not there.
        state.version = 0;
        state.certificate.evidence = Arc::default();
    }
    Ok(Task::new(id, info, state))
}

/// A head and the evidence for it are saved in the caller's one transaction, so a crash cannot
/// part them.
pub(super) fn save(connection: &Connection, task: &Task, state: &TaskState) -> Result<()> {
    let id = &task.id;
    let info = &task.info;
    let upsert = "INSERT OR REPLACE INTO lessons VALUES (?, ?, ?, ?, ?, ?, ?)";
    connection.prepare_cached(upsert)?.execute(params![
        id,
        info.scope,
        info.kind,
        info.title,
        info.options as i64,
        json!(state).to_string(),
        info.models
    ])?;

    if let Some(head) = &state.head
        && let Some(training_examples) = state.unsaved_head_examples
    {
        heads::save(connection, id, state.version, head, training_examples)?;
    }
    if state.has_unsaved_evidence {
        let evidence = json!(*state.certificate.evidence).to_string();
        connection.execute(
            "INSERT OR REPLACE INTO evidence VALUES (?, ?)",
            [id, &evidence],
        )?;
        save_ood_detector(connection, id, state.ood_detector.as_deref())?;
        examples::prune(connection, task, state.epoch)?;
    }
    Ok(())
}

/// Gives the task `to` the heads and the examples of the task `from`.
pub(crate) fn copy(connection: &Connection, from: &str, to: &str) -> Result<()> {
    heads::copy(connection, from, to)?;
    examples::copy(connection, from, to)
}

pub(crate) fn delete(connection: &Connection, task: &str) -> Result<()> {
    for delete in [
        "DELETE FROM lessons WHERE id = ?",
        "DELETE FROM evidence WHERE lesson = ?",
        "DELETE FROM familiarity WHERE lesson = ?",
        "DELETE FROM heads WHERE lesson = ?",
        "DELETE FROM examples WHERE lesson = ?",
    ] {
        connection.prepare_cached(delete)?.execute([task])?;
    }
    Ok(())
}

fn load_ood_detector(connection: &Connection, task: &str) -> Result<Option<OodDetector>> {
    let query = "SELECT * FROM familiarity WHERE lesson = ?";
    let detector = connection.query_row(query, [task], |row| {
        let count: u16 = row.get("count")?;
        Ok(OodDetector {
            inputs: read_inputs(row)?,
            centroids: read_centroids(row, count.into())?,
            max_distance: row.get("reach")?,
            accepts_truncated: row.get("knows_cut_states")?,
        })
    });
    detector.optional()
}

fn save_ood_detector(
    connection: &Connection,
    task: &str,
    detector: Option<&OodDetector>,
) -> Result<()> {
    connection.execute("DELETE FROM familiarity WHERE lesson = ?", [task])?;
    let Some(detector) = detector else {
        return Ok(());
    };

    let centroids = detector.centroids.rows();
    connection.execute(
        "INSERT INTO familiarity VALUES (?, ?, ?, ?, ?, ?)",
        params![
            task,
            detector.inputs.name(),
            centroids.nrows() as i64,
            to_blob(centroids, f32::to_le_bytes),
            detector.max_distance,
            detector.accepts_truncated
        ],
    )?;
    Ok(())
}
