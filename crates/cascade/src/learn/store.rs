//! Lessons, heads and examples as rows.

use std::sync::Arc;

use ndarray::Array2;
use rusqlite::types::{FromSqlError, Type};
use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use serde::de::DeserializeOwned;

use super::contest::{Example, Role};
use super::head::{Features, Head, Inputs};
use super::lesson::{Lesson, State};
use crate::database::Format;

pub(super) const FORMAT: Format = Format {
    file: "heads.sqlite",
    content: "store of learned heads",
    magic: *b"RFXH",
    schema: include_str!("schema.sql"),
    migrations: &[],
};

/// For each lesson and role, the newest are kept.
pub(super) const MOST_EXAMPLES: usize = 6000;

/// A decision can get feedback until so many others have been made.
const MOST_WAITING: i64 = 10_000;

/// Besides the one in force.
const OLD_VERSIONS: u32 = 8;

/// A decision, on its way to becoming an example.
pub(super) struct Specimen {
    pub(super) decision: String,
    pub(super) epoch: u32,
    pub(super) role: Role,
    pub(super) label: Option<usize>,
    pub(super) marks: Vec<u32>,
    pub(super) features: Features,
}

/// What feedback needs to know of a decision.
pub(super) struct Found {
    pub(super) lesson: String,
    pub(super) role: Role,
    pub(super) marks: Vec<u32>,
}

pub struct Version {
    pub version: u32,
    /// Seconds since the Unix epoch.
    pub created: i64,
    pub inputs: String,
    pub examples: u32,
}

fn bytes<T: Copy, const N: usize>(numbers: impl IntoIterator<Item = T>, spell: fn(T) -> [u8; N]) -> Vec<u8> {
    numbers.into_iter().flat_map(spell).collect()
}

fn numbers<T, const N: usize>(row: &Row<'_>, column: &str, read: fn([u8; N]) -> T) -> Result<Vec<T>> {
    Ok(row.get_ref(column)?.as_blob()?.as_chunks().0.iter().copied().map(read).collect())
}

fn json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}

fn named<T: Copy>(row: &Row<'_>, column: &str, all: [T; 3], name: fn(T) -> &'static str) -> Result<T> {
    let text = row.get_ref(column)?.as_str()?;
    Ok(all.into_iter().find(|&each| name(each) == text).ok_or(FromSqlError::InvalidType)?)
}

pub(super) fn lessons(open: &Connection) -> Result<Vec<Lesson>> {
    let lesson = |row: &Row<'_>| {
        let (id, scope, kind, title, options, state, evidence): (String, _, _, _, u16, String, Option<String>) =
            row.try_into()?;
        let mut state: State = json(&state)?;
        state.standing.evidence = Arc::new(evidence.as_deref().map(json).transpose()?.unwrap_or_default());
        state.head = head(open, &id, state.version, options.into())?.map(Arc::new);
        if state.head.is_none() && state.version > 0 {
            // A write has failed, and the evidence is about a head that is not there.
            (state.version, state.standing.evidence) = Default::default();
        }
        Ok(Lesson::stored(id, scope, kind, title, options.into(), state))
    };
    open.prepare("SELECT lessons.*, evidence FROM lessons LEFT JOIN evidence ON lesson = id")?
        .query_map([], lesson)?
        .collect()
}

pub(super) fn head(open: &Connection, lesson: &str, version: u32, options: usize) -> Result<Option<Head>> {
    let head = |row: &Row<'_>| {
        let flat = numbers(row, "weights", f32::from_le_bytes)?;
        let weights =
            Array2::from_shape_vec((flat.len() / options.max(1), options), flat).map_err(FromSqlError::other)?;
        Ok(Head { inputs: named(row, "inputs", Inputs::ALL, Inputs::name)?, weights })
    };
    open.query_row("SELECT * FROM heads WHERE lesson = ? AND version = ?", params![lesson, version], head).optional()
}

pub(super) fn versions(open: &Connection, lesson: &str) -> Result<Vec<Version>> {
    let version = |row: &Row<'_>| {
        row.try_into().map(|(version, created, inputs, examples)| Version { version, created, inputs, examples })
    };
    let query = "SELECT version, time, inputs, examples FROM heads WHERE lesson = ? ORDER BY version";
    open.prepare_cached(query)?.query_map([lesson], version)?.collect()
}

