//! The hashes of a model's files. They are remembered, so that each is read once and not at every start.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use blake3::Hash;

use super::{create_folder, entry};

pub(super) const FOLDER: &str = "digests";

const READ_BYTES: usize = 1 << 20;

/// A file that has just changed may change again within one tick of its file system's clock.
const SETTLED: Duration = Duration::from_secs(3);

pub struct Digests {
    folder: PathBuf,
}

impl Digests {
    pub fn kept_under(parent: &Path) -> Self {
        Self {
            folder: parent.join(FOLDER),
        }
    }

    pub fn of(&self, file: &File) -> io::Result<Hash> {
        let memo = self.memo_of(file)?;
        if let Some(known) = memo
            .as_ref()
            .and_then(|path| Hash::from_hex(fs::read(path).ok()?).ok())
        {
            return Ok(known);
        }
        let (mut hasher, mut buffer) = (blake3::Hasher::new(), vec![0; READ_BYTES]);
        while let count @ 1.. = file.read_at(&mut buffer, hasher.count())? {
            hasher.update(&buffer[..count]);
        }
        let digest = hasher.finalize();
        if let Some(path) = memo {
            // Failing to remember it costs only time.
            fs::remove_file(&path).ok();
            let created = create_folder(&self.folder).and_then(|()| entry::create_private(&path));
            created
                .and_then(|mut memo| memo.write_all(digest.to_hex().as_bytes()))
                .ok();
        }
        Ok(digest)
    }

    /// Any write changes a file's `ctime`, which unlike its `mtime` cannot be set back.
    fn memo_of(&self, file: &File) -> io::Result<Option<PathBuf>> {
        let status = file.metadata()?;
        let changed = UNIX_EPOCH.checked_add(Duration::from_secs(status.ctime().unsigned_abs()));
        let is_settled = changed
            .and_then(|time| time.elapsed().ok())
            .is_some_and(|age| age > SETTLED);
        let times = [
            status.ctime(),
            status.ctime_nsec(),
            status.mtime(),
            status.mtime_nsec(),
        ];
        let facts = format!(
            "{} {} {} {times:?}",
            status.dev(),
            status.ino(),
            status.len()
        );
        Ok(is_settled.then(|| {
            self.folder
                .join(blake3::hash(facts.as_bytes()).to_hex().as_str())
        }))
    }
}
