//! Reads labelled rows from JSON lines or CSV.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use reflexd_cascade::LabelledRow;
use reflexd_wire::decisions::{DecisionProtocol, Kind, Question};
use reflexd_wire::feedback::option_name;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::text_file;

const STATE_NAMES: [&str; 3] = ["state", "text", "input"];
const LABEL_NAMES: [&str; 3] = ["label", "category", "answer"];

/// In the error about a label.
const OPTIONS_SHOWN: usize = 10;

/// A line's number, and its members by their names in lower case.
type Record = (usize, Map<String, Value>);

#[derive(Args, Serialize)]
pub(crate) struct Columns {
    /// A file with the question as clients send it, as in {"type": "noul", "instructions": "…"} [default: each row's own]
    #[arg(long, value_name = "FILE")]
    pub(crate) question: Option<PathBuf>,

    /// The column or member that holds the state [default: state, text or input]
    #[arg(long, value_name = "NAME")]
    state_column: Option<String>,

    /// The column or member that holds the right answer [default: label, category or answer]
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
}

/// There is at least one row, and all have the same instructions.
pub(crate) fn read(path: &Path, columns: &Columns) -> anyhow::Result<Vec<LabelledRow>> {
    let (state, label) = (columns.state_column.as_deref(), columns.label_column.as_deref());
    let read_question = |path: &Path| {
        let read = || {
            let question: Value = serde_json::from_str(&text_file::read(path)?)?;
            decode(&"".into(), &question).map(|_| question)
        };
        read().with_context(|| path.display().to_string())
    };
    let question = columns.question.as_deref().map(read_question).transpose()?;
    let read_rows = || {
        let text = text_file::read(path)?;
        ensure!(!text.trim_start().starts_with('['), "this is a JSON array; write one object on each line");
        let records = if text.trim_start().starts_with('{') { json_lines(&text)? } else { table(&text)? };
        let mut rows: Vec<LabelledRow> = Vec::new();
        for (line, record) in &records {
            let row = || {
                let asked = question
                    .as_ref()
                    .or(record.get("question"))
                    .context("there is no question; give one with --question")?;
                let inquiry = decode(member(record, state, STATE_NAMES, "--state-column")?, asked)?;
                let own = &inquiry.questions[0];
                ensure!(
                    rows.first().is_none_or(|first| can_pool(&first.inquiry.questions[0], own)),
                    "its question is not the first row's"
                );
                Ok(LabelledRow { label: option(member(record, label, LABEL_NAMES, "--label-column")?, own)?, inquiry })
            };
            rows.push(row().with_context(|| format!("line {line}"))?);
        }
        ensure!(!rows.is_empty(), "there are no rows");
        Ok(rows)
    };
    read_rows().with_context(|| path.display().to_string())
}

pub(crate) fn decode(state: &Value, question: &Value) -> anyhow::Result<reflexd_wire::decisions::Inquiry> {
    let body = json!({"state": state, "questions": {"q": question}}).to_string();
    let decoded = DecisionProtocol::SystemOne.decode(body.as_bytes());
    Ok(decoded.map_err(|error| anyhow!(error.message.replace("questions.q", "question")))?.0)
}

/// Only a choice may have other options in each row.
fn can_pool(first: &Question, other: &Question) -> bool {
    first.json == other.json
        || ([first.kind, other.kind] == [Kind::Choice; 2] && first.instructions == other.instructions)
}

fn normal(name: &str) -> String {
    name.trim().to_lowercase()
}

fn member<'a>(
    record: &'a Map<String, Value>,
    given: Option<&str>,
    usual: [&str; 3],
    flag: &str,
) -> anyhow::Result<&'a Value> {
    let names = given.map_or(usual.map(normal).into(), |name| vec![normal(name)]);
    let (name, value) = names.iter().find_map(|name| record.get_key_value(name)).with_context(|| {
        format!("there is no {}, only {:?}; name it with {flag}", names.join(" or "), record.keys().collect::<Vec<_>>())
    })?;
    ensure!(!value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty()), "its {name} is empty");
    Ok(value)
}

fn option(label: &Value, question: &Question) -> anyhow::Result<usize> {
    let given = option_name(label).unwrap_or_else(|| label.to_string());
    // Data frames write whole numbers so.
    let loose = match (question.kind, normal(&given).trim_end_matches(".0")) {
        (Kind::YesOrNo, "true" | "1") => "yes".into(),
        (Kind::YesOrNo, "false" | "0") => "no".into(),
        (_, other) => other.to_owned(),
    };
    let options = || question.options.iter();
    let level = || options().position(|level| question.kind == Kind::Score && normal(&level.description) == loose);
    let named = options()
        .position(|each| each.name == given)
        .or_else(|| options().position(|each| normal(&each.name) == loose));
    named.or_else(level).with_context(|| {
        let names: Vec<&str> = options().map(|each| each.name.as_str()).take(OPTIONS_SHOWN).collect();
        let more = if question.options.len() > OPTIONS_SHOWN { " and more" } else { "" };
        format!("the label {label} is none of the question's options: {names:?}{more}")
    })
}

fn json_lines(text: &str) -> anyhow::Result<Vec<Record>> {
    let record = |(line, number): (&str, usize)| {
        let members: Map<String, Value> = serde_json::from_str(line)
            .map_err(|error| anyhow!("line {number}: this is not one JSON object, from column {}", error.column()))?;
        Ok((number, members.into_iter().map(|(name, value)| (normal(&name), value)).collect()))
    };
    text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).map(record).collect()
}

fn table(text: &str) -> anyhow::Result<Vec<Record>> {
    let first_line = text.lines().find(|line| line.contains(char::is_alphanumeric)).unwrap_or_default();
    let delimiter =
        [b'\t', b';', b','].into_iter().max_by_key(|&mark| first_line.bytes().filter(|&byte| byte == mark).count());
    let mut reader = csv::ReaderBuilder::new();
    let reader =
        reader.delimiter(delimiter.unwrap_or(b',')).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let (mut header, mut records) = (None::<Vec<String>>, Vec::new());
    for cells in reader.into_records() {
        let cells = cells?;
        // The position is that of the end of the row before, and blank lines may follow it.
        let (byte, line) = cells.position().map_or((0, 0), |place| (place.byte() as usize, place.line() as usize));
        let line = line + text.bytes().skip(byte).take_while(|&byte| byte == b'\n').count();
        let filled = cells.iter().collect::<Vec<_>>().iter().rposition(|cell| !cell.trim().is_empty());
        match (&header, filled) {
            (_, None) => {}
            (None, _) => header = Some(cells.iter().map(normal).collect()),
            (Some(names), Some(last)) if last >= names.len() || cells.len() < names.len() => {
                bail!("line {line}: it has {} cells, and the header {}; check its quotes", cells.len(), names.len())
            }
            (Some(names), _) => {
                records.push((line, names.iter().cloned().zip(cells.iter().map(Value::from)).collect()))
            }
        }
    }
    Ok(records)
}
