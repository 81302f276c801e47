//! Lessons, heads and examples as rows.

use std::sync::Arc;

use ndarray::Array2;
use rusqlite::types::{FromSqlError, Type};
use rusqlite::{Connection, OptionalExtension, Result, Row, params};
use serde::de::DeserializeOwned;

use super::clusters::Centres;
use super::contest::{Example, Role};
use super::evidence::MOST_SAMPLED;
use super::familiarity::Familiarity;
use super::head::{Features, Head, Inputs};
use super::lesson::{About, Lesson, State};
use super::neighbours::Neighbours;
use crate::database::Format;

pub(super) const FORMAT: Format = Format {
    file: "heads.sqlite",
    content: "store of learned heads",
    magic: *b"RFXH",
    schema: include_str!("schema.sql"),
    oldest_version: 1,
    migrations: &[include_str!("from_1.sql")],
};

/// For each lesson and each role outside the sample, the newest are kept.
const MOST_EXAMPLES: usize = 6000;

/// So many of an answer that has its own promise are kept however old, or a rare one could never gather enough.
const KEPT_OF_AN_ANSWER: usize = 1500;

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

fn bytes<T: Copy, const N: usize>(
    numbers: impl IntoIterator<Item = T>,
    spell: fn(T) -> [u8; N],
) -> Vec<u8> {
    numbers.into_iter().flat_map(spell).collect()
}

fn numbers<T, const N: usize>(
    row: &Row<'_>,
    column: &str,
    read: fn([u8; N]) -> T,
) -> Result<Vec<T>> {
    Ok(row
        .get_ref(column)?
        .as_blob()?
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(read)
        .collect())
}

fn floats<'a>(floats: impl IntoIterator<Item = &'a f32>) -> Vec<u8> {
    bytes(floats.into_iter().copied(), f32::to_le_bytes)
}

fn centres(row: &Row<'_>, count: usize) -> Result<Centres> {
    let flat = numbers(row, "centres", f32::from_le_bytes)?;
    let rows = Array2::from_shape_vec((count, flat.len() / count.max(1)), flat)
        .map_err(FromSqlError::other)?;
    Ok(Centres::new(rows))
}

fn json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}

fn named<T: Copy>(
    row: &Row<'_>,
    column: &str,
    all: [T; 3],
    name: fn(T) -> &'static str,
) -> Result<T> {
    let text = row.get_ref(column)?.as_str()?;
    Ok(all
        .into_iter()
        .find(|&each| name(each) == text)
        .ok_or(FromSqlError::InvalidType)?)
}

pub(super) fn lessons(open: &Connection) -> Result<Vec<Lesson>> {
    let lesson = |row: &Row<'_>| {
        let (id, scope, kind, title, options, state, models, evidence): (
            String,
            _,
            _,
            _,
            u16,
            String,
            _,
            Option<String>,
        ) = row.try_into()?;
        let mut state: State = json(&state)?;
        state.standing.evidence = Arc::new(
            evidence
                .as_deref()
                .map(json)
                .transpose()?
                .unwrap_or_default(),
        );
        state.head = head(open, &id, state.version, options.into())?.map(Arc::new);
        state.familiarity = familiarity(open, &id)?.map(Arc::new);
        if state.head.is_none() && state.version > 0 {
            // A write has failed, and the evidence is about a head that is not there.
            (state.version, state.standing.evidence) = Default::default();
        }
        Ok(Lesson::new(
            id,
            About {
                scope,
                models,
                kind,
                title,
                options: options.into(),
            },
            state,
        ))
    };
    open.prepare("SELECT lessons.*, evidence FROM lessons LEFT JOIN evidence ON lesson = id")?
        .query_map([], lesson)?
        .collect()
}

pub(super) fn head(
    open: &Connection,
    lesson: &str,
    version: u32,
    options: usize,
) -> Result<Option<Head>> {
    let head = |row: &Row<'_>| {
        let flat = numbers(row, "weights", f32::from_le_bytes)?;
        let weights = Array2::from_shape_vec((flat.len() / options.max(1), options), flat)
            .map_err(FromSqlError::other)?;
        let owners = numbers(row, "owners", u32::from_le_bytes)?;
        let neighbours = Neighbours {
            centres: centres(row, owners.len())?,
            owners,
            slope: row.get("slope")?,
        };
        let neighbours = (!neighbours.owners.is_empty()).then(|| Arc::new(neighbours));
        Ok(Head {
            inputs: named(row, "inputs", Inputs::ALL, Inputs::name)?,
            weights,
            neighbours,
        })
    };
    open.query_row(
        "SELECT * FROM heads WHERE lesson = ? AND version = ?",
        params![lesson, version],
        head,
    )
    .optional()
}

