//! Tells a folder, a file, a preset and a hub id apart, and chooses between the hub and the cache.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use hf_hub::HFClient;
use reflexd_chat::files::TOKENIZER;
use reflexd_checkpoint::files::{CONFIG, weight_files};
use reflexd_checkpoint::kev::{BASE, HEAD, Kev};
use reflexd_model::Checkpoint;

use crate::cache::Cache;
use crate::download::Download;
use crate::found::Found;
use crate::gguf::split_tag;
use crate::kev::KevFiles;
use crate::remote::STALL_TIMEOUT;
use crate::repository::{Repository, Wanted};
use crate::{environment, gguf, presets};

/// The hub gets only this long to name its newest version when a cached one could be served.
const TIMEOUT_WITH_CACHED_COPY: Duration = Duration::from_secs(5);

/// `model` is what the user has written. A folder or a file of that name wins over the hub, from
/// which this fetches only small files and headers.
pub async fn find(model: &str, wanted: Wanted) -> anyhow::Result<Found> {
    let path = Path::new(model);
    if wanted == Wanted::Decoder && Kev::is_in(path) {
        return find_base_of_folder(path).await;
    }
    if let Some(file) = gguf_in_place_of_config(path) {
        bail!(
            "{model} has no config.json; to serve a GGUF file, name it, as in {}",
            file.display()
        );
    }
    if path.is_dir() || (path.is_file() && wanted == Wanted::Decoder) {
        return Ok(Found::here(path.to_owned()));
    }
    if path.exists() {
        bail!(
            "{model} is a file; give the folder that holds config.json, tokenizer.json \
             and the safetensors weights"
        );
    }

    // Only decoders have presets and GGUF files.
    let preset = presets::resolve(model);
    let (id, tag) = match wanted {
        Wanted::Decoder => split_tag(preset.as_deref().unwrap_or(model)),
        Wanted::Encoder | Wanted::CachedEncoder => (model, None),
    };
    if tag.is_none() && model.to_lowercase().ends_with(".gguf") {
        bail!("there is no file {model}");
    }
    if !is_hub_id(id) {
        bail!(
            "the model {model:?} is neither a folder nor a hub id like owner/name, \
             nor a GGUF file, nor a name that `reflexd presets` lists"
        );
    }

    if wanted == Wanted::Decoder && tag.is_none() {
        return find_safetensors(id).await;
    }
    let found = find_in(Repository::new(&client()?, id)?, tag, wanted).await?;
    if tag.is_some()
        && let Some(name) = found.path().file_name()
    {
        tracing::info!("{model} is the file {name:?}");
    }
    Ok(found)
}

/// Downloads a model that reflexd can read, whether or not this machine could hold it.
pub async fn pull(model: &str, wanted: Wanted) -> anyhow::Result<PathBuf> {
    ensure!(
        !Path::new(model).exists(),
        "{model} is a path on this machine; pull takes a preset or a hub id like owner/name"
    );
    let mut found = find(model, wanted).await?;
    if wanted == Wanted::Decoder {
        found.check(|path| Ok(Checkpoint::open(path).map(drop)?))?;
    }
    found.fetch().await
}

/// An ordinary model is looked for first, so that its start takes no further request.
async fn find_safetensors(id: &str) -> anyhow::Result<Found> {
    let client = client()?;
    let repository = Repository::new(&client, id)?;
    if let Some(cached) = KevFiles::cached(&repository.cache) {
        return find_base_on_the_hub(id, cached.updated(repository).await).await;
    }

    let error = match find_in(Repository::new(&client, id)?, None, Wanted::Decoder).await {
        Err(error) if !environment::is_offline() => error,
        outcome => return outcome,
    };
    let Ok(commit) = repository.newest_commit_with(HEAD).await else {
        return Err(error);
    };
    let files = KevFiles::fetch(repository, commit).await?;
    // Other repositories have a file of that name too.
    if !Kev::is_in(&files.folder) {
        return Err(error);
    }
    find_base_on_the_hub(id, files).await
}

