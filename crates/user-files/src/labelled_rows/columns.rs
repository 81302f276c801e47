//! Which column holds the state, and which the label. Where that is in doubt, the user is asked to say.

use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::{Record, normal};

const STATE_NAMES: [&str; 3] = ["state", "text", "input"];
const LABEL_NAMES: [&str; 3] = ["label", "category", "answer"];

/// A cell of so many words is prose, and one of fewer may be a place or a status.
const WORDS_OF_PROSE: usize = 4;

#[derive(Args, Serialize)]
pub struct Columns {
    /// A file with the question as clients send it, as in {"type": "noul", "instructions": "…"} [default: each row's own]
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
    given.map_or(usual.map(normal).into(), |name| vec![normal(name)])
}

/// The value of the first of `names` that the record has.
fn member<'a>(record: &'a Record, names: &[String], flag: &str) -> anyhow::Result<&'a Value> {
    let Some((name, value)) = names
        .iter()
        .find_map(|name| Some((name, record.get(name)?)))
    else {
        let present: Vec<&String> = record.members.iter().map(|(name, _)| name).collect();
        bail!(
            "there is no {}, only {present:?}; name it with {flag}",
            names.join(" or ")
        );
    };
    let namesakes = record
        .members
        .iter()
        .filter(|(other, _)| other == name)
        .count();
    ensure!(
        namesakes == 1,
        "{namesakes} columns are named {name}; rename the others"
    );
    ensure!(
        !value.is_null() && value.as_str().is_none_or(|text| !text.trim().is_empty()),
        "its {name} is empty"
    );
    Ok(value)
}

impl Columns {
    fn state_names(&self) -> Vec<String> {
        names(self.state_column.as_ref(), STATE_NAMES)
    }

    fn label_names(&self) -> Vec<String> {
        names(self.label_column.as_ref(), LABEL_NAMES)
    }

    /// How many of the two are among a header's names.
    pub(super) fn count_among(&self, header: &[String]) -> usize {
        let is_there = |names: &Vec<String>| names.iter().any(|name| header.contains(name));
        [self.state_names(), self.label_names()]
            .into_iter()
            .filter(is_there)
            .count()
    }

    pub(super) fn state<'a>(&self, record: &'a Record) -> anyhow::Result<&'a Value> {
        let names = self.state_names();
        if let [one, other, ..] = names
            .iter()
            .filter(|name| record.get(name).is_some())
            .collect::<Vec<_>>()[..]
        {
            bail!("both {one} and {other} could hold the state; name one with --state-column");
        }
        member(record, &names, "--state-column")
    }

    /// A wrong choice among several would show, as labels that are none of the options.
    pub(super) fn label<'a>(&self, record: &'a Record) -> anyhow::Result<&'a Value> {
        member(record, &self.label_names(), "--label-column")
    }

    /// Exports often have a column `state` for a region or a status, beside the text under a name of their own.
    pub(super) fn check_state_is_the_text(&self, records: &[Record]) -> anyhow::Result<()> {
        let Some(first) = records.first().filter(|_| self.state_column.is_none()) else {
            return Ok(());
        };
        let is_prose = |name: &str| {
            let texts = records
                .iter()
                .filter_map(|record| record.get(name)?.as_str());
            2 * texts
                .filter(|text| text.split_whitespace().count() >= WORDS_OF_PROSE)
                .count()
                > records.len()
        };
        if !first.get("state").is_some_and(Value::is_string) || is_prose("state") {
            return Ok(());
        }
        let mut others = first
            .members
            .iter()
            .map(|(name, _)| name)
            .filter(|name| !self.label_names().contains(name));
        match others.find(|name| is_prose(name)) {
            Some(name) => bail!(
                "state holds only a few words, and {name} sentences; name one with --state-column"
            ),
            None => Ok(()),
        }
    }
}
