//! Finds a model's folder, downloading it into the shared Hugging Face cache if it is a hub id.

mod progress;
mod repository;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use hf_hub::HFClient;

use self::progress::STALL;
use self::repository::{Repository, Unavailable};

/// How long the hub may take to name its newest version, when a cached one could be served instead.
const PATIENCE_WITH_A_CACHED_COPY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Decoder,
    Encoder,
    /// Only if it has been downloaded already.
    CachedEncoder,
}

pub(crate) async fn locate(model: &str, wanted: Wanted) -> anyhow::Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.to_owned());
    } else if path.exists() {
        bail!("{model} is a file; give the folder that holds config.json, tokenizer.json and the safetensors weights");
    } else if !is_hub_id(model) {
        bail!("the model {model:?} is neither a folder nor a hub id like owner/name");
    }
    let client = HFClient::new().context("cannot set up the Hugging Face client; check HF_ENDPOINT")?;
    let repository = Repository::new(&client, model, wanted);
    let cached = repository.cached().await;
    if is_offline() || wanted == Wanted::CachedEncoder {
        return cached;
    }
    let patience = if cached.is_ok() { PATIENCE_WITH_A_CACHED_COPY } else { STALL };
    match (repository.newest(patience).await, cached) {
        (Err(error), Ok(folder)) if error.is::<Unavailable>() => {
            tracing::warn!("using the cached copy: {}", error.to_string().escape_debug());
            Ok(folder)
        }
        (newest, _) => newest,
    }
}

fn is_hub_id(model: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// `hf-hub` does not read this variable itself.
fn is_offline() -> bool {
    std::env::var("HF_HUB_OFFLINE").is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "true" | "yes"))
}
