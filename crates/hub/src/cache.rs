//! One repository's folder in the cache, laid out as `huggingface_hub` has it.
//!
//! A file's bytes are in `blobs/`, under its ETag. `snapshots/COMMIT/` links to them under the
//! file's name, and `refs/main` names the newest commit.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::remote::RemoteFile;

const BRANCH: &str = "main";

const LOCK_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Cache {
    /// This holds the folders of all repositories.
    pub(crate) root: PathBuf,
    pub(crate) folder: PathBuf,
    /// The branch, tag or commit that is wanted.
    pub(crate) revision: String,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self {
            root: root.to_owned(),
            folder: root.join(&name),
            revision: BRANCH.to_owned(),
            locks: root.join(".locks").join(&name),
        }
    }

    pub(crate) fn snapshots(&self) -> PathBuf {
        self.folder.join("snapshots")
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.snapshots().join(commit)
    }

    pub(crate) fn blobs(&self) -> PathBuf {
        self.folder.join("blobs")
    }

    pub(crate) fn references(&self) -> PathBuf {
        self.folder.join("refs")
    }

    pub(crate) fn blob(&self, file: &RemoteFile) -> PathBuf {
        self.blobs().join(&file.etag)
    }

    /// Where a file's bytes gather until they are whole.
    pub(crate) fn partial(&self, file: &RemoteFile) -> PathBuf {
        self.blob(file).with_added_extension("incomplete")
    }

    /// Gives a blob its name in a snapshot.
    pub(crate) fn link(&self, commit: &str, file: &RemoteFile) -> io::Result<()> {
        let link = self.snapshot(commit).join(&file.name);
        create_parent(&link)?;
        // A link is left dangling when its blob is deleted.
        if link.is_symlink() && !link.exists() {
            fs::remove_file(&link)?;
        }
        let depth = Path::new(&file.name).components().count() + 1;
        let target = format!("{}blobs/{}", "../".repeat(depth), file.etag);
        match symlink(target, link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            result => result,
        }
    }

    /// Waits until no other process downloads the file, and keeps them off it until the result is
    /// dropped.
    pub(crate) async fn lock(&self, file: &RemoteFile) -> io::Result<File> {
        let path = self.locks.join(format!("{}.lock", file.etag));
        create_parent(&path)?;
        let lock = File::create(path)?;
        if !try_lock(&lock)? {
            let name = file.name.escape_debug();
            tracing::info!("waiting for another process to download {name}");
            while !try_lock(&lock)? {
                tokio::time::sleep(LOCK_PAUSE).await;
            }
        }
        Ok(lock)
    }

    /// Whether a process holds the lock of one of this repository's files.
    pub(crate) fn is_downloading(&self) -> bool {
        let locks = fs::read_dir(&self.locks).into_iter().flatten().flatten();
        locks
            .filter_map(|entry| File::open(entry.path()).ok())
            .any(|lock| matches!(try_lock(&lock), Ok(false)))
    }

    pub(crate) fn is_known_to_lack(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    /// This only saves a later request, so it may fail.
    pub(crate) fn note_lack(&self, commit: &str, name: &str) {
        let path = self.absence(commit, name);
        create_parent(&path).and_then(|()| fs::write(path, "")).ok();
    }

    pub(crate) fn newest_commit(&self) -> Option<String> {
        if let Ok(commit) = fs::read_to_string(self.branch()) {
            return Some(commit.trim().to_owned());
        }
        // Other tools write no reference for a revision that is a commit.
        let is_commit = self.snapshot(&self.revision).is_dir();
        is_commit.then(|| self.revision.clone())
    }

    pub(crate) fn set_newest_commit(&self, commit: &str) -> io::Result<()> {
        if self.newest_commit().is_some_and(|known| known == commit) {
            return Ok(());
        }
        let process = std::process::id();
        let draft = self.folder.join(format!("{BRANCH}.{process}.incomplete"));
        create_parent(&self.branch())?;
        fs::write(&draft, commit)?;
        fs::rename(draft, self.branch())
    }

    /// Returns `None` for a file system that does not say.
    pub(crate) fn free_bytes(&self) -> Option<u64> {
        let existing = self.folder.ancestors().find(|folder| folder.exists())?;
        let status = rustix::fs::statvfs(existing).ok()?;
        (status.f_blocks > 0).then(|| status.f_bavail.saturating_mul(status.f_frsize))
    }

    fn branch(&self) -> PathBuf {
        self.references().join(&self.revision)
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }
}

pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Lists all but the folders below `folder`, by their names in it. It follows no links.
pub(crate) fn files_under(folder: &Path) -> Vec<String> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Vec::new();
    };
    let mut files = Vec::new();
    for entry in entries.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            for file in files_under(&entry.path()) {
                files.push(format!("{name}/{file}"));
            }
        } else {
            files.push(name);
        }
    }
    files.sort();
    files
}

fn try_lock(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        // The file systems of some clusters have no locks.
        Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
