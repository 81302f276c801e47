//! What the commands that read a server's state folder have in common.

use std::io::{self, BufWriter, ErrorKind, StdoutLock, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;

use crate::settings::{Settings, state_folder};

pub(crate) const UNWRITABLE: &str = "cannot write the output";

pub(crate) type Output = BufWriter<StdoutLock<'static>>;

#[derive(Args)]
pub(crate) struct Location {
    /// The server's state folder [default: $XDG_STATE_HOME/reflexd, or ~/.local/state/reflexd]
    #[arg(long, env = "REFLEXD_STATE_DIR", value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,

    /// The server's TOML file, which may name that folder
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

impl Location {
    pub(crate) fn settings(&self) -> anyhow::Result<Option<Settings>> {
        self.config.as_deref().map(Settings::read).transpose()
    }

    pub(crate) fn folder(&self) -> anyhow::Result<PathBuf> {
        let in_file = self.settings()?.and_then(|settings| settings.state_dir);
        state_folder(self.state_dir.clone().or(in_file))
    }
}

/// A reader such as `head` closes the pipe when it has seen enough, which is no error.
pub(crate) fn print(write: impl FnOnce(&mut Output) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let Err(error) = write(&mut out).and_then(|()| out.flush().context(UNWRITABLE)) else {
        return Ok(());
    };
    match error.root_cause().downcast_ref::<io::Error>() {
        Some(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        _ => Err(error),
    }
}
