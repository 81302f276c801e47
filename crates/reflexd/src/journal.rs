//! `reflexd journal`: the ledger as a summary, or as JSON lines.

use std::io::Write;

use anyhow::Context;
use clap::Args;
use jiff::civil::Date;
use reflexd_cascade::LedgerReader;
use reflexd_experience::RunReader;
use reflexd_reports::{ledger_summary, shadow_summary};

use crate::stored::{self, Location, UNWRITABLE};

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    location: Location,

    /// Leave out rows, and whole conversations, that are older than this UTC day
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,

    /// Show only the rows of the API key with this name
    #[arg(long, value_name = "NAME")]
    key: Option<String>,

    /// Write a line of JSON for each decision and each routed chat turn
    #[arg(long)]
    jsonl: bool,

    /// Write a line of JSON for each stored conversation, with its requests and replies
    #[arg(long, conflicts_with = "jsonl")]
    trajectories: bool,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let folder = arguments.location.folder()?;
    let reader = LedgerReader::open(&folder, arguments.since, arguments.key.clone())?;
    stored::print(|out| {
        if arguments.jsonl {
            return reader.export_entries(out)?.context(UNWRITABLE);
        }
        if arguments.trajectories {
            if let Some(runs) = RunReader::open(&folder)? {
                runs.export_trajectories(arguments.since, arguments.key.as_deref(), out)?;
            }
            return Ok(());
        }
        let mut summary = ledger_summary(&reader.routes()?, &reader.spending()?);
        summary += &shadow_summary(&reader.outlooks()?);
        out.write_all(summary.as_bytes()).context(UNWRITABLE)
    })
}
