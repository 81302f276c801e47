//! Finds the folders in which a server keeps its state and its disk cache.

use std::path::PathBuf;

use anyhow::Context;

pub(crate) fn state_folder(given: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    if let Some(folder) = given {
        return Ok(folder);
    }
    if let Some(state_home) = absolute_path_in("XDG_STATE_HOME") {
        return Ok(state_home.join("reflexd"));
    }
    let home = absolute_path_in("HOME").context("HOME is not set, and there is no --state-dir")?;
    Ok(home.join(".local/state/reflexd"))
}

pub(crate) fn cache_folder(
    given: Option<PathBuf>,
    state_dir: Option<PathBuf>,
) -> anyhow::Result<PathBuf> {
    match given {
        Some(folder) => Ok(folder),
        None => Ok(state_folder(state_dir)?.join("cache")),
    }
}

fn absolute_path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(std::env::var_os(variable)?);
    path.is_absolute().then_some(path)
}
