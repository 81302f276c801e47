//! Watches one file's download: draws its bar, and notices when it stalls.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A download that shows no sign of life for this long is given up.
pub(super) const STALL: Duration = Duration::from_secs(120);

/// Smaller files come too quickly to be worth a line in the log.
const ANNOUNCE_BYTES: u64 = 10 << 20;

#[derive(Clone)]
pub(super) struct Progress {
    /// Drawn only on a terminal, and only once bytes arrive.
    bar: ProgressBar,
    /// Any event counts. A Xet transfer reports its bytes in large steps, and has timeouts of its own.
    is_alive: Arc<AtomicBool>,
}

impl Progress {
    pub(super) fn new(name: &str) -> Self {
        let style = ProgressStyle::with_template(
            "{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        );
        let bar = ProgressBar::no_length()
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_prefix(name.escape_debug().to_string())
            .with_finish(ProgressFinish::AndClear);
        Self {
            bar,
            is_alive: Arc::default(),
        }
    }

    /// The size that the hub gave for the file, once a transfer has begun.
    pub(super) fn announced_bytes(&self) -> Option<u64> {
        self.bar.length()
    }

    pub(super) async fn stalled(&self) {
        tokio::time::sleep(STALL).await;
        while self.is_alive.swap(false, Ordering::Relaxed) {
            tokio::time::sleep(STALL).await;
        }
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let (bar, ProgressEvent::Download(event)) = (&self.bar, event) else {
            return;
        };
        self.is_alive.store(true, Ordering::Relaxed);
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                if *total_bytes >= ANNOUNCE_BYTES && bar.length().is_none() {
                    tracing::info!(
                        "downloading {} ({})",
                        bar.prefix(),
                        bytesize::ByteSize(*total_bytes)
                    );
                }
                bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => files
                .iter()
                .for_each(|file| bar.set_position(file.bytes_completed)),
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
    }
}

#[cfg(test)]
mod tests {
    use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
    use tokio::time::{Instant, sleep};

    use super::{Progress, STALL};

    #[tokio::test(start_paused = true)]
    async fn events_keep_a_download_alive_even_without_new_bytes() {
        let (progress, start) = (Progress::new("file"), Instant::now());
        let events = async {
            for _ in 0..9 {
                progress.on_progress(&ProgressEvent::Download(DownloadEvent::Progress {
                    files: Vec::new(),
                }));
                sleep(STALL * 4 / 7).await;
            }
        };
        let stalled = async {
            progress.stalled().await;
            start.elapsed()
        };
        assert_eq!(tokio::join!(events, stalled).1, STALL * 6);
    }
}
