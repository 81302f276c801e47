//! The folder of blocks. Each is a file that appears whole and never changes, so processes share it without locks.

mod digests;
pub mod entry;
mod survey;

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use reflexd_engine::{Block, Catalog, Key, Loans};
use rustix::io::Errno;
use tracing::warn;

pub use self::digests::Digests;
pub use self::survey::Summary;
use crate::lock;

/// By default the cache takes this fraction of the room that others leave on its disk, up to so many bytes.
const DEFAULT_SHARE: u64 = 10;
const DEFAULT_MOST_BYTES: u64 = 64 << 30;

const FILE_SYSTEM_BLOCK: u64 = 4096;

const HOUR_MICROSECONDS: u64 = 3_600_000_000;

/// After a failed write, none is tried for this long.
const PAUSE: Duration = Duration::from_secs(10);

/// Ends the name of a file that is being written.
const PARTIAL: &str = ".partial";

pub struct Disk {
    folder: PathBuf,
    fixed_limit: Option<u64>,
    /// Never held while the disk is waited for, since the scheduler reads it.
    catalog: Mutex<Catalog<()>>,
    /// Held while the files and the catalog disagree.
    changes: Mutex<()>,
    state: Mutex<State>,
    write_warning: Once,
    read_warning: Once,
}

#[derive(PartialEq, Eq)]
pub(crate) enum Unread {
    /// The process is short of something, and the file may be sound.
    ForNow,
    ForGood,
}

struct State {
    limit: u64,
    next_survey: Instant,
    paused_until: Instant,
}

fn shard_of(parent: Key) -> u8 {
    parent.0.to_be_bytes()[0]
}

fn size_on_disk(len: u64) -> u64 {
    len.checked_next_multiple_of(FILE_SYSTEM_BLOCK)
        .unwrap_or(len)
}

fn microseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_micros() as u64)
}

fn new_partial(shard: &Path) -> PathBuf {
    shard.join(format!("{:016x}{PARTIAL}", fastrand::u64(..)))
}

fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

impl Disk {
    /// Reads what is there, which may be nothing.
    pub fn open(folder: PathBuf, fixed_limit: Option<u64>) -> Self {
        let disk = Self {
            folder,
            fixed_limit,
            catalog: Mutex::new(Catalog::rooted()),
            changes: Mutex::default(),
            state: Mutex::new(State {
                limit: 0,
                next_survey: Instant::now(),
                paused_until: Instant::now(),
            }),
            write_warning: Once::new(),
            read_warning: Once::new(),
        };
        disk.survey();
        disk
    }

    /// Creates the folder, and brings it within its limit.
    pub fn prepare(&self) {
        create_folder(&self.folder).unwrap_or_else(|error| self.give_up_for_now(&error));
        self.trim(self.limit());
    }