fn familiarity(open: &Connection, lesson: &str) -> Result<Option<Familiarity>> {
    let familiarity = |row: &Row<'_>| {
        Ok(Familiarity {
            inputs: named(row, "inputs", Inputs::ALL, Inputs::name)?,
            centres: centres(row, row.get::<_, u16>("count")?.into())?,
            reach: row.get("reach")?,
            knows_cut_states: row.get("knows_cut_states")?,
        })
    };
    open.query_row(
        "SELECT * FROM familiarity WHERE lesson = ?",
        [lesson],
        familiarity,
    )
    .optional()
}

pub(super) fn versions(open: &Connection, lesson: &str) -> Result<Vec<Version>> {
    let version = |row: &Row<'_>| {
        row.try_into()
            .map(|(version, created, inputs, examples)| Version {
                version,
                created,
                inputs,
                examples,
            })
    };
    let query =
        "SELECT version, time, inputs, examples FROM heads WHERE lesson = ? ORDER BY version";
    open.prepare_cached(query)?
        .query_map([lesson], version)?
        .collect()
}

/// A head and the evidence for it are in one transaction, so a crash cannot part them.
pub(super) fn save(open: &Connection, lesson: &Lesson, state: &State) -> Result<()> {
    let (
        id,
        About {
            scope,
            models,
            kind,
            title,
            options,
        },
    ) = (&lesson.id, &lesson.about);
    let values = params![
        id,
        scope,
        kind,
        title,
        *options as i64,
        serde_json::json!(state).to_string(),
        models
    ];
    open.prepare_cached("INSERT OR REPLACE INTO lessons VALUES (?, ?, ?, ?, ?, ?, ?)")?
        .execute(values)?;
    if let Some((head, examples)) = state.head.as_ref().zip(state.new_head) {
        save_head(open, id, state.version, head, examples)?;
    }
    if state.has_new_evidence {
        let evidence = serde_json::json!(*state.standing.evidence).to_string();
        open.execute(
            "INSERT OR REPLACE INTO evidence VALUES (?, ?)",
            [id, &evidence],
        )?;
        save_familiarity(open, id, state.familiarity.as_deref())?;
        prune(open, lesson, state.epoch)?;
    }
    Ok(())
}

fn save_head(
    open: &Connection,
    lesson: &str,
    version: u32,
    head: &Head,
    examples: usize,
) -> Result<()> {
    let (centres, owners, slope) =
        head.neighbours
            .as_deref()
            .map_or_else(Default::default, |neighbours| {
                let owners = bytes(neighbours.owners.iter().copied(), u32::to_le_bytes);
                (floats(neighbours.centres.rows()), owners, neighbours.slope)
            });
    let values = params![
        lesson,
        version,
        head.inputs.name(),
        examples as i64,
        floats(&head.weights),
        centres,
        owners,
        slope
    ];
    open.execute(
        "INSERT OR REPLACE INTO heads VALUES (?, ?, unixepoch(), ?, ?, ?, ?, ?, ?)",
        values,
    )?;
    open.execute(
        "DELETE FROM heads WHERE lesson = ? AND version < ? - ?",
        params![lesson, version, OLD_VERSIONS],
    )?;
    Ok(())
}

fn save_familiarity(
    open: &Connection,
    lesson: &str,
    familiarity: Option<&Familiarity>,
) -> Result<()> {
    open.execute("DELETE FROM familiarity WHERE lesson = ?", [lesson])?;
    if let Some(Familiarity {
        inputs,
        centres,
        reach,
        knows_cut_states,
    }) = familiarity
    {
        let rows = centres.rows();
        let values = params![
            lesson,
            inputs.name(),
            rows.nrows() as i64,
            floats(rows),
            reach,
            knows_cut_states
        ];
        open.execute("INSERT INTO familiarity VALUES (?, ?, ?, ?, ?, ?)", values)?;
    }
    Ok(())
}

