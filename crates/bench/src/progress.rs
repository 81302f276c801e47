//! Shows how far a run is.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const TEMPLATE: &str = "{bar:30} {pos}/{len} requests, {elapsed} {msg}";

/// The bar clears itself when it is dropped.
pub(crate) fn progress_bar(requests: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(requests as u64)
        .with_finish(ProgressFinish::AndClear)
        .with_style(style)
}
