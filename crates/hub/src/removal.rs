//! Deletes a model from the cache, and leaves the rest as other tools expect to find it.
//!
//! No path is made from what the user has typed, and no link is followed out of the repository's
//! folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, bail, ensure};

use crate::cache::{Cache, files_under};
use crate::gguf::{self, split_tag};
use crate::inventory::{CachedModel, CachedRepository, Inventory};
use crate::presets;

/// What a deletion would take away. Nothing is deleted until [`Removal::carry_out`].
pub struct Removal {
    pub models: Vec<CachedModel>,
    /// The repository's folder, or the model's files in its snapshots.
    pub paths: Vec<PathBuf>,
    /// This leaves out what other models use, and what is only linked to from here.
    pub freed_bytes: u64,
    id: String,
    cache: Cache,
    /// The blobs that only `paths` use, or `None` if the whole folder goes.
    blobs: Option<BTreeSet<PathBuf>>,
}

impl Inventory {
    /// `model` is a preset, a repository, or one of its GGUF models as `owner/name:TAG`.
    pub fn removal_of(&self, model: &str) -> anyhow::Result<Removal> {
        let name = presets::resolve(model).unwrap_or_else(|| model.to_owned());
        let (id, tag) = split_tag(&name);
        let Some(repository) = self.repositories.iter().find(|cached| cached.id == id) else {
            let folder = self.folder.display();
            bail!("{name} is not in {folder}; `reflexd list` shows what is");
        };
        ensure_idle(&repository.cache, id)?;
        match tag {
            Some(tag) => self.removal_of_gguf(repository, tag),
            None => self.removal_of_all(repository),
        }
    }

    fn removal_of_all(&self, repository: &CachedRepository) -> anyhow::Result<Removal> {
        let id = &repository.id;
        let folder = &repository.cache.folder;
        let real_folder = folder.canonicalize()?;
        for other in self.repositories.iter().filter(|other| other.id != *id) {
            let mut chains = other.copies().into_iter().flat_map(|path| chain(&path));
            ensure!(
                !chains.any(|path| path.starts_with(&real_folder)),
                "{} links to files of {id}; delete that first",
                other.id
            );
        }

        // Of a folder that is itself a link, only the link goes.
        let mut freed_bytes = 0;
        if !folder.is_symlink() {
            freed_bytes = own_bytes(files_under(folder).iter().map(|name| folder.join(name)));
        }
        Ok(Removal {
            models: repository.models(),
            paths: vec![folder.clone()],
            freed_bytes,
            id: id.clone(),
            cache: repository.cache.clone(),
            blobs: None,
        })
    }

    fn removal_of_gguf(&self, repository: &CachedRepository, tag: &str) -> anyhow::Result<Removal> {
        let id = &repository.id;
        let known_files = repository.known_files();
        let parts = gguf::choose(&known_files, tag).unwrap_or_default();
        let paths = repository.copies_of(&parts);
        let listed_tag = parts
            .first()
            .and_then(|file| gguf::tag_of(file, &known_files));
        // `Q4_K_M` may serve `UD-Q4_K_M`, but must not delete it.
        let listed_tag = listed_tag.filter(|listed| listed.len() <= tag.len() && !paths.is_empty());

        let mut models = repository.models();
        let Some(listed_tag) = listed_tag else {
            let names: Vec<String> = models.into_iter().map(|model| model.name).collect();
            bail!(
                "{id}:{tag} is not in the cache, which has {}",
                names.join(", ")
            );
        };
        models.retain(|model| model.name == format!("{id}:{listed_tag}"));

        let blobs = self.blobs_only_of(&paths, &repository.cache)?;
        Ok(Removal {
            models,
            freed_bytes: own_bytes(paths.iter().chain(&blobs).cloned()),
            paths,
            id: id.clone(),
            cache: repository.cache.clone(),
            blobs: Some(blobs),
        })
    }

    fn blobs_only_of(&self, paths: &[PathBuf], cache: &Cache) -> io::Result<BTreeSet<PathBuf>> {
        let own_blobs = cache.folder.canonicalize()?.join("blobs");
        let mut blobs: BTreeSet<PathBuf> = paths.iter().flat_map(|path| chain(path)).collect();
        blobs.retain(|blob| blob.parent() == Some(&own_blobs));
        for copy in self.repositories.iter().flat_map(CachedRepository::copies) {
            if !paths.contains(&copy) {
                for used in chain(&copy) {
                    blobs.remove(&used);
                }
            }
        }
        Ok(blobs)
    }
}

impl Removal {
    pub fn carry_out(&self) -> anyhow::Result<()> {
        // The user may have taken long to agree.
        ensure_idle(&self.cache, &self.id)?;
        let outcome = match &self.blobs {
            Some(blobs) => self.delete_files(blobs),
            None => fs::remove_dir_all(&self.cache.folder),
        };
        outcome.with_context(|| format!("cannot delete from {}", self.cache.folder.display()))
    }

    /// The links go first, since other tools take a dangling one for a damaged cache.
    fn delete_files(&self, blobs: &BTreeSet<PathBuf>) -> io::Result<()> {
        let snapshots = self.cache.snapshots();
        for path in &self.paths {
            fs::remove_file(path)?;
            let folders = path.ancestors().skip(1);
            for folder in folders.take_while(|folder| *folder != snapshots) {
                // This fails for a folder that still holds something.
                fs::remove_dir(folder).ok();
            }
        }
        for blob in blobs {
            fs::remove_file(blob)?;
        }

        // They take a branch without a snapshot for damage too.
        let references = self.cache.references();
        for name in files_under(&references) {
            let reference = references.join(name);
            let snapshot = self.cache.snapshot(fs::read_to_string(&reference)?.trim());
            let was_emptied = self.paths.iter().any(|path| path.starts_with(&snapshot));
            if was_emptied && !snapshot.exists() {
                fs::remove_file(reference)?;
            }
        }

        let is_empty = |folder: &Path| files_under(folder).is_empty();
        if is_empty(&snapshots) && is_empty(&self.cache.blobs()) {
            fs::remove_dir_all(&self.cache.folder)?;
        }
        Ok(())
    }
}

fn ensure_idle(cache: &Cache, id: &str) -> anyhow::Result<()> {
    ensure!(
        !cache.is_downloading(),
        "another process is downloading {id}; stop it, or wait until it is done"
    );
    Ok(())
}

/// Lists what a link leads through and to, each under its folder's real path. A blob may itself be
/// a link, into the store that `huggingface_hub` shares among repositories.
fn chain(link: &Path) -> Vec<PathBuf> {
    let follow = |link: &Path| {
        let target = link.parent()?.join(link.read_link().ok()?);
        let target = target
            .parent()?
            .canonicalize()
            .ok()?
            .join(target.file_name()?);
        target.symlink_metadata().is_ok().then_some(target)
    };
    let mut chain: Vec<PathBuf> = Vec::new();
    while let Some(target) = follow(chain.last().map_or(link, PathBuf::as_path))
        && !chain.contains(&target)
    {
        chain.push(target);
    }
    chain
}

/// Adds up the files among `paths` that are not links.
fn own_bytes(paths: impl Iterator<Item = PathBuf>) -> u64 {
    let entries = paths.filter_map(|path| path.symlink_metadata().ok());
    let files = entries.filter(fs::Metadata::is_file);
    files.map(|file| file.len()).fold(0, u64::saturating_add)
}
