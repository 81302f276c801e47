//! The models that the cache holds, whichever tool has fetched them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use reflexd_checkpoint::files::weight_files;
use reflexd_checkpoint::gguf::parts;
use reflexd_checkpoint::kev::Kev;

use crate::cache::{Cache, files_under};
use crate::{environment, gguf, listing, presets};

/// Weights come in files with these extensions, whether or not reflexd can read them.
const WEIGHT_EXTENSIONS: [&str; 11] = [
    "bin",
    "ckpt",
    "gguf",
    "h5",
    "msgpack",
    "nemo",
    "npz",
    "onnx",
    "pt",
    "pth",
    "safetensors",
];

pub struct Inventory {
    pub folder: PathBuf,
    pub(crate) repositories: Vec<CachedRepository>,
}

/// One GGUF model of a repository, or all the rest of it.
pub struct CachedModel {
    /// As `reflexd serve` takes it.
    pub name: String,
    /// This counts all cached versions.
    pub bytes: u64,
    /// Whether some version has all of its weights.
    pub is_whole: bool,
    /// Whether it is only an unfinished download. Another tool's files are neither this nor whole.
    pub is_partial: bool,
}

pub(crate) struct CachedRepository {
    pub(crate) id: String,
    pub(crate) cache: Cache,
    /// The names of the files in each snapshot, by its commit.
    pub(crate) snapshots: BTreeMap<String, Vec<String>>,
}

impl Inventory {
    pub fn read() -> anyhow::Result<Self> {
        let folder = environment::cache_folder();
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries.and_then(Iterator::collect),
        };
        let entries = entries.with_context(|| format!("cannot read {}", folder.display()))?;

        let mut repositories = Vec::new();
        for entry in entries {
            if let Some(name) = entry.file_name().to_str()
                && let Some(id) = name.strip_prefix("models--")
                && entry.path().is_dir()
            {
                repositories.push(CachedRepository::read(&folder, id.replacen("--", "/", 1)));
            }
        }
        repositories.sort_by_key(|repository| repository.id.to_lowercase());
        Ok(Self {
            folder,
            repositories,
        })
    }

    pub fn models(&self) -> Vec<CachedModel> {
        let repositories = self.repositories.iter();
        repositories.flat_map(CachedRepository::models).collect()
    }

    /// `model` is a preset or a hub id.
    pub fn whole_model(&self, model: &str) -> Option<CachedModel> {
        let name = presets::resolve(model).unwrap_or_else(|| model.to_owned());
        let mut models = self.models().into_iter();
        models.find(|model| model.is_whole && model.name.eq_ignore_ascii_case(&name))
    }
}

impl CachedRepository {
    fn read(root: &Path, id: String) -> Self {
        let cache = Cache::new(root, &id);
        let mut snapshots: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for path in files_under(&cache.snapshots()) {
            if let Some((commit, name)) = path.split_once('/') {
                let names = snapshots.entry(commit.to_owned()).or_default();
                names.push(name.to_owned());
            }
        }
        Self {
            id,
            cache,
            snapshots,
        }
    }

    pub(crate) fn models(&self) -> Vec<CachedModel> {
        let mut models = Vec::new();
        let mut counted = HashSet::new();
        let known_files = self.known_files();
        for first_part in self.first_parts() {
            let Some(tag) = gguf::tag_of(&first_part, &known_files) else {
                continue;
            };
            let parts = parts(&first_part);
            let has_all = |snapshot: &Path| parts.iter().all(|part| snapshot.join(part).exists());
            let is_whole = self.snapshot_folders().any(|folder| has_all(&folder));
            models.push(CachedModel {
                name: format!("{}:{tag}", self.id),
                bytes: new_bytes(&self.copies_of(&parts), &mut counted),
                is_whole,
                is_partial: !is_whole,
            });
        }

        let mut paths = self.copies();
        let blobs = self.cache.blobs();
        paths.extend(files_under(&blobs).iter().map(|name| blobs.join(name)));
        let bytes = new_bytes(&paths, &mut counted);
        if bytes > 0 {
            let is_whole = self.snapshot_folders().any(|folder| has_weights(&folder));
            let rest = CachedModel {
                name: self.id.clone(),
                bytes,
                is_whole,
                is_partial: !is_whole && self.is_unfinished() && !self.has_other_weights(),
            };
            models.insert(0, rest);
        }
        models
    }

    fn is_unfinished(&self) -> bool {
        let blobs = files_under(&self.cache.blobs());
        blobs.iter().any(|name| name.ends_with(".incomplete"))
            || self
                .snapshot_folders()
                .any(|folder| lacks_some_shards(&folder))
    }

    /// Whether it holds weights that are no model of reflexd's, and so may be another tool's.
    fn has_other_weights(&self) -> bool {
        self.snapshots.iter().any(|(commit, names)| {
            let shards = weight_files(&self.cache.snapshot(commit)).unwrap_or_default();
            names.iter().any(|name| {
                let (_, extension) = name.rsplit_once('.').unwrap_or_default();
                let is_gguf_model = gguf::tag_of(&parts(name)[0], names).is_some();
                WEIGHT_EXTENSIONS.contains(&extension) && !shards.contains(name) && !is_gguf_model
            })
        })
    }

    /// The cached files, and those that the hub has listed beside them. A tag picks among these.
    pub(crate) fn known_files(&self) -> Vec<String> {
        let mut files = Vec::new();
        for (commit, names) in &self.snapshots {
            files.extend(listing::load(&self.cache, commit).unwrap_or_default());
            files.extend(names.iter().cloned());
        }
        files.extend(self.first_parts());
        files
    }

    /// Every file of every snapshot.
    pub(crate) fn copies(&self) -> Vec<PathBuf> {
        self.copies_where(|_| true)
    }

    pub(crate) fn copies_of(&self, names: &[String]) -> Vec<PathBuf> {
        self.copies_where(|name| names.contains(name))
    }

    fn copies_where(&self, is_wanted: impl Fn(&String) -> bool) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for (commit, names) in &self.snapshots {
            for name in names.iter().filter(|name| is_wanted(name)) {
                paths.push(self.cache.snapshot(commit).join(name));
            }
        }
        paths
    }

    /// A file that is not split is its own first part.
    fn first_parts(&self) -> BTreeSet<String> {
        let names = self.snapshots.values().flatten();
        names.map(|name| parts(name).swap_remove(0)).collect()
    }

    fn snapshot_folders(&self) -> impl Iterator<Item = PathBuf> {
        let commits = self.snapshots.keys();
        commits.map(|commit| self.cache.snapshot(commit))
    }
}

fn has_weights(snapshot: &Path) -> bool {
    let has_all = |names: BTreeSet<String>| names.iter().all(|name| snapshot.join(name).exists());
    Kev::is_in(snapshot) || weight_files(snapshot).is_ok_and(has_all)
}

fn lacks_some_shards(snapshot: &Path) -> bool {
    let shards = weight_files(snapshot).unwrap_or_default();
    let present = shards.iter().filter(|name| snapshot.join(name).exists());
    (1..shards.len()).contains(&present.count())
}

/// Adds up the files that `paths` lead to, apart from those that have been counted.
fn new_bytes(paths: &[PathBuf], counted: &mut HashSet<(u64, u64)>) -> u64 {
    let mut bytes: u64 = 0;
    for file in paths.iter().filter_map(|path| path.metadata().ok()) {
        if file.is_file() && counted.insert((file.dev(), file.ino())) {
            bytes = bytes.saturating_add(file.len());
        }
    }
    bytes
}
