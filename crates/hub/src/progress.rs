//! Shows how far a file's download has come.

use std::sync::atomic::{AtomicBool, Ordering};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::remote::RemoteFile;

/// Smaller files come too quickly to be worth a line in the log.
const ANNOUNCE_BYTES: u64 = 10 << 20;

static IS_HIDDEN: AtomicBool = AtomicBool::new(false);

/// Draws no bars from now on, for a process that has handed its terminal to another.
pub fn hide_progress() {
    IS_HIDDEN.store(true, Ordering::Relaxed);
}

/// Logs the start of a download that already has `kept` bytes. The bar is drawn only on a terminal.
pub(crate) fn start(file: &RemoteFile, kept: u64) -> ProgressBar {
    let name = file.name.escape_debug().to_string();
    let size = ByteSize(file.bytes.unwrap_or(0));
    if kept > 0 {
        tracing::info!("resuming {name} at {} of {size}", ByteSize(kept));
    } else if size.as_u64() >= ANNOUNCE_BYTES {
        tracing::info!("downloading {name} ({size})");
    }

    let style = ProgressStyle::with_template(
        "{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
    );
    let target = if IS_HIDDEN.load(Ordering::Relaxed) {
        ProgressDrawTarget::hidden()
    } else {
        ProgressDrawTarget::stderr()
    };
    let bar = ProgressBar::with_draw_target(Some(size.as_u64()), target)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_prefix(name)
        .with_position(kept)
        .with_finish(ProgressFinish::AndClear);
    // The bytes that were kept must not count as speed.
    bar.reset_eta();
    bar
}
