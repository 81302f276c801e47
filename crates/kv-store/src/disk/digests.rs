//! The hashes of a model's files. They are remembered on disk, so that each file is read once and
//! not at every start.

use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use blake3::Hash;

use super::layout::{DIGESTS_FOLDER, create_private_file, create_private_folder};

const READ_BYTES: usize = 1 << 20;

/// The hash of a file that has changed more recently than this is not remembered. The file could
/// change again within one tick of its file system's clock, and its times would not show it.
const MIN_AGE: Duration = Duration::from_secs(3);

pub struct Digests {
    folder: PathBuf,
}

impl Digests {
    /// The hashes are remembered in a subfolder of `parent`.
    pub fn new(parent: &Path) -> Self {
        Self {
            folder: parent.join(DIGESTS_FOLDER),
        }
    }

    /// Returns the BLAKE3 hash of a file's contents.
    pub fn hash_file(&self, file: &File) -> io::Result<Hash> {
        let metadata = file.metadata()?;
        if !is_old_enough(&metadata) {
            return hash_contents(file);
        }

        let memo_path = self.memo_path(&metadata);
        if let Ok(hex) = fs::read(&memo_path)
            && let Ok(digest) = Hash::from_hex(hex)
        {
            return Ok(digest);
        }

        let digest = hash_contents(file)?;
        // A failure to remember it costs only time.
        self.remember(&memo_path, digest).ok();
        Ok(digest)
    }

    /// The path depends on the file's `ctime`, which any write changes and which, unlike its
    /// `mtime`, cannot be set back.
    fn memo_path(&self, metadata: &Metadata) -> PathBuf {
        let times = [
            metadata.ctime(),
            metadata.ctime_nsec(),
            metadata.mtime(),
            metadata.mtime_nsec(),
        ];
        let identity = format!(
            "{} {} {} {times:?}",
            metadata.dev(),
            metadata.ino(),
            metadata.len()
        );
        let name = blake3::hash(identity.as_bytes()).to_hex();
        self.folder.join(name.as_str())
    }

    fn remember(&self, memo_path: &Path, digest: Hash) -> io::Result<()> {
        // A damaged memo may be in the way.
        fs::remove_file(memo_path).ok();
        create_private_folder(&self.folder)?;
        let mut memo = create_private_file(memo_path)?;
        memo.write_all(digest.to_hex().as_bytes())
    }
}

fn is_old_enough(metadata: &Metadata) -> bool {
    let since_epoch = Duration::from_secs(metadata.ctime().unsigned_abs());
    let Some(changed) = UNIX_EPOCH.checked_add(since_epoch) else {
        return false;
    };
    changed.elapsed().is_ok_and(|age| age > MIN_AGE)
}

fn hash_contents(file: &File) -> io::Result<Hash> {
    let mut hasher = blake3::Hasher::new();
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let count = file.read_at(&mut buffer, hasher.count())?;
        if count == 0 {
            return Ok(hasher.finalize());
        }
        hasher.update(&buffer[..count]);
    }
}
