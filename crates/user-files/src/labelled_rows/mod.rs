//! Reads labelled rows from JSON lines or CSV.

mod columns;
mod csv_file;
mod label;
mod record;

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use reflexd_wire::decisions::{
    DecisionProtocol, DecisionRequest, LabelledRow, Question, QuestionKind,
};
use serde_json::{Map, Value, json};

pub use self::columns::Columns;
use self::label::option_index;
use self::record::{Record, normalize};
use crate::text_file;

/// The result has at least one row, and all rows have the same instructions.
pub fn read(path: &Path, columns: &Columns) -> anyhow::Result<Vec<LabelledRow>> {
    let mut question = None;
    if let Some(file) = &columns.question {
        question = Some(read_question(file).with_context(|| file.display().to_string())?);
    }
    read_rows(path, columns, question.as_ref()).with_context(|| path.display().to_string())
}

/// Decodes a state and one question, as the server would if a client sent them.
pub fn decode(state: &Value, question: &Value) -> anyhow::Result<DecisionRequest> {
    let body = json!({"state": state, "questions": {"q": question}}).to_string();
    let (request, _) = DecisionProtocol::SystemOne
        .decode(body.as_bytes())
        .map_err(|error| anyhow!(error.message.replace("questions.q", "question")))?;
    Ok(request)
}

fn read_question(path: &Path) -> anyhow::Result<Value> {
    let text = text_file::read(path)?;
    let question: Value = serde_json::from_str(&text).context("this is not JSON")?;
    // A fault in the question is reported here, and not as one of the first row.
    decode(&"".into(), &question)?;
    Ok(question)
}

fn read_rows(
    path: &Path,
    columns: &Columns,
    question: Option<&Value>,
) -> anyhow::Result<Vec<LabelledRow>> {
    let text = text_file::read(path)?;
    ensure!(
        !is_json_array(&text),
        "this is a JSON array; write one object on each line"
    );
    let (records, separator) = if is_json_lines(&text) {
        (json_lines(&text)?, None)
    } else {
        let table = csv_file::read(&text, |header| columns.count_among(header))?;
        (table.records, Some(table.separator))
    };

    let mut rows = Vec::new();
    for record in &records {
        let row = read_row(record, columns, question, separator, rows.first());
        rows.push(row.with_context(|| format!("line {}", record.line))?);
    }
    ensure!(!rows.is_empty(), "there are no rows");
    columns.check_state_is_the_text(&records)?;
    Ok(rows)
}

/// `separator` is that of the file, if it is CSV.
fn read_row(
    record: &Record,
    columns: &Columns,
    question: Option<&Value>,
    separator: Option<char>,
    first_row: Option<&LabelledRow>,
) -> anyhow::Result<LabelledRow> {
    let question = question
        .or(record.get("question"))
        .context("there is no question; give one with --question")?;
    let request = decode(columns.state(record)?, question)?;
    let question = &request.questions[0];
    if let Some(first) = first_row {
        ensure!(
            is_same_question(&first.request.questions[0], question),
            "its question is not the first row's"
        );
    }

    let label = columns.label(record)?;
    if let Some(separator) = separator
        && csv_file::has_swallowed_rows(record, label, separator, question)
    {
        bail!(
            "a quoted cell runs on into what look like further rows; \
             check its quotes, or use JSON lines"
        );
    }
    Ok(LabelledRow {
        label: option_index(label, question)?,
        request,
    })
}

/// Only a choice may have other options in each row.
fn is_same_question(first: &Question, other: &Question) -> bool {
    let are_choices = first.kind == QuestionKind::Choice && other.kind == QuestionKind::Choice;
    first.json == other.json || (are_choices && first.instructions == other.instructions)
}

fn is_json_array(text: &str) -> bool {
    text.trim_start()
        .strip_prefix('[')
        .is_some_and(|rest| rest.trim_start().starts_with(['{', ']']))
}

/// This looks past the first lines, so that a comment or a fence above the objects is named as the
/// fault and is not taken for a header of CSV.
fn is_json_lines(text: &str) -> bool {
    text.trim_start().starts_with('{') || text.lines().take(3).any(|line| line.starts_with("{\""))
}

fn json_lines(text: &str) -> anyhow::Result<Vec<Record>> {
    let mut records = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        if line.trim().is_empty() {
            continue;
        }
        let object: Map<String, Value> = serde_json::from_str(line).map_err(|error| {
            let column = error.column();
            anyhow!("line {number}: this is not one JSON object, from column {column}")
        })?;
        let members = object
            .into_iter()
            .map(|(name, value)| (normalize(&name), value))
            .collect();
        records.push(Record {
            line: number,
            members,
        });
    }
    Ok(records)
}
