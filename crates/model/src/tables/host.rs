//! Tables that are off the device, in host memory or in files, and the sets of their rows that a
//! back end is handed.

use std::sync::Arc;
use std::time::Duration;

use reflexd_checkpoint::Tensor;
use reflexd_compute::{HostRows, WeightFormat};

use super::file::{Fetch, Reader};
use super::metrics::TableMetrics;
use super::options::{Placement, TableOptions};
use crate::error::LoadError;

pub(super) struct HostTables {
    shared: Arc<Shared>,
    /// There is a reader if the tables stay in their files.
    reader: Option<Reader>,
}

/// What every set of rows needs to know of the tables.
struct Shared {
    tensors: Vec<Tensor>,
    /// The bytes of each whole table. This is empty if the tables stay in their files.
    resident: Vec<Vec<u8>>,
    metrics: Arc<TableMetrics>,
}

/// The rows of some keys, in every table. Rows from files may still be on their way.
pub(super) struct RowSet {
    shared: Arc<Shared>,
    /// The keys are distinct, and in ascending order.
    keys: Vec<u32>,
    /// Where each key's rows arrive. This is empty if the tables are in memory.
    slots: Vec<FetchSlot>,
}

/// A fetch, and the index of one key among that fetch's keys.
#[derive(Clone)]
struct FetchSlot {
    fetch: Arc<Fetch>,
    index: usize,
}

pub(super) fn sorted_distinct(keys: &[u32]) -> Vec<u32> {
    let mut keys = keys.to_vec();
    keys.sort_unstable();
    keys.dedup();
    keys
}

impl HostTables {
    pub(super) fn open(
        tensors: &[Tensor],
        options: TableOptions,
        metrics: Arc<TableMetrics>,
    ) -> Result<Self, LoadError> {
        let mut reader = None;
        let mut resident = Vec::new();
        if options.placement == Placement::File {
            reader = Some(Reader::open(tensors, options)?);
        } else {
            for tensor in tensors {
                resident.push(tensor.bytes()?);
            }
        }

        let shared = Arc::new(Shared {
            tensors: tensors.to_vec(),
            resident,
            metrics,
        });
        Ok(Self { shared, reader })
    }

    /// The size of one key's rows, in all tables together.
    pub(super) fn row_bytes(&self) -> usize {
        self.shared.tensors.iter().map(Tensor::row_bytes).sum()
    }

    /// Returns a set that has the rows of `keys`, which are distinct and in ascending order.
    ///
    /// Only the rows that `prefetched` lacks are fetched. If it lacks none it is returned itself,
    /// so the set may have other keys too.
    pub(super) fn fetch(&self, keys: Vec<u32>, prefetched: Option<Arc<RowSet>>) -> Arc<RowSet> {
        // A set with a failure is not used again, since the read that failed may succeed now.
        let prefetched = prefetched.filter(|rows| rows.failures().next().is_none());
        if let Some(rows) = &prefetched
            && keys.iter().all(|key| rows.keys.binary_search(key).is_ok())
        {
            return Arc::clone(rows);
        }

        let slots = match &self.reader {
            Some(reader) => read_missing(reader, &keys, prefetched.as_deref()),
            None => Vec::new(),
        };
        Arc::new(RowSet {
            shared: Arc::clone(&self.shared),
            keys,
            slots,
        })
    }
}

/// Starts to read the rows that `prefetched` lacks, and returns a slot for each of `keys`.
fn read_missing(reader: &Reader, keys: &[u32], prefetched: Option<&RowSet>) -> Vec<FetchSlot> {
    let prefetched_slot = |key: u32| prefetched?.slot_of(key);
    let missing: Vec<u32> = keys
        .iter()
        .copied()
        .filter(|&key| prefetched_slot(key).is_none())
        .collect();
    let fetch = reader.start(missing);

    let mut slots = Vec::with_capacity(keys.len());
    let mut next_missing = 0;
    for &key in keys {
        if let Some(slot) = prefetched_slot(key) {
            slots.push(slot.clone());
        } else {
            slots.push(FetchSlot {
                fetch: Arc::clone(&fetch),
                index: next_missing,
            });
            next_missing += 1;
        }
    }
    slots
}

impl RowSet {
    /// The index of a key that is in the set.
    pub(super) fn index_of(&self, key: u32) -> u32 {
        self.keys.partition_point(|&other| other < key) as u32
    }

    /// The keys that got zeros for a row, among the rows read so far, each with the reason.
    pub(super) fn failures(&self) -> impl Iterator<Item = (u32, &str)> {
        let slots = self.keys.iter().zip(&self.slots);
        slots.filter_map(|(&key, slot)| {
            let reason = slot.fetch.failure(slot.index)?;
            Some((key, reason))
        })
    }

    fn slot_of(&self, key: u32) -> Option<&FetchSlot> {
        let index = self.keys.binary_search(&key).ok()?;
        self.slots.get(index)
    }
}

impl HostRows for RowSet {
    fn count(&self) -> usize {
        self.keys.len()
    }

    fn has_arrived(&self, table: usize) -> bool {
        self.slots.iter().all(|slot| slot.fetch.has_arrived(table))
    }

    fn wait(&self, table: usize) -> (WeightFormat, Vec<&[u8]>) {
        let tensor = &self.shared.tensors[table];
        let row_bytes = tensor.row_bytes();
        let row_range = |index: usize| index * row_bytes..(index + 1) * row_bytes;

        let mut rows = Vec::with_capacity(self.keys.len());
        if let Some(whole_table) = self.shared.resident.get(table) {
            for &key in &self.keys {
                rows.push(&whole_table[row_range(key as usize)]);
            }
        } else {
            for slot in &self.slots {
                let batch = slot.fetch.wait(table);
                rows.push(&batch[row_range(slot.index)]);
            }
        }
        (tensor.format, rows)
    }

    fn note_stall(&self, time: Duration) {
        self.shared.metrics.add_stall(time);
    }
}
