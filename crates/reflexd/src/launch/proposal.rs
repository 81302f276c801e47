//! Proposes a preset for this machine when the user has named no model.

use anyhow::{Context, bail};
use bytesize::ByteSize;
use reflexd_hub::Inventory;
use reflexd_hub::presets::{self, Proposal};
use reflexd_loader::{ModelRole, OpenDevice, memory};

use super::note;
use crate::confirm;
use crate::settings::Settings;

pub(super) fn best(settings: &Settings) -> anyhow::Result<Proposal> {
    let device = OpenDevice::new(&settings.load_options(), ModelRole::Served)?;
    let mut free = 0;
    match &device {
        OpenDevice::Cpu(..) => free = memory::available()?,
        OpenDevice::Cuda(gpus) => {
            for gpu in gpus {
                free += gpu.cuda.memory()?.free;
            }
        }
    }
    let free = ByteSize(free as u64);
    presets::propose(free, matches!(device, OpenDevice::Cuda(_))).with_context(|| {
        format!(
            "no preset for a coding agent fits the {free} that is free on {}; name a MODEL",
            device.name()
        )
    })
}

/// Returns the preset's name. Without a terminal, only `--yes` allows a download.
pub(super) fn agreed(settings: &Settings, takes_proposal: bool) -> anyhow::Result<String> {
    let Proposal { name, download, .. } = best(settings)?;
    let is_cached = Inventory::read()?.whole_model(&name).is_some();
    let cost = if is_cached {
        "it is downloaded already".to_owned()
    } else {
        format!("its download is {download}")
    };
    note(&format!(
        "No model is named. The best preset that fits this machine is {name}, and {cost}."
    ));
    if takes_proposal {
        return Ok(name);
    }
    match confirm::ask("Use it?")? {
        Some(true) => Ok(name),
        Some(false) => bail!("name a MODEL; `reflexd presets` lists some"),
        None if is_cached => Ok(name),
        None => bail!("there is no terminal to ask on; name a MODEL, or give --yes to take {name}"),
    }
}
