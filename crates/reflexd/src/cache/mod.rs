//! `reflexd cache`: shows, warms and clears the disk tier.

mod warm;

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use jiff::Timestamp;
use reflexd_kv_store::{Disk, Summary};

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

    /// The server's TOML file, which may name either
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Folder {
    fn open(self) -> anyhow::Result<Disk> {
        let file = self.config.as_deref().map(Settings::read).transpose()?;
        let (cache_dir, state_dir) = file
            .map(|file| (file.cache_dir, file.state_dir))
            .unwrap_or_default();
        let folder = cache_folder(self.cache_dir.or(cache_dir), self.state_dir.or(state_dir))?;
        // One that cannot be read would pass for an empty one.
        if folder
            .try_exists()
            .with_context(|| folder.display().to_string())?
        {
            folder
                .read_dir()
                .with_context(|| folder.display().to_string())?;
        }
        Ok(Disk::open(folder, None))
    }
}

pub(crate) fn run(Arguments { action, folder }: Arguments) -> anyhow::Result<()> {
    let report = match action.unwrap_or(Action::Show(folder)) {
        Action::Show(folder) => describe(&folder.open()?),
        Action::Warm(arguments) => warm::run(*arguments)?,
        Action::Clear(folder) => {
            let disk = folder.open()?;
            let (bytes, folder) = (ByteSize(disk.summary().bytes), disk.folder().display());
            disk.clear()
                .with_context(|| format!("cannot clear {folder}"))?;
            format!("Removed {bytes} from {folder}.\n")
        }
    };
    Ok(stdout().write_all(report.as_bytes())?)
}

fn describe(disk: &Disk) -> String {
    let Summary {
        bytes,
        tokens,
        pages,
        others,
        prefixes,
        oldest,
    } = disk.summary();
    let oldest = oldest.and_then(|time| Timestamp::try_from(time).ok());
    let rows = [
        ("Folder", disk.folder().display().to_string()),
        ("Size", ByteSize(bytes).to_string()),
        ("Tokens", tokens.to_string()),
        ("Pages", pages.to_string()),
        ("Distinct prefixes", prefixes.to_string()),
        ("Snapshots and window pages", others.to_string()),
        (
            "Next to go was last used",
            oldest.map_or("-".to_owned(), |time| format!("{time:.0}")),
        ),
    ];
    rows.map(|(name, value)| format!("{name:<28}{value}\n"))
        .concat()
}
