//! `reflexd advise`: lists what a harness wastes, from the runs and the ledger.

use std::io::{Write, stderr};

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use jiff::civil::Date;
use reflexd_advice::Advice;
use reflexd_cascade::LedgerReader;
use reflexd_experience::{RunFilter, RunReader};
use serde_json::json;

use crate::stored::{self, Location, UNWRITABLE};

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    location: Location,

    /// Read only the runs of this task, and not the ledger
    #[arg(long, value_name = "NAME")]
    task: Option<String>,

    /// Read only what the API key with this name has sent
    #[arg(long, value_name = "NAME")]
    key: Option<String>,

    /// Leave out what is older than this UTC day
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,

    /// Read this many of the latest runs
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    limit: u32,

    /// Write the findings as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let folder = arguments.location.folder()?;
    let filter = RunFilter {
        key: arguments.key.clone(),
        task: arguments.task.clone(),
        since: arguments.since,
        ..RunFilter::default()
    };
    let mut advice = match RunReader::open(&folder)? {
        Some(reader) => Advice::on_runs(&reader, &filter, arguments.limit)?,
        None => Advice::default(),
    };

    match &arguments.task {
        // A slip in the name would otherwise read as a clean bill of health.
        Some(task) => ensure!(
            advice.has_runs(),
            "no such run in {} has the task {task:?}; `reflexd runs list` names them",
            folder.display()
        ),
        None => {
            let ledger = LedgerReader::open(&folder, arguments.since, arguments.key)?;
            advice = advice.with_ledger(&ledger)?;
        }
    }
    if !advice.has_runs() {
        let note = match (&filter.key, filter.since) {
            (None, None) => "Only the ledger was read. Most advice needs --store-trajectories.",
            _ => "No run matches --key and --since, so only the ledger was read.",
        };
        writeln!(stderr(), "{note}")?;
    }

    let text = match arguments.json {
        true => format!("{}\n", json!(advice)),
        false => advice.text(),
    };
    stored::print(|out| out.write_all(text.as_bytes()).context(UNWRITABLE))
}