    /// Writes a file, and removes it.
    pub fn try_writing(&self) -> io::Result<()> {
        let (shard, block) = (self.shard(0), Block::FIRST);
        let partial = new_partial(&shard);
        create_folder(&shard)
            .and_then(|()| entry::write(&partial, &block, &[]))
            .and(fs::remove_file(&partial))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn limit(&self) -> u64 {
        lock(&self.state).limit
    }

    pub(crate) fn bytes(&self) -> u64 {
        lock(&self.catalog).bytes()
    }

    fn limit_now(&self) -> u64 {
        self.fixed_limit.unwrap_or_else(|| {
            let room = self
                .folder
                .ancestors()
                .find_map(|path| rustix::fs::statvfs(path.join(".")).ok());
            let free = room.map_or(0, |room| room.f_bavail.saturating_mul(room.f_frsize));
            (free.saturating_add(lock(&self.catalog).bytes()) / DEFAULT_SHARE)
                .min(DEFAULT_MOST_BYTES)
        })
    }

    fn shard(&self, shard: u8) -> PathBuf {
        self.folder.join(format!("{shard:02x}"))
    }

    fn path(&self, block: &Block) -> PathBuf {
        self.shard(shard_of(block.parent)).join(entry::name(block))
    }

    pub(crate) fn has(&self, block: &Block) -> bool {
        lock(&self.catalog).get(block).is_some()
    }

    pub(crate) fn states_after(&self, parent: Key) -> Vec<Block> {
        lock(&self.catalog)
            .range(Block::states_after(parent))
            .collect()
    }

    pub(crate) fn is_writable(&self) -> bool {
        lock(&self.state).paused_until <= Instant::now()
    }

    /// Whether a block should be written. If it is here already, this counts as its use.
    pub(crate) fn wants(&self, block: &Block) -> bool {
        if lock(&self.state).next_survey <= Instant::now() {
            self.survey();
        }
        let (now, mut catalog) = (SystemTime::now(), lock(&self.catalog));
        let last_used = catalog.touch(block, microseconds(now));
        let (is_leaf, is_orphan) = (catalog.is_leaf(block), catalog.is_orphan(block));
        drop(catalog);
        // A file's time tells other processes, and the next run. Those at the ends of prefixes are compared first,
        // so for the others once an hour is enough.
        let is_due = |last_used: u64| {
            is_leaf || last_used / HOUR_MICROSECONDS != microseconds(now) / HOUR_MICROSECONDS
        };
        let is_gone = || {
            let touched = entry::open(&self.path(block)).and_then(|file| file.set_modified(now));
            touched.is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        last_used.is_none_or(|last_used| is_due(last_used) && is_gone())
            && !is_orphan
            && self.is_writable()
    }

    pub(crate) fn write(&self, block: Block, bytes: &[u8]) {
        let (shard, path) = (self.shard(shard_of(block.parent)), self.path(&block));
        let partial = new_partial(&shard);
        let written = create_folder(&shard)
            .and_then(|()| entry::write(&partial, &block, bytes))
            .and_then(|()| {
                let _changing = lock(&self.changes);
                fs::rename(&partial, path)?;
                let size = size_on_disk((entry::HEADER_BYTES + bytes.len()) as u64);
                lock(&self.catalog).insert(block, (), size, microseconds(SystemTime::now()));
                Ok(())
            });
        // A file that is not found has been cleared away under it.
        if let Some(error) = written
            .err()
            .filter(|error| error.kind() != ErrorKind::NotFound)
        {
            fs::remove_file(partial).ok();
            self.give_up_for_now(&error);
        }
    }

    /// Whether trimming it would lose something recent.
    pub(crate) fn is_crowded(&self) -> bool {
        let recent = microseconds(SystemTime::now() - Loans::RECENT);
        self.next_to_go(self.limit())
            .is_some_and(|(used, _)| used > recent)
    }

    fn next_to_go(&self, limit: u64) -> Option<(u64, Block)> {
        Some(lock(&self.catalog))
            .filter(|catalog| catalog.bytes() > limit)?
            .oldest()
    }

    fn give_up_for_now(&self, error: &io::Error) {
        self.write_warning.call_once(|| {
            warn!(
                "the disk cache cannot write to {}, so it may miss: {error}; check --state-dir or --cache-dir",
                self.folder.display()
            )
        });
        lock(&self.state).paused_until = Instant::now() + PAUSE;
        if matches!(
            error.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded
        ) {
            // The ledger shares this disk, and old entries should not keep new ones out for ever.
            let bytes = lock(&self.catalog).bytes();
            self.trim(bytes - bytes / DEFAULT_SHARE);
        }
    }

    pub(crate) fn trim(&self, limit: u64) {
        self.discard_each(|| self.next_to_go(limit));
    }

    /// Removes what has been unused for so long. A page counts as used whenever one that follows it is.
    pub fn expire(&self, life: Duration) {
        self.survey();
        let cutoff = SystemTime::now().checked_sub(life).map_or(0, microseconds);
        self.discard_each(|| {
            lock(&self.catalog)
                .oldest()
                .filter(|&(used, _)| used < cutoff)
        });
    }

    /// A block that another process has used meanwhile gets that time instead.
    fn discard_each(&self, next: impl Fn() -> Option<(u64, Block)>) {
        while let Some((used, block)) = next() {
            match fs::symlink_metadata(self.path(&block))
                .and_then(|status| status.modified())
                .map(microseconds)
            {
                Ok(elsewhere) if elsewhere > used => {
                    _ = lock(&self.catalog).touch(&block, elsewhere)
                }
                _ => self.discard(&block),
            }
        }
    }

    pub(crate) fn discard(&self, block: &Block) {
        let _changing = lock(&self.changes);
        fs::remove_file(self.path(block)).ok();
        lock(&self.catalog).remove(block);
    }

    pub(crate) fn read(&self, block: &Block, bytes: &mut [u8]) -> Result<(), Unread> {
        let path = self.path(block);
        entry::read(&path, block, bytes).map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Unread::ForNow,
            Some(Errno::NOENT) => Unread::ForGood,
            _ => {
                self.read_warning
                    .call_once(|| warn!("the disk cache is dropping {}: {error}", path.display()));
                Unread::ForGood
            }
        })
    }
}
