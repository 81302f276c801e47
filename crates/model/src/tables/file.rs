//! Reads rows straight from a checkpoint's files.
//!
//! The kernel is told of a whole batch of rows before the first is read, so the disk works on them all at once. A thread
//! reads ahead, but whoever needs a batch that it has not begun reads that batch itself.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak, mpsc};

use reflexd_checkpoint::Tensor;
use reflexd_compute::ComputeError;

use super::TableOptions;
use super::seal::Seal;
use crate::error::LoadError;

/// While one table is read, the disk is already at work on so many more.
const TABLES_AHEAD: usize = 4;

/// Rows that are closer than this are announced as one range.
const PAGE_BYTES: usize = 4096;

pub(super) struct Reader {
    tensors: Arc<[Tensor]>,
    seals: Arc<[Seal]>,
    options: TableOptions,
    /// A fetch that nobody wants any more is not finished.
    ahead: Option<mpsc::Sender<Weak<Fetch>>>,
}

/// The rows of some keys, as one batch for each table.
pub(super) struct Fetch {
    tensors: Arc<[Tensor]>,
    seals: Arc<[Seal]>,
    options: TableOptions,
    /// Sorted.
    keys: Vec<u32>,
    batches: Vec<Batch>,
    /// For each key, why one of its rows is zeros.
    failures: Vec<OnceLock<String>>,
}

#[derive(Default)]
struct Batch {
    is_announced: OnceLock<()>,
    rows: OnceLock<Vec<u8>>,
}

impl Reader {
    pub(super) fn open(tensors: &[Tensor], options: TableOptions) -> Result<Self, LoadError> {
        for tensor in tensors {
            tensor.expect_scattered_reads();
            let mut numbers = vec![0.0; tensor.shape[1]];
            for row in [0, tensor.shape[0] - 1] {
                tensor.read(row, &mut numbers)?;
            }
        }
        let ahead = options
            .prefetch
            .then(spawn)
            .transpose()
            .map_err(ComputeError::Thread)?;
        Ok(Self {
            tensors: tensors.into(),
            seals: tensors.iter().map(Seal::of).collect(),
            options,
            ahead,
        })
    }

    pub(super) fn start(&self, keys: Vec<u32>) -> Arc<Fetch> {
        let fetch = Arc::new(Fetch {
            tensors: Arc::clone(&self.tensors),
            seals: Arc::clone(&self.seals),
            options: self.options,
            batches: self.tensors.iter().map(|_| Batch::default()).collect(),
            failures: vec![OnceLock::new(); keys.len()],
            keys,
        });
        if let Some(ahead) = &self.ahead {
            ahead.send(Arc::downgrade(&fetch)).ok();
        }
        fetch
    }
}

fn spawn() -> std::io::Result<mpsc::Sender<Weak<Fetch>>> {
    let (sender, queue) = mpsc::channel::<Weak<Fetch>>();
    let run = move || {
        for wanted in queue {
            let mut table = 0;
            while let Some(fetch) = wanted.upgrade().filter(|fetch| table < fetch.batches.len()) {
                fetch.wait(table);
                table += 1;
            }
        }
    };
    std::thread::Builder::new()
        .name("tables".into())
        .spawn(run)
        .map(|_| sender)
}

impl Fetch {
    pub(super) fn has_arrived(&self, table: usize) -> bool {
        self.batches[table].rows.get().is_some()
    }

    /// One row for each key.
    pub(super) fn wait(&self, table: usize) -> &[u8] {
        self.batches[table].rows.get_or_init(|| {
            let ahead = if self.options.prefetch {
                TABLES_AHEAD
            } else {
                0
            };
            for (batch, tensor) in self
                .batches
                .iter()
                .zip(&*self.tensors)
                .skip(table)
                .take(1 + ahead)
            {
                if batch.is_announced.set(()).is_ok() {
                    runs(&self.keys, PAGE_BYTES / tensor.row_bytes())
                        .for_each(|rows| tensor.prefetch(rows));
                }
            }
            std::thread::sleep(self.options.read_delay);
            self.read(&self.tensors[table], &self.seals[table])
        })
    }

    pub(super) fn failure(&self, place: usize) -> Option<&str> {
        self.failures[place].get().map(String::as_str)
    }

    fn read(&self, tensor: &Tensor, seal: &Seal) -> Vec<u8> {
        let mut rows = vec![0; self.keys.len() * tensor.row_bytes()];
        for ((&key, row), failure) in self
            .keys
            .iter()
            .zip(rows.chunks_mut(tensor.row_bytes()))
            .zip(&self.failures)
        {
            if let Err(problem) = tensor.read_bytes(key as usize, row) {
                // The step goes on for its other requests, and the pages that they may come to share must stay finite.
                row.fill(0);
                failure.get_or_init(|| format!("row {key} of the table {} {problem}", tensor.name));
            }
        }
        // This comes after the reading, which a write could otherwise slip in before.
        if seal.is_broken(tensor) {
            rows.fill(0);
            for failure in &self.failures {
                failure.get_or_init(|| {
                    format!(
                        "the file of the table {} has been overwritten; restart",
                        tensor.name
                    )
                });
            }
        }
        rows
    }
}

/// Joins sorted keys into ranges, across gaps of up to `gap` keys.
fn runs(keys: &[u32], gap: usize) -> impl Iterator<Item = Range<usize>> {
    let runs = keys.chunk_by(move |a, b| (b - a) as usize <= gap + 1);
    runs.map(|run| run[0] as usize..run[run.len() - 1] as usize + 1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_that_are_close_make_one_run() {
        assert!(super::runs(&[0, 1, 4, 8, 20], 2).eq([0..5, 8..9, 20..21]));
    }
}
