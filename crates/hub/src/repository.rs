//! The files of one model on the hub, and their copies in the cache.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, anyhow};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use reflexd_checkpoint::files;
use reflexd_encoder::SentenceEncoder;
use reflexd_model::Checkpoint;
use tokio::time::timeout;

use super::progress::{Progress, STALL};
use super::{Wanted, gguf};

const BRANCH: &str = "main";

const GGUF_HINT: &str = "or name a GGUF file as in owner/name:Q4_K_M";

/// The hub did not supply a file, so an earlier download of the model may stand in.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Unavailable(String);

#[derive(Clone, Copy)]
enum Source<'a> {
    /// The version that was last downloaded in full.
    Cache,
    /// Naming a commit keeps a push from mixing two versions.
    Hub { commit: &'a str },
}

pub(super) struct Repository<'a> {
    client: &'a HFClient,
    remote: HFRepository<RepoTypeModel>,
    id: &'a str,
    /// Which of its GGUF files is meant, if not its safetensors.
    tag: Option<&'a str>,
    wanted: Wanted,
}

impl<'a> Repository<'a> {
    pub(super) fn new(
        client: &'a HFClient,
        id: &'a str,
        tag: Option<&'a str>,
        wanted: Wanted,
    ) -> Self {
        let (owner, name) = hf_hub::split_id(id);
        Self {
            client,
            remote: client.model(owner, name),
            id,
            tag,
            wanted,
        }
    }

    pub(super) async fn cached(&self) -> anyhow::Result<PathBuf> {
        let Some(tag) = self.tag else {
            return self.fetch(Source::Cache).await;
        };
        let missing = || {
            anyhow!(
                "{}:{tag} is not in the cache, and HF_HUB_OFFLINE forbids a download",
                self.id
            )
        };
        gguf::cached(&self.in_cache("snapshots"), tag).ok_or_else(missing)
    }

    pub(super) async fn newest(&self, patience: Duration) -> anyhow::Result<PathBuf> {
        if let Some(tag) = self.tag {
            return self.newest_gguf(tag, patience).await;
        }
        let commit = self.newest_commit(patience).await?;
        let folder = self.fetch(Source::Hub { commit: &commit }).await?;
        // Only now, so that an update which fails leaves the cache pointing at a whole model.
        if let Err(error) = self.point_branch_at(&commit) {
            tracing::warn!("this version will not be found offline: {error}");
        }
        Ok(folder)
    }

    async fn newest_gguf(&self, tag: &str, patience: Duration) -> anyhow::Result<PathBuf> {
        let answer = timeout(patience, self.remote.info().send())
            .await
            .unwrap_or_else(|_| Err(silence(patience)));
        let listing =
            answer.and_then(|info| Ok((checked(info.sha.unwrap_or_default())?, info.siblings)));
        let (commit, files) = listing.map_err(|error| self.explain("the files", &error, false))?;
        let files: Vec<String> = files
            .into_iter()
            .flatten()
            .map(|file| file.rfilename)
            .collect();
        let parts = gguf::choose(&files, tag).ok_or_else(|| match gguf::tags(&files) {
            tags if tags.is_empty() => Unavailable(format!("{} has no GGUF files", self.id)),
            tags => Unavailable(format!(
                "{} has no GGUF file for {tag}; it has {}",
                self.id,
                tags.join(", ")
            )),
        })?;
        let mut paths = Vec::new();
        for part in &parts {
            paths.push(self.require(part, Source::Hub { commit: &commit }).await?);
        }
        Ok(paths.swap_remove(0))
    }

    async fn newest_commit(&self, patience: Duration) -> Result<String, Unavailable> {
        let answer = timeout(
            patience,
            self.remote
                .get_file_metadata()
                .filepath(files::CONFIG)
                .send(),
        )
        .await;
        let commit = answer
            .unwrap_or_else(|_| Err(silence(patience)))
            .and_then(|file| checked(file.commit_hash));
        commit.map_err(|error| self.explain(files::CONFIG, &error, false))
    }

    fn in_cache(&self, folder: &str) -> PathBuf {
        self.client
            .cache_dir()
            .join(format!("models--{}/{folder}", self.id.replace('/', "--")))
    }

    fn point_branch_at(&self, commit: &str) -> io::Result<()> {
        let refs = self.in_cache("refs");
        if fs::read_to_string(refs.join(BRANCH)).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        let draft = refs.with_file_name(format!("{BRANCH}.{}.incomplete", std::process::id()));
        fs::create_dir_all(&refs)?;
        fs::write(&draft, commit)?;
        fs::rename(draft, refs.join(BRANCH))
    }

