//! Finds the columns of the state and of the label. Where they are in doubt, the user is asked to
//! name them.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::record::{Record, normalize};

const STATE_NAMES: [&str; 3] = ["state", "text", "input"];
const LABEL_NAMES: [&str; 3] = ["label", "category", "answer"];

/// A cell of at least this many words is prose. One of fewer may be a place or a status.
const WORDS_OF_PROSE: usize = 4;

#[derive(Args, Serialize)]
pub struct Columns {
    /// A file with the question as clients send it, as in {"type": "noul", "instructions": "…"}
    /// [default: each row's own]
    #[arg(long, value_name = "FILE")]
    pub question: Option<PathBuf>,

    /// The column or member that holds the state [default: state, text or input]
    #[arg(long, value_name = "NAME")]
    state_column: Option<String>,

    /// The column or member that holds the right answer [default: label, category or answer]
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
}

fn names(given: Option<&String>, usual: [&str; 3]) -> Vec<String> {
    match given {
        Some(name) => vec![normalize(name)],
        None => usual.map(normalize).into(),
    }
}

/// Returns the value of the first of `names` that the record has.
fn member<'a>(record: &'a Record, names: &[String], flag: &str) -> anyhow::Result<&'a Value> {
    let found = names
        .iter()
        .find_map(|name| Some((name, record.get(name)?)));
    let Some((name, value)) = found else {
        let wanted = names.join(" or ");
        let present: Vec<&String> = record.names().collect();
        bail!("there is no {wanted}, only {present:?}; name it with {flag}");
    };

    let count = record.names().filter(|other| *other == name).count();
    ensure!(
        count == 1,
        "{count} columns are named {name}; rename the others"
    );
    let is_blank = value.as_str().is_some_and(|text| text.trim().is_empty());
    ensure!(!value.is_null() && !is_blank, "its {name} is empty");
    Ok(value)
}

/// Whether most of a column's cells are prose.
fn is_prose(records: &[Record], column: &str) -> bool {
    let prose_cells = records
        .iter()
        .filter_map(|record| record.get(column)?.as_str())
        .filter(|text| text.split_whitespace().count() >= WORDS_OF_PROSE)
        .count();
    2 * prose_cells > records.len()
}

impl Columns {
    fn state_names(&self) -> Vec<String> {
        names(self.state_column.as_ref(), STATE_NAMES)
    }

    fn label_names(&self) -> Vec<String> {
        names(self.label_column.as_ref(), LABEL_NAMES)
    }

    /// Counts how many of the state's and the label's columns a header has, from 0 to 2.
    pub(super) fn count_among(&self, header: &[String]) -> usize {
        let has_state = self.state_names().iter().any(|name| header.contains(name));
        let has_label = self.label_names().iter().any(|name| header.contains(name));
        usize::from(has_state) + usize::from(has_label)
    }

    pub(super) fn state<'a>(&self, record: &'a Record) -> anyhow::Result<&'a Value> {
        let names = self.state_names();
        let present: Vec<&String> = names
            .iter()
            .filter(|name| record.get(name).is_some())
            .collect();
        if let [one, other, ..] = present[..] {
            bail!("both {one} and {other} could hold the state; name one with --state-column");
        }
        member(record, &names, "--state-column")
    }

    /// Takes the first of several candidates. A wrong choice would show, as labels that are none of
    /// the options.
    pub(super) fn label<'a>(&self, record: &'a Record) -> anyhow::Result<&'a Value> {
        member(record, &self.label_names(), "--label-column")
    }

    /// Exports often have a column `state` for a region or a status, and keep the text under a
    /// name of their own.
    pub(super) fn check_state_is_the_text(&self, records: &[Record]) -> anyhow::Result<()> {
        let Some(first) = records.first() else {
            return Ok(());
        };
        let has_state_text = first.get("state").is_some_and(Value::is_string);
        if self.state_column.is_some() || !has_state_text || is_prose(records, "state") {
            return Ok(());
        }

        let label_names = self.label_names();
        for name in first.names() {
            ensure!(
                label_names.contains(name) || !is_prose(records, name),
                "state holds only a few words, and {name} sentences; name one with --state-column"
            );
        }
        Ok(())
    }
}
