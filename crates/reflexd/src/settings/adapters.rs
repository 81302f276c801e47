//! The adapters that `--lora` names.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use reflexd_checkpoint::files::ADAPTER_CONFIG;
use reflexd_wire::adapters::Load;

use super::Settings;
use super::file::expand_home;
use super::models::check_model_name;

impl Settings {
    /// Refuses what can be told without the model, which may take long to download.
    pub(crate) fn adapters(&self) -> anyhow::Result<Vec<Load>> {
        let mut all = Vec::<Load>::new();
        for given in &self.lora {
            let load = parse(given).with_context(|| format!("--lora {given:?}"))?;
            ensure!(
                all.iter().all(|other| other.name != load.name),
                "two adapters are named {:?}",
                load.name
            );
            all.push(load);
        }
        Ok(all)
    }
}

fn parse(given: &str) -> anyhow::Result<Load> {
    let Some((name, path)) = given.split_once('=') else {
        bail!("it must be NAME=PATH, where NAME is what requests give as `model`");
    };
    let name = name.trim();
    if let Err(problem) = check_model_name(name) {
        bail!("the name {problem}");
    }

    // A shell leaves a `~` after the `=` as it is.
    let mut path = PathBuf::from(path.trim());
    expand_home(&mut path)?;
    ensure!(
        path.join(ADAPTER_CONFIG).is_file(),
        "{} is not a folder with an {ADAPTER_CONFIG}",
        path.display()
    );
    Ok(Load {
        name: name.to_owned(),
        path,
        may_replace: false,
    })
}
