//! Finds a model's folder, downloading it into the shared Hugging Face cache if it is a hub id.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reflexd_model::{Config, files};

/// A download that makes no progress for this long is given up.
const STALL: Duration = Duration::from_secs(120);

/// Smaller files come too quickly to be worth a line in the log.
const ANNOUNCE_BYTES: u64 = 10 << 20;

pub(crate) async fn locate(model: &str) -> anyhow::Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.to_owned());
    } else if path.exists() {
        bail!("{model} is a file; give the folder that holds config.json, tokenizer.json and the safetensors weights");
    } else if !is_hub_id(model) {
        bail!("the model {model:?} is neither a folder nor a hub id like owner/name");
    }
    let client = HFClient::new().context("cannot set up the Hugging Face client; check HF_ENDPOINT")?;
    let cached = Repository { client: &client, id: model, offline: true };
    if is_offline() {
        return cached.fetch().await;
    }
    let online = Repository { offline: false, ..cached }.fetch().await;
    if let Err(error) = &online
        && error.is::<Unavailable>()
        && let Ok(folder) = cached.fetch().await
    {
        tracing::warn!("using the cached copy: {error:#}");
        return Ok(folder);
    }
    online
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

/// The hub did not supply a file, so an earlier download of the model may stand in.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unavailable(String);

#[derive(Clone, Copy)]
struct Repository<'a> {
    client: &'a HFClient,
    id: &'a str,
    offline: bool,
}

impl Repository<'_> {
    async fn fetch(&self) -> anyhow::Result<PathBuf> {
        let config = self.require(files::CONFIG, "main").await?;
        let folder = config.parent().context("the hub's cache has no snapshot folder")?;
        // The snapshot is named for its commit. Asking for that keeps a push from mixing two versions.
        let commit = folder.file_name().unwrap_or_default().to_string_lossy();
        // Refuse an unsupported model before its weights are downloaded.
        Config::read(folder)?;
        self.require(reflexd_chat::files::TOKENIZER, &commit).await?;
        for name in reflexd_chat::files::OPTIONAL.into_iter().chain([files::GENERATION_CONFIG, files::WEIGHTS_INDEX]) {
            self.download(name, &commit).await?;
        }
        // Weights come last, so a cached model that has them has the rest too.
        for name in files::weight_files(folder)? {
            self.require(&name, &commit).await?;
        }
        Ok(folder.to_owned())
    }

    async fn require(&self, name: &str, revision: &str) -> anyhow::Result<PathBuf> {
        let id = self.id;
        self.download(name, revision).await?.ok_or_else(|| match (self.offline, name) {
            (true, _) => anyhow!("{name} of {id} is not in the cache, and HF_HUB_OFFLINE is set; unset it for one run"),
            (false, files::CONFIG) => {
                Unavailable(format!("{id} is not a folder, nor a model with a {name} on the hub; check its spelling"))
                    .into()
            }
            (false, _) => anyhow!("{id} has no {name}; reflexd needs safetensors weights and a tokenizer.json"),
        })
    }

    /// Returns `None` if there is no such file.
    async fn download(&self, name: &str, revision: &str) -> Result<Option<PathBuf>, Unavailable> {
        let (owner, model) = hf_hub::split_id(self.id);
        let repository = self.client.model(owner, model);
        let bar = progress_bar(name);
        let request = repository.download_file().filename(name).revision(revision).local_files_only(self.offline);
        let result = tokio::select! {
            result = request.progress(Progress(bar.clone())).send() => result,
            () = stalled(&bar) => Err(HFError::Other(format!("nothing arrived for {} seconds", STALL.as_secs()))),
        };
        match result {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => Err(Unavailable(self.explain(name, &error, bar.length().is_some()))),
        }
    }

    fn explain(&self, name: &str, error: &HFError, had_started: bool) -> String {
        let id = self.id;
        let cause = std::iter::successors(Some(error as &dyn Error), |&error| error.source()).last().unwrap_or(error);
        match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => match context.error_code.as_deref() {
                Some("GatedRepo") => {
                    format!("{id} is gated: accept its terms at https://huggingface.co/{id} and set HF_TOKEN")
                }
                _ => format!(
                    "{id} is not on the hub, or is private or gated ({}); check its spelling and HF_TOKEN",
                    context.status
                ),
            },
            HFError::Io(error) => {
                format!("cannot store {name} in {}: {error}; check HF_HOME", self.client.cache_dir().display())
            }
            HFError::CacheLockTimeout { .. } => {
                format!("another process is downloading {name} of {id}; try again when it ends")
            }
            _ if had_started => format!("the download of {name} of {id} was cut off ({cause}); run the command again"),
            _ => format!("cannot get {name} of {id} from {}: {cause}", self.client.endpoint()),
        }
    }
}

/// Drawn only on a terminal, and only once bytes arrive.
fn progress_bar(name: &str) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_prefix(name.to_owned()).with_finish(ProgressFinish::AndClear)
}

async fn stalled(bar: &ProgressBar) {
    loop {
        let before = bar.position();
        tokio::time::sleep(STALL).await;
        if bar.position() == before {
            return;
        }
    }
}

struct Progress(ProgressBar);

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let (Self(bar), ProgressEvent::Download(event)) = (self, event) else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                if *total_bytes >= ANNOUNCE_BYTES {
                    tracing::info!(
                        "downloading {} ({})",
                        bar.prefix().escape_debug(),
                        bytesize::ByteSize(*total_bytes)
                    );
                }
                bar.set_length(*total_bytes);
            }
            DownloadEvent::Progress { files } => files.iter().for_each(|file| bar.set_position(file.bytes_completed)),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => bar.finish_and_clear(),
        }
    }
}
