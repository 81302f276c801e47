//! `reflexd pull`, `list` and `rm`: the models in the Hugging Face cache.

use std::io::{self, Write, stdout};

use anyhow::bail;
use bytesize::ByteSize;
use clap::Args;
use reflexd_hub::{CachedModel, Inventory, Removal, Wanted, presets};

use crate::{confirm, runtime};

#[derive(Args)]
pub(crate) struct PullArguments {
    /// A preset, or a hub id like `owner/name` or `owner/name:Q4_K_M`
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,

    /// The models are sentence encoders, as for `--encoder-model`
    #[arg(long)]
    encoder: bool,
}

#[derive(Args)]
pub(crate) struct RmArguments {
    /// A preset, or a name that `reflexd list` shows; `owner/name` is the whole repository, with
    /// all of its quantizations
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,

    /// Delete without asking
    #[arg(long, short)]
    yes: bool,
}

pub(crate) fn pull(arguments: &PullArguments) -> anyhow::Result<()> {
    let wanted = if arguments.encoder {
        Wanted::Encoder
    } else {
        Wanted::Decoder
    };
    let runtime = runtime::single_threaded()?;
    for model in &arguments.models {
        let path = runtime.block_on(reflexd_hub::pull(model, wanted))?;
        let cached = Inventory::read()?.whole_model(model);
        let size = cached.map(|cached| format!(" ({})", size(cached.bytes)));
        let size = size.unwrap_or_default();
        print(&format!("{model}{size} is at {}", path.display()))?;
    }
    Ok(())
}

pub(crate) fn list() -> anyhow::Result<()> {
    let inventory = Inventory::read()?;
    let models = inventory.models();
    let folder = inventory.folder.display();
    if models.is_empty() {
        let advice = "`reflexd pull MODEL` downloads one";
        return Ok(print(&format!(
            "There are no models in {folder}; {advice}."
        ))?);
    }

    let presets = presets::all();
    let rows = models.iter().map(|model| {
        let preset = presets.iter().find(|preset| preset.model == model.name);
        let preset = preset.map_or("", |preset| &preset.name);
        [label(model), preset.to_owned(), size(model.bytes)]
    });
    let table = reflexd_formatting::table(["model", "preset", "size"], 2, rows);
    write!(stdout(), "{table}")?;
    Ok(print(&format!("{} in {folder}", size(total(&models))))?)
}

pub(crate) fn rm(arguments: &RmArguments) -> anyhow::Result<()> {
    // A misspelt name must stop the command before it has deleted anything.
    let inventory = Inventory::read()?;
    let mut plans = Vec::new();
    for model in &arguments.models {
        plans.push((model, inventory.removal_of(model)?));
    }

    for (model, plan) in plans {
        // An earlier name may have meant the same files, or their whole repository.
        if plan
            .paths
            .iter()
            .all(|path| !path.is_symlink() && !path.exists())
        {
            print(&format!("{model} is deleted already."))?;
            continue;
        }
        // Each deletion changes which blobs the next one shares.
        let removal = Inventory::read()?.removal_of(model)?;
        describe(&removal)?;
        if !arguments.yes {
            match confirm::ask("Delete?")? {
                Some(true) => {}
                Some(false) => bail!("{model} was not deleted"),
                None => bail!("{model} was not deleted, since there is no terminal; give --yes"),
            }
        }
        removal.carry_out()?;
        print(&format!("Deleted {model}."))?;
    }
    Ok(())
}

fn describe(removal: &Removal) -> io::Result<()> {
    print("This deletes, also for other tools that use the Hugging Face cache:")?;
    for model in &removal.models {
        print(&format!("  {}, {}", label(model), size(model.bytes)))?;
    }
    for path in &removal.paths {
        print(&format!("  at {}", path.display()))?;
    }
    print(&format!("It frees {}.", size(removal.freed_bytes)))?;
    if removal.freed_bytes < total(&removal.models) {
        print("The rest is shared or linked; `hf cache prune` frees shared blobs once unused.")?;
    }
    Ok(())
}

fn label(model: &CachedModel) -> String {
    let name = model.name.escape_debug();
    if model.is_partial {
        format!("{name} (partial)")
    } else {
        name.to_string()
    }
}

fn total(models: &[CachedModel]) -> u64 {
    let sizes = models.iter().map(|model| model.bytes);
    sizes.fold(0, u64::saturating_add)
}

/// The hub and the presets give sizes in decimal units.
fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// Files are named by strangers, whose text must not steer the terminal.
fn print(line: &str) -> io::Result<()> {
    writeln!(stdout(), "{}", line.replace(char::is_control, " "))
}
