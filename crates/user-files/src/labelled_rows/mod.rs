//! Reads labelled rows from JSON lines or CSV.

mod columns;
mod table;

use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use reflexd_wire::decisions::{DecisionProtocol, Inquiry, Kind, Question};
use reflexd_wire::feedback::option_name;
use serde_json::{Map, Value, json};
use unicode_normalization::UnicodeNormalization;

pub use self::columns::Columns;
use crate::text_file;

/// In the error about a label.
const OPTIONS_SHOWN: usize = 10;

const INVISIBLE: [char; 4] = ['\u{ad}', '\u{200b}', '\u{2060}', '\u{feff}'];
const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];

pub struct LabelledRow {
    /// It has exactly one question.
    pub inquiry: Inquiry,
    /// The index of the right option.
    pub label: usize,
}

struct Record {
    line: usize,
    /// By their names in lower case.
    members: Vec<(String, Value)>,
}

impl Record {
    fn get(&self, wanted: &str) -> Option<&Value> {
        self.members
            .iter()
            .find(|(name, _)| name == wanted)
            .map(|(_, value)| value)
    }
}

/// There is at least one row, and all have the same instructions.
pub fn read(path: &Path, columns: &Columns) -> anyhow::Result<Vec<LabelledRow>> {
    let named = |path: &Path| path.display().to_string();
    let question = columns
        .question
        .as_deref()
        .map(|path| read_question(path).with_context(|| named(path)));
    read_rows(path, columns, question.transpose()?.as_ref()).with_context(|| named(path))
}

fn read_question(path: &Path) -> anyhow::Result<Value> {
    let question: Value =
        serde_json::from_str(&text_file::read(path)?).context("this is not JSON")?;
    decode(&"".into(), &question)?;
    Ok(question)
}

fn read_rows(
    path: &Path,
    columns: &Columns,
    question: Option<&Value>,
) -> anyhow::Result<Vec<LabelledRow>> {
    let text = text_file::read(path)?;
    let is_an_array = text
        .trim_start()
        .strip_prefix('[')
        .is_some_and(|rest| rest.trim_start().starts_with(['{', ']']));
    ensure!(
        !is_an_array,
        "this is a JSON array; write one object on each line"
    );
    // A comment or a fence above the objects should be named as the fault, and not be taken for a header.
    let is_json = text.trim_start().starts_with('{')
        || text.lines().take(3).any(|line| line.starts_with("{\""));
    let (records, separator) = if is_json {
        (json_lines(&text)?, None)
    } else {
        let table = table::read(&text, |header| columns.count_among(header))?;
        (table.records, Some(table.separator))
    };
    let mut rows: Vec<LabelledRow> = Vec::new();
    for record in &records {
        let row = || {
            let asked = question
                .or(record.get("question"))
                .context("there is no question; give one with --question")?;
            let inquiry = decode(columns.state(record)?, asked)?;
            let own = &inquiry.questions[0];
            ensure!(
                rows.first()
                    .is_none_or(|first| can_pool(&first.inquiry.questions[0], own)),
                "its question is not the first row's"
            );
            let label = columns.label(record)?;
            ensure!(
                !separator
                    .is_some_and(|separator| has_swallowed_rows(record, label, separator, own)),
                "a quoted cell runs on into what look like further rows; check its quotes, or use JSON lines"
            );
            Ok(LabelledRow {
                label: option(label, own)?,
                inquiry,
            })
        };
        rows.push(row().with_context(|| format!("line {}", record.line))?);
    }
    ensure!(!rows.is_empty(), "there are no rows");
    columns.check_state_is_the_text(&records)?;
    Ok(rows)
}

/// A stray quote that a later one happens to close makes well-formed CSV. Labels then turn up inside the cell.
fn has_swallowed_rows(
    record: &Record,
    label: &Value,
    separator: char,
    question: &Question,
) -> bool {
    let label_column = record
        .members
        .iter()
        .position(|(_, cell)| std::ptr::eq(cell, label));
    let is_number = |cell: &str| cell.parse::<f64>().is_ok();
    let is_row = |line: &str| {
        let cells: Vec<&str> = line.split(separator).collect();
        // Prose has "yes, " and "1,200" too, but with a space after the comma, or beside labels that are words.
        let is_label = |cell: &&str| {
            is_number(cell) == label.as_str().is_some_and(is_number)
                && option(&(*cell).into(), question).is_ok()
        };
        cells.len() == record.members.len()
            && cells.iter().all(|cell| !cell.starts_with(' '))
            && label_column
                .and_then(|column| cells.get(column))
                .is_some_and(is_label)
    };
    let is_spread = |cell: &&str| cell.contains('\n');
    record
        .members
        .iter()
        .filter_map(|(_, cell)| cell.as_str())
        .filter(is_spread)
        .any(|cell| cell.lines().any(is_row))
}

pub fn decode(state: &Value, question: &Value) -> anyhow::Result<Inquiry> {
    let body = json!({"state": state, "questions": {"q": question}}).to_string();
    let decoded = DecisionProtocol::SystemOne.decode(body.as_bytes());
    Ok(decoded
        .map_err(|error| anyhow!(error.message.replace("questions.q", "question")))?
        .0)
}

/// Only a choice may have other options in each row.
fn can_pool(first: &Question, other: &Question) -> bool {
    first.json == other.json
        || ([first.kind, other.kind] == [Kind::Choice; 2]
            && first.instructions == other.instructions)
}

fn normal(name: &str) -> String {
    let visible = name
        .replace(INVISIBLE, "")
        .replace(NO_BREAK_SPACES, " ")
        .replace("\r\n", "\n");
    visible.trim().nfc().collect::<String>().to_lowercase()
}

fn option(label: &Value, question: &Question) -> anyhow::Result<usize> {
    let given = option_name(label).unwrap_or_else(|| label.to_string());
    // Data frames write whole numbers so.
    let loose = match (question.kind, normal(&given).trim_end_matches(".0")) {
        (Kind::YesOrNo, "true" | "y" | "1") => "yes".into(),
        (Kind::YesOrNo, "false" | "n" | "0") => "no".into(),
        (_, other) => other.to_owned(),
    };
    let options = || question.options.iter();
    let level = || {
        options()
            .position(|level| question.kind == Kind::Score && normal(&level.description) == loose)
    };
    let named = options()
        .position(|each| each.name == given)
        .or_else(|| options().position(|each| normal(&each.name) == loose));
    named.or_else(level).with_context(|| {
        let names: Vec<&str> = options()
            .map(|each| each.name.as_str())
            .take(OPTIONS_SHOWN)
            .collect();
        let more = if question.options.len() > OPTIONS_SHOWN {
            " and more"
        } else {
            ""
        };
        format!("the label {label} is none of the question's options: {names:?}{more}")
    })
}

fn json_lines(text: &str) -> anyhow::Result<Vec<Record>> {
    let record = |(line, number): (&str, usize)| {
        let members: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            anyhow!(
                "line {number}: this is not one JSON object, from column {}",
                error.column()
            )
        })?;
        Ok(Record {
            line: number,
            members: members
                .into_iter()
                .map(|(name, value)| (normal(&name), value))
                .collect(),
        })
    };
    text.lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty())
        .map(record)
        .collect()
}
