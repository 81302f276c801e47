//! Runs a harness on this terminal, and passes on its exit status.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::Context;
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;
use tokio::signal::unix::{SignalKind, signal};

use super::harness::{Connection, Harness};

/// Shells add the number of the signal that has killed a process to this.
const KILLED_STATUS: i32 = 128;

/// A harness that is installed.
pub(super) struct Program {
    harness: Harness,
    path: PathBuf,
}

impl Program {
    pub(super) fn find(harness: Harness) -> anyhow::Result<Self> {
        let name = harness.program();
        let folders = env::var_os("PATH").unwrap_or_default();
        let path = env::split_paths(&folders)
            .map(|folder| folder.join(name))
            .find(|path| path.is_file() && access(path, Access::EXEC_OK).is_ok());
        let path = path.with_context(|| {
            let command = harness.install_command();
            format!("`{name}` is not on the PATH; install it with `{command}`")
        })?;
        Ok(Self { harness, path })
    }

    pub(super) async fn run(
        &self,
        connection: &Connection,
        passed_on: &[OsString],
    ) -> anyhow::Result<ExitCode> {
        let setup = self.harness.setup(connection, passed_on)?;
        let extension = setup.extension.as_deref().map(write_module).transpose();
        let extension = extension.context("cannot write the harness's extension; check TMPDIR")?;

        let mut command = Command::new(&self.path);
        for name in &setup.unset {
            command.env_remove(name);
        }
        command.envs(setup.variables);
        command.env(setup.key_variable, &connection.key);
        if let Some(file) = &extension {
            command.arg("--extension").arg(file.path());
        }
        command.args(setup.arguments);

        let status = supervise(command).await;
        let status = status.with_context(|| format!("cannot run {}", self.path.display()))?;
        let killed = status.signal().map(|signal| KILLED_STATUS + signal);
        let code = status
            .code()
            .or(killed)
            .and_then(|code| code.try_into().ok());
        Ok(code.map_or(ExitCode::FAILURE, |code: u8| code.into()))
    }
}

fn write_module(source: &str) -> io::Result<NamedTempFile> {
    let mut file = tempfile::Builder::new()
        .prefix("reflexd-")
        .suffix(".js")
        .tempfile()?;
    file.write_all(source.as_bytes())?;
    Ok(file)
}

async fn supervise(mut command: Command) -> io::Result<ExitStatus> {
    // The terminal sends Ctrl-C and Ctrl-\ to the harness too, which decides what they mean. They
    // are caught, since a signal that was ignored would stay ignored in the harness.
    let _interrupts = signal(SignalKind::interrupt())?;
    let _quits = signal(SignalKind::quit())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut hangups = signal(SignalKind::hangup())?;
    let mut children = signal(SignalKind::child())?;

    let mut child = command.spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let to_pass_on = tokio::select! {
            _ = children.recv() => continue,
            _ = terminations.recv() => Signal::TERM,
            _ = hangups.recv() => Signal::HUP,
        };
        kill_process(Pid::from_child(&child), to_pass_on)?;
    }
}
