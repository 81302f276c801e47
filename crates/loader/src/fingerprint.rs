//! Names a model by its content. Stored heads depend on what goes into these.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use reflexd_chat::files::{OPTIONAL, TOKENIZER};
use reflexd_checkpoint::files::{CONFIG, weight_files};
use reflexd_kv_store::Digests;
use reflexd_model::Checkpoint;

use crate::options::LoadOptions;

/// Of all that decides what a loaded decoder makes of a conversation.
pub(crate) fn of_decoder(
    options: &LoadOptions,
    checkpoint: &Checkpoint,
    template: Option<&Path>,
) -> anyhow::Result<String> {
    let beside_the_weights = [TOKENIZER]
        .into_iter()
        .chain(OPTIONAL)
        .map(|name| checkpoint.path.join(name));
    let mut files = checkpoint.sources()?;
    files.extend(open(
        beside_the_weights
            .filter(|path| path.exists())
            .chain(template.map(Path::to_owned)),
    )?);
    let fingerprint = of_files(options, options.quantization_name(), &files)?;
    ensure!(
        !checkpoint.has_changed(),
        "{} changed while it was loaded; start again",
        checkpoint.path.display()
    );
    Ok(fingerprint)
}

pub fn of_encoder(options: &LoadOptions, folder: &Path) -> anyhow::Result<String> {
    let weights = weight_files(folder)?;
    let names = [CONFIG, TOKENIZER]
        .into_iter()
        .chain(weights.iter().map(String::as_str));
    of_files(options, "", &open(names.map(|name| folder.join(name)))?)
}

fn open(paths: impl Iterator<Item = PathBuf>) -> anyhow::Result<Vec<File>> {
    paths
        .map(|path| File::open(&path).with_context(|| path.display().to_string()))
        .collect()
}

fn of_files(options: &LoadOptions, quantization: &str, files: &[File]) -> anyhow::Result<String> {
    let folder = options.digest_folder.clone().map_err(anyhow::Error::msg)?;
    let digests = Digests::kept_under(&folder);
    let mut hasher = blake3::Hasher::new();
    hasher.update(quantization.as_bytes());
    for file in files {
        hasher.update(
            digests
                .of(file)
                .context("could not read a model's files again, to find its heads")?
                .as_bytes(),
        );
    }
    Ok(hasher.finalize().to_string())
}
