//! Reads rows straight from a checkpoint's files.
//!
//! The kernel is asked to prefetch a whole batch of rows before the first is read, so the disk
//! works on them all at once. A thread reads ahead, but whoever needs a batch that the thread has
//! not begun reads that batch itself.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::{io, thread};

use reflexd_checkpoint::Tensor;
use reflexd_compute::ComputeError;

use super::fingerprint::Fingerprint;
use super::options::TableOptions;
use crate::error::LoadError;

/// While one table's rows are read, the disk is already at work on this many more tables.
const TABLES_AHEAD: usize = 4;

/// Rows that are closer than this are prefetched as one range.
const PAGE_BYTES: usize = 4096;

pub(super) struct Reader {
    tables: Arc<[FileTable]>,
    options: TableOptions,
    /// The queue of the thread that reads ahead. It holds fetches weakly, so that the thread gives
    /// up on one that nobody wants any more.
    read_ahead: Option<mpsc::Sender<Weak<Fetch>>>,
}

struct FileTable {
    tensor: Tensor,
    fingerprint: Fingerprint,
}

/// The reading of some keys' rows, as one batch for each table.
pub(super) struct Fetch {
    tables: Arc<[FileTable]>,
    options: TableOptions,
    /// The keys are in ascending order.
    keys: Vec<u32>,
    batches: Vec<Batch>,
    /// For each key, the reason why one of its rows is zeros, if one is.
    failures: Vec<OnceLock<String>>,
}

#[derive(Default)]
struct Batch {
    /// Whether the kernel has been asked to prefetch these rows.
    is_prefetched: AtomicBool,
    bytes: OnceLock<Vec<u8>>,
}

impl Reader {
    pub(super) fn open(tensors: &[Tensor], options: TableOptions) -> Result<Self, LoadError> {
        let mut tables = Vec::new();
        for tensor in tensors {
            tensor.expect_scattered_reads();
            check_readable(tensor)?;
            tables.push(FileTable {
                tensor: tensor.clone(),
                fingerprint: Fingerprint::of(tensor),
            });
        }

        let read_ahead = if options.prefetch {
            Some(spawn_read_ahead().map_err(ComputeError::Thread)?)
        } else {
            None
        };
        Ok(Self {
            tables: tables.into(),
            options,
            read_ahead,
        })
    }

    /// Starts to fetch the rows of `keys`, which must be in ascending order.
    pub(super) fn start(&self, keys: Vec<u32>) -> Arc<Fetch> {
        let fetch = Arc::new(Fetch {
            tables: Arc::clone(&self.tables),
            options: self.options,
            batches: self.tables.iter().map(|_| Batch::default()).collect(),
            failures: vec![OnceLock::new(); keys.len()],
            keys,
        });
        if let Some(queue) = &self.read_ahead {
            // If the thread is gone, the rows are still read by whoever waits for them.
            queue.send(Arc::downgrade(&fetch)).ok();
        }
        fetch
    }
}

/// Reads a table's first and last rows, so that a bad file fails at loading and not in a request.
fn check_readable(tensor: &Tensor) -> Result<(), LoadError> {
    let mut values = vec![0.0; tensor.shape[1]];
    tensor.read(0, &mut values)?;
    tensor.read(tensor.shape[0] - 1, &mut values)?;
    Ok(())
}

fn spawn_read_ahead() -> io::Result<mpsc::Sender<Weak<Fetch>>> {
    let (sender, queue) = mpsc::channel();
    let builder = thread::Builder::new().name("tables".into());
    builder.spawn(move || {
        for fetch in queue {
            read_while_wanted(&fetch);
        }
    })?;
    Ok(sender)
}

fn read_while_wanted(fetch: &Weak<Fetch>) {
    let mut table = 0;
    while let Some(fetch) = fetch.upgrade()
        && table < fetch.batches.len()
    {
        fetch.wait(table);
        table += 1;
    }
}

impl Fetch {
    pub(super) fn has_arrived(&self, table: usize) -> bool {
        self.batches[table].bytes.get().is_some()
    }

    /// Returns a table's rows, one for each key. Reads them unless another thread has begun to.
    pub(super) fn wait(&self, table: usize) -> &[u8] {
        self.batches[table].bytes.get_or_init(|| {
            self.prefetch_from(table);
            thread::sleep(self.options.read_delay);
            self.read(&self.tables[table])
        })
    }

    /// The reason why the key at `index` got zeros for one of the rows that have been read so far.
    pub(super) fn failure(&self, index: usize) -> Option<&str> {
        self.failures[index].get().map(String::as_str)
    }

    /// Asks the kernel for the rows of one table, and for those of the next few.
    fn prefetch_from(&self, first: usize) {
        let ahead = if self.options.prefetch {
            TABLES_AHEAD
        } else {
            0
        };
        let end = self.tables.len().min(first + 1 + ahead);

        for table in first..end {
            if self.batches[table].is_prefetched.swap(true, Relaxed) {
                continue;
            }
            let tensor = &self.tables[table].tensor;
            for rows in coalesce(&self.keys, PAGE_BYTES / tensor.row_bytes()) {
                tensor.prefetch(rows);
            }
        }
    }

    fn read(&self, table: &FileTable) -> Vec<u8> {
        let tensor = &table.tensor;
        let name = &tensor.name;
        let mut bytes = vec![0; self.keys.len() * tensor.row_bytes()];

        for (index, row) in bytes.chunks_mut(tensor.row_bytes()).enumerate() {
            let key = self.keys[index];
            if let Err(problem) = tensor.read_bytes(key as usize, row) {
                // The step goes on for its other requests, and the pages that they may come to
                // share must stay finite.
                row.fill(0);
                self.failures[index]
                    .get_or_init(|| format!("row {key} of the table {name} {problem}"));
            }
        }

        // The check follows the reads, since a write could slip in after an earlier check.
        if table.fingerprint.has_changed(tensor) {
            bytes.fill(0);
            let reason = format!("the file of the table {name} has been overwritten; restart");
            for failure in &self.failures {
                failure.get_or_init(|| reason.clone());
            }
        }
        bytes
    }
}

/// Joins ascending keys into ranges, across gaps of up to `max_gap` keys.
fn coalesce(keys: &[u32], max_gap: usize) -> impl Iterator<Item = Range<usize>> {
    keys.chunk_by(move |a, b| (b - a) as usize <= max_gap + 1)
        .map(|run| {
            let first = run[0] as usize;
            let last = run[run.len() - 1] as usize;
            first..last + 1
        })
}

#[cfg(test)]
mod tests {
    use super::coalesce;

    #[test]
    fn keys_that_are_close_make_one_range() {
        let ranges: Vec<_> = coalesce(&[0, 1, 4, 8, 20], 2).collect();
        assert_eq!(ranges, [0..5, 8..9, 20..21]);
    }
}
