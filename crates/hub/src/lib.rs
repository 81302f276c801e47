//! Finds a model's folder or GGUF file, downloading it into the shared Hugging Face cache if it is a hub id.
//!
//! Internal to reflexd. Its interface may change in any release.

mod gguf;
pub mod presets;
mod progress;
mod repository;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use hf_hub::HFClient;
use reflexd_checkpoint::files::CONFIG;

use self::progress::STALL;
use self::repository::{Repository, Unavailable};

/// How long the hub may take to name its newest version, when a cached one could be served instead.
const PATIENCE_WITH_A_CACHED_COPY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wanted {
    Decoder,
    Encoder,
    /// Only if it has been downloaded already.
    CachedEncoder,
}

pub async fn locate(model: &str, wanted: Wanted) -> anyhow::Result<PathBuf> {
    let path = Path::new(model);
    let is_gguf = model.to_lowercase().ends_with(".gguf");
    if let Some(file) = lone_gguf(path) {
        bail!(
            "{model} has no config.json; to serve a GGUF file, name it, as in {}",
            file.display()
        );
    } else if path.is_dir() || (path.is_file() && wanted == Wanted::Decoder) {
        return Ok(path.to_owned());
    } else if path.exists() {
        bail!(
            "{model} is a file; give the folder that holds config.json, tokenizer.json and the safetensors weights"
        );
    }
    let preset = presets::resolve(model).filter(|_| wanted == Wanted::Decoder);
    let full_name = preset.as_deref().unwrap_or(model);
    let tagged = full_name
        .split_once(':')
        .filter(|(_, tag)| !tag.is_empty() && wanted == Wanted::Decoder);
    let (id, tag) = tagged.map_or((full_name, None), |(id, tag)| (id, Some(tag)));
    if is_gguf && tag.is_none() {
        bail!("there is no file {model}");
    } else if !is_hub_id(id) {
        bail!(
            "the model {model:?} is neither a folder nor a hub id like owner/name, nor a GGUF file, nor a name that `reflexd presets` lists"
        );
    }
    let client =
        HFClient::new().context("cannot set up the Hugging Face client; check HF_ENDPOINT")?;
    let repository = Repository::new(&client, id, tag, wanted);
    let path = fetch(&repository, wanted).await?;
    if let Some(name) = path.file_name().filter(|_| tag.is_some()) {
        tracing::info!("{model} is the file {name:?}");
    }
    Ok(path)
}

async fn fetch(repository: &Repository<'_>, wanted: Wanted) -> anyhow::Result<PathBuf> {
    let cached = repository.cached().await;
    if is_offline() || wanted == Wanted::CachedEncoder {
        return cached;
    }
    let patience = if cached.is_ok() {
        PATIENCE_WITH_A_CACHED_COPY
    } else {
        STALL
    };
    match (repository.newest(patience).await, cached) {
        (Err(error), Ok(folder)) if error.is::<Unavailable>() => {
            tracing::warn!(
                "using the cached copy: {}",
                error.to_string().escape_debug()
            );
            Ok(folder)
        }
        (newest, _) => newest,
    }
}

/// One in a folder that holds no other kind of model.
fn lone_gguf(folder: &Path) -> Option<PathBuf> {
    let paths = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension() == Some("gguf".as_ref()))
        .min()
        .filter(|_| !folder.join(CONFIG).exists())
}

fn is_hub_id(model: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model
        .split_once('/')
        .is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// `hf-hub` does not read this variable itself.
fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "true" | "yes"))
}
