//! Shows reports in the terminal and on a page, and keeps them from overwriting other files.

use std::fs;
use std::io::{Write, stdout};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, ensure};

use crate::report::{Report, comparison, page, text};

/// `reflexd bench compare`: shows saved runs side by side.
pub fn compare(runs: &[PathBuf], html: Option<&Path>) -> anyhow::Result<()> {
    if let Some(html) = html {
        check_html_path(html, runs)?;
    }

    let reports = runs
        .iter()
        .map(|path| Report::read(path))
        .collect::<anyhow::Result<Vec<_>>>()?;
    for mismatch in comparison::mismatches(&reports) {
        tracing::warn!("{}", mismatch.escape_debug());
    }
    show(&reports, html)
}

pub(crate) fn show(reports: &[Report], html: Option<&Path>) -> anyhow::Result<()> {
    if let Some(path) = html {
        fs::write(path, page::render(reports)).with_context(|| path.display().to_string())?;
    }
    stdout().write_all(text::render(reports).as_bytes())?;
    Ok(())
}

/// Refuses an output file that cannot be written, or that is one of `taken`. This is checked
/// first, so that a long run's results are not lost at its end.
pub(crate) fn check_path(flag: &str, path: &Path, taken: &[PathBuf]) -> anyhow::Result<()> {
    let has_folder = path::absolute(path).is_ok_and(|path| path.parent().is_some_and(Path::is_dir));
    ensure!(
        has_folder && !path.is_dir(),
        "{flag} must name a file in a folder that exists: {}",
        path.display()
    );

    let output = resolved(path);
    let is_taken = taken.iter().any(|other| resolved(other) == output);
    ensure!(!is_taken, "{flag} would overwrite {}", path.display());
    Ok(())
}

/// Also refuses a saved run, which `compare --html one.json two.json` would otherwise destroy.
pub(crate) fn check_html_path(path: &Path, taken: &[PathBuf]) -> anyhow::Result<()> {
    check_path("--html", path, taken)?;
    let is_saved_run = path.is_file() && Report::read(path).is_ok();
    ensure!(
        !is_saved_run,
        "--html would overwrite the saved run {}",
        path.display()
    );
    Ok(())
}

/// A file that does not exist yet has no canonical path, so its absolute one stands in.
fn resolved(path: &Path) -> Option<PathBuf> {
    path.canonicalize().or_else(|_| path::absolute(path)).ok()
}