async fn find_base_of_folder(folder: &Path) -> anyhow::Result<Found> {
    let kev = Kev::open(folder)?;
    if kev.local_base().is_some() {
        return Ok(Found::here(folder.to_owned()));
    }
    let files = KevFiles::in_folder(folder);
    let found = find_base(&kev.base_name, kev.base_revision.as_deref(), files).await;
    found.with_context(|| format!("{} has no folder `{BASE}`", folder.display()))
}

async fn find_base_on_the_hub(id: &str, files: KevFiles) -> anyhow::Result<Found> {
    let kev = Kev::open(&files.folder)?;
    if kev.has_adapter() {
        let found = find_base(&kev.base_name, kev.base_revision.as_deref(), files).await;
        return found.with_context(|| format!("the base of {id}"));
    }
    let commit = files.commit().map(str::to_owned);
    find_base(id, commit.as_deref(), files).await
}

/// The id and the revision may come from a file, and they become parts of addresses and paths.
async fn find_base(id: &str, revision: Option<&str>, files: KevFiles) -> anyhow::Result<Found> {
    ensure!(is_hub_id(id), "{id:?} is neither a folder nor a hub id");
    let mut repository = Repository::new(&client()?, id)?;
    if let Some(revision) = revision {
        ensure!(is_name(revision), "{revision:?} is no revision of {id}");
        repository.cache.revision = revision.to_owned();
    }
    let cache = repository.cache.clone();
    let base = find_in(repository, None, Wanted::Decoder).await?;
    Ok(base.into_base_of(files, cache))
}

fn client() -> anyhow::Result<HFClient> {
    let mut builder = HFClient::builder().cache_dir(environment::cache_folder());
    if let Some(token) = environment::token() {
        builder = builder.token(token);
    }
    let client = builder.build();
    client.context("cannot set up the Hugging Face client; check HF_ENDPOINT")
}

async fn find_in(
    repository: Repository,
    tag: Option<&str>,
    wanted: Wanted,
) -> anyhow::Result<Found> {
    let id = repository.id().to_owned();
    let cache = repository.cache.clone();
    let find_cached = || match tag {
        Some(tag) => cached_gguf(&cache, &id, tag),
        None => cached_safetensors(&cache, &id),
    };
    if environment::is_offline() || wanted == Wanted::CachedEncoder {
        return find_cached().map(Found::here);
    }

    let time_limit = if find_cached().is_ok() {
        TIMEOUT_WITH_CACHED_COPY
    } else {
        STALL_TIMEOUT
    };
    let download = match tag {
        Some(tag) => Download::of_gguf(repository, tag, time_limit).await,
        None => Download::of_safetensors(repository, wanted, time_limit).await,
    };
    // The hub's list of files may have shown that the tag means another one.
    Found::on_the_hub(download, find_cached().ok())
}

fn cached_gguf(cache: &Cache, id: &str, tag: &str) -> anyhow::Result<PathBuf> {
    gguf::cached(cache, tag).with_context(|| {
        format!("{id}:{tag} is not in the cache, and HF_HUB_OFFLINE forbids a download")
    })
}

/// Returns the version that was last downloaded in full.
fn cached_safetensors(cache: &Cache, id: &str) -> anyhow::Result<PathBuf> {
    let lacks = |name: &str| {
        format!(
            "{id} is not a folder, its {name} is not in the cache, \
             and HF_HUB_OFFLINE forbids a download"
        )
    };
    let commit = cache.newest_commit().with_context(|| lacks(CONFIG))?;
    let folder = cache.snapshot(&commit);
    let weights = weight_files(&folder)?;
    let weights = weights.iter().map(String::as_str);
    for name in [CONFIG, TOKENIZER].into_iter().chain(weights) {
        ensure!(folder.join(name).exists(), lacks(name));
    }
    Ok(folder)
}

/// Finds a GGUF file in a folder that holds no other kind of model.
fn gguf_in_place_of_config(folder: &Path) -> Option<PathBuf> {
    if folder.join(CONFIG).exists() {
        return None;
    }
    let paths = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    paths
        .filter(|path| path.extension() == Some("gguf".as_ref()))
        .min()
}

fn is_hub_id(model: &str) -> bool {
    model
        .split_once('/')
        .is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