/// A head and the evidence for it are in one transaction, so a crash cannot part them.
pub(super) fn save(open: &Connection, lesson: &Lesson, state: &State) -> Result<()> {
    let id = &lesson.id;
    let upsert = "INSERT OR REPLACE INTO lessons VALUES (?, ?, ?, ?, ?, ?)";
    let (options, text) = (lesson.options as i64, serde_json::json!(state).to_string());
    open.prepare_cached(upsert)?.execute(params![id, lesson.scope, lesson.kind, lesson.title, options, text])?;
    if let Some((head, examples)) = state.head.as_ref().zip(state.new_head) {
        let weights = bytes(head.weights.iter().copied(), f32::to_le_bytes);
        let values = params![id, state.version, head.inputs.name(), examples as i64, weights];
        open.execute("INSERT OR REPLACE INTO heads VALUES (?, ?, unixepoch(), ?, ?, ?)", values)?;
        open.execute(
            "DELETE FROM heads WHERE lesson = ? AND version < ? - ?",
            params![id, state.version, OLD_VERSIONS],
        )?;
    }
    if state.has_new_evidence {
        let evidence = serde_json::json!(*state.standing.evidence).to_string();
        open.execute("INSERT OR REPLACE INTO evidence VALUES (?, ?)", [id, &evidence])?;
        let prune = "DELETE FROM examples WHERE number IN (SELECT number FROM examples
            WHERE lesson = ? AND role = ? AND label NOTNULL ORDER BY number DESC LIMIT -1 OFFSET ?)";
        Role::ALL
            .iter()
            .try_for_each(|role| open.execute(prune, params![id, role.name(), MOST_EXAMPLES as i64]).map(drop))?;
        open.execute("DELETE FROM examples WHERE lesson = ? AND epoch < ?", params![id, state.epoch])?;
    }
    Ok(())
}

pub(super) fn add(open: &Connection, lesson: &str, specimen: &Specimen) -> Result<()> {
    let Specimen { decision, epoch, role, label, marks, features } = specimen;
    let floats = |floats: &[f32]| bytes(floats.iter().copied(), f32::to_le_bytes);
    open.prepare_cached("INSERT INTO examples VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(params![
        decision,
        lesson,
        epoch,
        role.name(),
        label.map(|label| label as i64),
        label.is_some(),
        bytes(marks.iter().copied(), u32::to_le_bytes),
        bytes(features.judged.iter().copied(), f64::to_le_bytes),
        floats(&features.hidden),
        floats(&features.sentence),
    ])?;
    let expire = "DELETE FROM examples INDEXED BY examples_that_wait WHERE label ISNULL AND number <= ?";
    open.prepare_cached(expire)?.execute([open.last_insert_rowid() - MOST_WAITING]).map(drop)
}

/// Feedback that came first stands.
pub(super) fn teach(open: &Connection, decision: &str, label: usize) -> Result<()> {
    let update = "UPDATE examples SET label = coalesce(label, ?), is_taught = 1 WHERE decision = ?";
    open.prepare_cached(update)?.execute(params![label as i64, decision]).map(drop)
}

pub(super) fn correct(open: &Connection, decision: &str, label: usize) -> Result<()> {
    open.execute("UPDATE examples SET label = ? WHERE decision = ?", params![label as i64, decision]).map(drop)
}

pub(super) fn find(open: &Connection, decision: &str) -> Result<Option<Found>> {
    let found = |row: &Row<'_>| {
        let (role, marks) = (named(row, "role", Role::ALL, Role::name)?, numbers(row, "marks", u32::from_le_bytes)?);
        Ok(Found { lesson: row.get("lesson")?, role, marks })
    };
    open.query_row("SELECT lesson, role, marks FROM examples WHERE decision = ?", [decision], found).optional()
}

/// Those with a label, newest first. Users do not report at random, so feedback alone adds none to the sample.
pub(super) fn examples(open: &Connection, lesson: &str, epoch: u32) -> Result<Vec<Example>> {
    let example = |row: &Row<'_>| {
        let features = Features {
            judged: numbers(row, "judged", f64::from_le_bytes)?,
            hidden: numbers(row, "hidden", f32::from_le_bytes)?,
            sentence: numbers(row, "sentence", f32::from_le_bytes)?,
        };
        Ok(Example {
            role: named(row, "role", Role::ALL, Role::name)?,
            label: row.get::<_, u16>("label")?.into(),
            features,
        })
    };
    let query = "SELECT * FROM examples WHERE lesson = ? AND epoch = ? AND label NOTNULL
        AND (is_taught OR role != 'sample') ORDER BY number DESC";
    open.prepare_cached(query)?.query_map(params![lesson, epoch], example)?.collect()
}

/// Gives the lesson `to` the heads and the examples of `from`.
pub(super) fn copy(open: &Connection, from: &str, to: &str) -> Result<()> {
    open.execute(
        "INSERT OR REPLACE INTO heads SELECT ?2, version, time, inputs, examples, weights FROM heads WHERE lesson = ?1",
        [from, to],
    )?;
    // They are numbered as older than all others, or they would push out the decisions that wait for a label.
    let copy = "INSERT INTO examples
        SELECT (SELECT min(min(number), 0) FROM examples) - row_number() OVER (ORDER BY number DESC),
            '', ?2, epoch, role, label, is_taught, marks, judged, hidden, sentence
        FROM examples WHERE lesson = ?1";
    open.execute(copy, [from, to]).map(drop)
}

pub(super) fn delete(open: &Connection, lesson: &str) -> Result<()> {
    let places = ["lessons WHERE id", "evidence WHERE lesson", "heads WHERE lesson", "examples WHERE lesson"];
    places
        .iter()
        .try_for_each(|place| open.prepare_cached(&format!("DELETE FROM {place} = ?"))?.execute([lesson]).map(drop))
}