fn prune(open: &Connection, lesson: &Lesson, epoch: u32) -> Result<()> {
    open.execute(
        "DELETE FROM examples WHERE lesson = ? AND epoch < ?",
        params![lesson.id, epoch],
    )?;
    // Feedback alone adds none to the sample, so it must not push any out.
    let prune = "DELETE FROM examples WHERE number IN (
        SELECT number FROM (
            SELECT number,
                row_number() OVER (PARTITION BY is_taught OR role != 'sample' ORDER BY number DESC) AS place,
                row_number() OVER (PARTITION BY is_taught OR role != 'sample', label ORDER BY number DESC)
                    AS place_of_its_answer
            FROM examples WHERE lesson = ? AND role = ? AND label NOTNULL
        ) WHERE place > ? AND place_of_its_answer > ?)";
    let of_an_answer = if lesson.promised_answers() > 0 {
        KEPT_OF_AN_ANSWER
    } else {
        0
    };
    for role in Role::ALL {
        let most = if role == Role::Sample {
            MOST_SAMPLED
        } else {
            MOST_EXAMPLES
        };
        open.execute(
            prune,
            params![lesson.id, role.name(), most as i64, of_an_answer as i64],
        )?;
    }
    Ok(())
}

pub(super) fn add(open: &Connection, lesson: &str, specimen: &Specimen) -> Result<()> {
    let Specimen {
        decision,
        epoch,
        role,
        label,
        marks,
        features,
    } = specimen;
    open.prepare_cached("INSERT INTO examples VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
        .execute(params![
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
            features.is_cut,
        ])?;
    let expire =
        "DELETE FROM examples INDEXED BY examples_that_wait WHERE label ISNULL AND number <= ?";
    open.prepare_cached(expire)?
        .execute([open.last_insert_rowid() - MOST_WAITING])
        .map(drop)
}

/// Feedback that came first stands.
pub(super) fn teach(open: &Connection, decision: &str, label: usize) -> Result<()> {
    let update = "UPDATE examples SET label = coalesce(label, ?), is_taught = 1 WHERE decision = ?";
    open.prepare_cached(update)?
        .execute(params![label as i64, decision])
        .map(drop)
}

pub(super) fn correct(open: &Connection, decision: &str, label: usize) -> Result<()> {
    open.execute(
        "UPDATE examples SET label = ? WHERE decision = ?",
        params![label as i64, decision],
    )
    .map(drop)
}

pub(super) fn find(open: &Connection, decision: &str) -> Result<Option<Found>> {
    let found = |row: &Row<'_>| {
        let (role, marks) = (
            named(row, "role", Role::ALL, Role::name)?,
            numbers(row, "marks", u32::from_le_bytes)?,
        );
        Ok(Found {
            lesson: row.get("lesson")?,
            role,
            marks,
        })
    };
    open.query_row(
        "SELECT lesson, role, marks FROM examples WHERE decision = ?",
        [decision],
        found,
    )
    .optional()
}

/// Those with a label, newest first. Users do not report at random, so feedback alone adds none to the sample.
pub(super) fn examples(open: &Connection, lesson: &str, epoch: u32) -> Result<Vec<Example>> {
    let example = |row: &Row<'_>| {
        let features = Features {
            judged: numbers(row, "judged", f64::from_le_bytes)?,
            hidden: numbers(row, "hidden", f32::from_le_bytes)?,
            sentence: numbers(row, "sentence", f32::from_le_bytes)?,
            is_cut: row.get("is_cut")?,
        };
        Ok(Example {
            role: named(row, "role", Role::ALL, Role::name)?,
            label: row.get::<_, u16>("label")?.into(),
            features,
        })
    };
    let query = "SELECT * FROM examples WHERE lesson = ? AND epoch = ? AND label NOTNULL
        AND (is_taught OR role != 'sample') ORDER BY number DESC";
    open.prepare_cached(query)?
        .query_map(params![lesson, epoch], example)?
        .collect()
}

/// Gives the lesson `to` the heads and the examples of `from`.
pub(super) fn copy(open: &Connection, from: &str, to: &str) -> Result<()> {
    let copy = "INSERT OR REPLACE INTO heads
        SELECT ?2, version, time, inputs, examples, weights, centres, owners, slope FROM heads WHERE lesson = ?1";
    open.execute(copy, [from, to])?;
    // They are numbered as older than all others, or they would push out the decisions that wait for a label.
    let copy = "INSERT INTO examples
        SELECT (SELECT min(min(number), 0) FROM examples) - row_number() OVER (ORDER BY number DESC),
            '', ?2, epoch, role, label, is_taught, marks, judged, hidden, sentence, is_cut
        FROM examples WHERE lesson = ?1";
    open.execute(copy, [from, to]).map(drop)
}

pub(super) fn delete(open: &Connection, lesson: &str) -> Result<()> {
    let places = [
        "lessons WHERE id",
        "evidence WHERE lesson",
        "familiarity WHERE lesson",
        "heads WHERE lesson",
        "examples WHERE lesson",
    ];
    places.iter().try_for_each(|place| {
        open.prepare_cached(&format!("DELETE FROM {place} = ?"))?
            .execute([lesson])
            .map(drop)
    })
}
