//! `reflexd journal`: the ledger as a summary, or as JSON lines.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use jiff::civil::Date;
use reflexd_cascade::Journal;
use reflexd_reports::ledger_summary;

use crate::settings::{Settings, state_folder};

#[derive(Args)]
pub(crate) struct Arguments {
    /// The server's folder for the ledger [default: $XDG_STATE_HOME/reflexd, or ~/.local/state/reflexd]
    #[arg(long, env = "REFLEXD_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The server's TOML file, which may name that folder
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Leave out rows, and whole conversations, that are older than this UTC day
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,

    /// Keep to the rows of the API key with this name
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
    let file = arguments
        .config
        .as_deref()
        .map(Settings::read)
        .transpose()?;
    let folder = state_folder(arguments.state_dir.or(file.and_then(|file| file.state_dir)))?;
    let journal = Journal::open(&folder, arguments.since, arguments.key)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let written = if arguments.jsonl {
        journal.export_entries(&mut out)?
    } else if arguments.trajectories {
        journal.export_trajectories(&mut out)?
    } else {
        out.write_all(ledger_summary(&journal.routes()?, &journal.spending()?).as_bytes())
    };
    match written.and_then(|()| out.flush()) {
        // Whoever reads has seen enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}
