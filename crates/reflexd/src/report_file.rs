//! Checks where `--html` points, before the long work that leads to a report.

use std::path::Path;

use anyhow::ensure;

pub(crate) fn check_not_input(html: &Path, input: &Path) -> anyhow::Result<()> {
    if let Ok(html) = html.canonicalize()
        && let Ok(input) = input.canonicalize()
    {
        ensure!(html != input, "--html names one of the input files");
    }
    Ok(())
}

pub(crate) fn check_can_be_file(html: &Path) -> anyhow::Result<()> {
    let has_folder =
        std::path::absolute(html).is_ok_and(|html| html.parent().is_some_and(Path::is_dir));
    ensure!(
        has_folder && !html.is_dir(),
        "--html must name a file in a folder that exists: {}",
        html.display()
    );
    Ok(())
}
