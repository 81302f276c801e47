//! Runs the user's command in a process group of its own, so that all it starts can be ended.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

/// A check mostly says at its end what went wrong.
const OUTPUT_KEPT_BYTES: u64 = 2048;

pub(crate) struct Ending {
    /// There is none if it has run out of time.
    pub(crate) status: Option<ExitStatus>,
    /// The end of what it wrote, on both streams.
    pub(crate) output: String,
}

/// Ends the group also if the search is interrupted.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        kill_process_group(self.0, Signal::KILL).ok();
    }
}

pub(crate) async fn run(
    script: &str,
    variables: &[(&str, &str)],
    limit: Duration,
) -> io::Result<Ending> {
    // A pipe would stay open for as long as anything that the command has left running.
    let output = tempfile::tempfile()?;
    let mut child = Command::new("/bin/sh")
        .args(["-c", script])
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?)
        .process_group(0)
        .spawn()?;
    let group = Group(Pid::from_child(&child));
    let waited = timeout(limit, spawn_blocking(move || child.wait())).await;
    drop(group);

    let status = match waited {
        Ok(joined) => Some(joined??),
        Err(_) => None,
    };
    Ok(Ending {
        status,
        output: end_of(&output)?,
    })
}

fn end_of(file: &File) -> io::Result<String> {
    let length = file.metadata()?.len();
    let mut bytes = vec![0; length.min(OUTPUT_KEPT_BYTES) as usize];
    let start = length - bytes.len() as u64;
    file.read_exact_at(&mut bytes, start)?;
    Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
}
