//! `reflexd cache`: shows, warms and clears the disk tier.

mod warm;

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use jiff::Timestamp;
use reflexd_kv_store::Disk;

use crate::settings::{Settings, cache_folder};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,

    #[command(flatten)]
    folder: Folder,
}

#[derive(Subcommand)]
enum Action {
    /// Say what the disk cache holds. This is the default.
    Show(Folder),
    /// Compute the prompts of saved requests into the disk cache.
    Warm(Box<warm::Arguments>),
    /// Remove all that the disk cache holds, of every model.
    Clear(Folder),
}

#[derive(Args)]
struct Folder {
    /// The server's state folder [default: $XDG_STATE_HOME/reflexd, or ~/.local/state/reflexd]
    #[arg(long, env = "REFLEXD_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The cache's own folder, if the server has one
    #[arg(long, env = "REFLEXD_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,

    /// The server's TOML file, which may name either folder
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Folder {
    fn open(mut self) -> anyhow::Result<Disk> {
        if let Some(config) = &self.config {
            let file = Settings::read(config)?;
            self.cache_dir = self.cache_dir.or(file.cache_dir);
            self.state_dir = self.state_dir.or(file.state_dir);
        }
        let folder = cache_folder(self.cache_dir, self.state_dir)?;

        // A folder that cannot be read would pass for an empty one.
        let name = || folder.display().to_string();
        if folder.try_exists().with_context(name)? {
            folder.read_dir().with_context(name)?;
        }
        Ok(Disk::open(folder, None))
    }
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let report = match arguments.action.unwrap_or(Action::Show(arguments.folder)) {
        Action::Show(folder) => describe(&folder.open()?),
        Action::Warm(arguments) => describe(&warm::run(*arguments)?),
        Action::Clear(folder) => clear(&folder.open()?)?,
    };
    Ok(stdout().write_all(report.as_bytes())?)
}

fn clear(disk: &Disk) -> anyhow::Result<String> {
    let bytes = ByteSize(disk.summary().bytes);
    let folder = disk.folder().display();
    disk.clear()
        .with_context(|| format!("cannot clear {folder}"))?;
    Ok(format!("Removed {bytes} from {folder}.\n"))
}

fn describe(disk: &Disk) -> String {
    let summary = disk.summary();
    let oldest = match summary.oldest.map(Timestamp::try_from) {
        Some(Ok(time)) => format!("{time:.0}"),
        _ => "-".to_owned(),
    };
    let rows = [
        ("Folder", disk.folder().display().to_string()),
        ("Size", ByteSize(summary.bytes).to_string()),
        ("Tokens", summary.tokens.to_string()),
        ("Pages", summary.pages.to_string()),
        ("Distinct prefixes", summary.prefixes.to_string()),
        (
            "Snapshots and window pages",
            summary.snapshots_and_windows.to_string(),
        ),
        ("Next to go was last used", oldest),
    ];
    let lines = rows.map(|(name, value)| format!("{name:<28}{value}\n"));
    lines.concat()
}
