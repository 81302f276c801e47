//! The log, on standard error, and for `reflexd launch` in a file.

use std::fs::File;
use std::io::{self, IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::{anyhow, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

/// A reader that has fallen behind is waited for this long, and then no more until it has caught
/// up.
const READER_TIMEOUT: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 200_000_000,
};

static IS_STUCK: AtomicBool = AtomicBool::new(false);
static HAS_LEFT_THE_SCREEN: AtomicBool = AtomicBool::new(false);
static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Drops lines while nobody reads them, since a full pipe would stop every request.
struct LossyStderr;

impl Write for LossyStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut out = stderr().lock();
        let timeout = if IS_STUCK.load(Ordering::Relaxed) {
            Timespec::default()
        } else {
            READER_TIMEOUT
        };
        let is_stuck = poll(&mut [PollFd::new(&out, PollFlags::OUT)], Some(&timeout)) == Ok(0);
        IS_STUCK.store(is_stuck, Ordering::Relaxed);
        // An error is not passed on, because it would be reported on standard error again, with a
        // panic.
        if is_stuck || out.write_all(line).is_err() {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a line whatever the log's level and format, and waits for the reader once more.
pub(crate) fn write_unfiltered(line: &str) {
    IS_STUCK.store(false, Ordering::Relaxed);
    LossyStderr.write_all(line.as_bytes()).ok();
}

/// Writes a line for the user. The names and texts in it must not steer the terminal.
pub(crate) fn note(line: &str) {
    write_unfiltered(&format!("{}\n", line.replace(char::is_control, " ")));
}

pub(crate) fn dropped_lines() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

fn level() -> anyhow::Result<LevelFilter> {
    let name = std::env::var("REFLEXD_LOG").unwrap_or_default();
    if name.is_empty() {
        return Ok(LevelFilter::INFO);
    }
    name.parse()
        .map_err(|_| anyhow!("REFLEXD_LOG must be off, error, warn, info or debug, not {name:?}"))
}

pub(crate) fn start() -> anyhow::Result<()> {
    start_on(|| LossyStderr, stderr().is_terminal())
}

/// Logs to `file`, and also to standard error until [`leave_the_screen`].
pub(crate) fn start_with_file(file: File) -> anyhow::Result<()> {
    let screen = (|| LossyStderr).with_filter(|_| !HAS_LEFT_THE_SCREEN.load(Ordering::Relaxed));
    start_on(screen.and(file), false)
}

pub(crate) fn leave_the_screen() {
    HAS_LEFT_THE_SCREEN.store(true, Ordering::Relaxed);
    reflexd_hub::hide_progress();
}

fn start_on(
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
    has_colors: bool,
) -> anyhow::Result<()> {
    // Other libraries are heard only when debugging. All of our crates' names begin alike.
    let level = level()?;
    let target = if level >= Level::DEBUG { "" } else { "reflexd" };
    let filter = Targets::new().with_target(target, level);

    let log = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(writer);
    let format = std::env::var("REFLEXD_LOG_FORMAT").unwrap_or_default();
    let log = match format.as_str() {
        "" | "text" => log.with_ansi(has_colors).boxed(),
        "json" => log.json().flatten_event(true).boxed(),
        name => bail!("REFLEXD_LOG_FORMAT must be text or json, not {name:?}"),
    };
    tracing_subscriber::registry().with(log).with(filter).init();
    Ok(())
}