    async fn fetch(&self, source: Source<'_>) -> anyhow::Result<PathBuf> {
        let config = self.require(files::CONFIG, source).await?;
        let folder = config
            .parent()
            .context("the hub's cache has no snapshot folder")?;
        // Refuse an unsupported model before its weights are downloaded.
        match self.wanted {
            Wanted::Decoder => Checkpoint::check_config(folder)?,
            Wanted::Encoder | Wanted::CachedEncoder => SentenceEncoder::check(folder)?,
        }
        self.require(reflexd_chat::files::TOKENIZER, source).await?;
        for name in reflexd_chat::files::OPTIONAL
            .into_iter()
            .chain([files::GENERATION_CONFIG, files::WEIGHTS_INDEX])
        {
            self.download(name, source).await?;
        }
        for name in files::weight_files(folder)? {
            self.require(&name, source).await?;
        }
        Ok(folder.to_owned())
    }

    async fn require(&self, name: &str, source: Source<'_>) -> anyhow::Result<PathBuf> {
        let id = self.id;
        self.download(name, source).await?.ok_or_else(|| match source {
            Source::Cache => {
                anyhow!("{id} is not a folder, its {name} is not in the cache, and HF_HUB_OFFLINE forbids a download")
            }
            Source::Hub { .. } => {
                anyhow!("{id} has no {name}; reflexd needs safetensors weights and a tokenizer.json, {GGUF_HINT}")
            }
        })
    }

    /// Returns `None` if there is no such file.
    async fn download(
        &self,
        name: &str,
        source: Source<'_>,
    ) -> Result<Option<PathBuf>, Unavailable> {
        let (revision, offline) = match source {
            Source::Cache => (BRANCH, true),
            Source::Hub { commit } => (commit, false),
        };
        let progress = Progress::new(name);
        loop {
            let request = self
                .remote
                .download_file()
                .filename(name)
                .revision(revision)
                .local_files_only(offline);
            let result = tokio::select! {
                result = request.progress(progress.clone()).send() => result,
                () = progress.stalled() => Err(silence(STALL)),
            };
            match result
                .and_then(|path| keep_if_whole(&path, progress.announced_bytes()).map(|()| path))
            {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => {
                    return Ok(None);
                }
                Err(HFError::CacheLockTimeout { .. }) => {
                    tracing::info!(
                        "waiting for another process to download {}",
                        name.escape_debug()
                    );
                }
                Err(error) => {
                    return Err(self.explain(name, &error, progress.announced_bytes().is_some()));
                }
            }
        }
    }

    fn explain(&self, name: &str, error: &HFError, had_started: bool) -> Unavailable {
        let id = self.id;
        let cause = std::iter::successors(Some(error as &dyn Error), |&error| error.source())
            .last()
            .unwrap_or(error);
        Unavailable(match error {
            HFError::AuthRequired { context } | HFError::Forbidden { context } => {
                match context.error_code.as_deref() {
                    Some("GatedRepo") => {
                        format!(
                            "{id} is gated: accept its terms at https://huggingface.co/{id} and set HF_TOKEN"
                        )
                    }
                    _ => format!(
                        "{id} is not a folder, and is not on the hub, or is private or gated ({}); check its spelling and HF_TOKEN",
                        context.status
                    ),
                }
            }
            HFError::EntryNotFound { .. } => {
                format!(
                    "{id} is not a folder, nor a model with a {name} on the hub; check its spelling, {GGUF_HINT}"
                )
            }
            HFError::RepoNotFound { .. } => format!("{id} is not on the hub; check its spelling"),
            HFError::Io(error) => {
                format!(
                    "cannot store {name} in {}: {error}; check HF_HOME",
                    self.client.cache_dir().display()
                )
            }
            _ if had_started => format!(
                "the download of {name} of {id} was cut off ({cause}); run the command again"
            ),
            _ => format!(
                "cannot get {name} of {id} from {}: {cause}",
                self.client.endpoint()
            ),
        })
    }
}

/// A commit becomes the name of a folder.
fn checked(commit: String) -> Result<String, HFError> {
    let is_hash = commit.len() == 40 && commit.chars().all(|c| c.is_ascii_hexdigit());
    if is_hash {
        Ok(commit)
    } else {
        Err(HFError::Other("its answer names no commit".into()))
    }
}

fn silence(time: Duration) -> HFError {
    HFError::Other(format!("nothing arrived for {} seconds", time.as_secs()))
}

/// `hf-hub` stores whatever body it gets, even an error page, and would serve that from the cache for ever.
fn keep_if_whole(link: &Path, announced_bytes: Option<u64>) -> Result<(), HFError> {
    let bytes = fs::metadata(link)?.len();
    // Zero stands for "unknown".
    let Some(announced) = announced_bytes.filter(|&announced| announced != 0 && announced != bytes)
    else {
        return Ok(());
    };
    let blob = fs::canonicalize(link)?;
    fs::remove_file(link)?;
    fs::remove_file(blob)?;
    Err(HFError::Other(format!(
        "the hub sent {bytes} bytes for a file of {announced}"
    )))
}
