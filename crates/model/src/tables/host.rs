//! The rows of some keys, from tables that are off the device.

use std::sync::Arc;
use std::time::Duration;

use reflexd_checkpoint::Tensor;
use reflexd_compute::{HostRows, WeightFormat};

use super::file::{Fetch, Reader};
use super::{Placement, TableMetrics, TableOptions};
use crate::error::LoadError;

pub(super) struct Source {
    tables: Arc<Shared>,
    /// Present if the tables stay in their files.
    reader: Option<Reader>,
}

struct Shared {
    tensors: Vec<Tensor>,
    /// All of each table, unless they stay in their files.
    resident: Vec<Vec<u8>>,
    metrics: Arc<TableMetrics>,
}

pub(super) struct Rows {
    tables: Arc<Shared>,
    /// Sorted.
    keys: Vec<u32>,
    /// From files: for each key, the fetch that has it and its place there.
    fetched: Vec<(Arc<Fetch>, usize)>,
}

pub(super) fn distinct(keys: &[u32]) -> Vec<u32> {
    let mut keys = keys.to_vec();
    keys.sort_unstable();
    keys.dedup();
    keys
}

impl Source {
    pub(super) fn open(
        tensors: &[Tensor],
        options: TableOptions,
        metrics: Arc<TableMetrics>,
    ) -> Result<Self, LoadError> {
        let (reader, resident) = match options.placement {
            Placement::File => (Some(Reader::open(tensors, options)?), Vec::new()),
            Placement::Device | Placement::Host => (
                None,
                tensors
                    .iter()
                    .map(Tensor::bytes)
                    .collect::<Result<_, _>>()?,
            ),
        };
        Ok(Self {
            tables: Arc::new(Shared {
                tensors: tensors.to_vec(),
                resident,
                metrics,
            }),
            reader,
        })
    }

    /// For one key, in all tables together.
    pub(super) fn row_bytes(&self) -> usize {
        self.tables.tensors.iter().map(Tensor::row_bytes).sum()
    }

    /// Starts to fetch what `guess` lacks. If that is nothing, the guess itself is returned.
    pub(super) fn rows(&self, keys: &[u32], guess: Option<Arc<Rows>>) -> Arc<Rows> {
        // A read that failed for an earlier request may succeed now.
        let (keys, guess) = (
            distinct(keys),
            guess.filter(|guess| guess.failures().next().is_none()),
        );
        let guessed = |key: &u32| {
            guess
                .as_ref()
                .and_then(|guess| Some((guess, guess.keys.binary_search(key).ok()?)))
        };
        let missing: Vec<u32> = keys
            .iter()
            .copied()
            .filter(|key| guessed(key).is_none())
            .collect();
        if let (Some(guess), []) = (&guess, &missing[..]) {
            return Arc::clone(guess);
        }
        let fetched = self.reader.as_ref().map_or_else(Vec::new, |reader| {
            let fetch = reader.start(missing.clone());
            let place = |key: &u32| match guessed(key) {
                Some((guess, place)) => guess.fetched[place].clone(),
                None => (
                    Arc::clone(&fetch),
                    missing.partition_point(|other| other < key),
                ),
            };
            keys.iter().map(place).collect()
        });
        Arc::new(Rows {
            tables: Arc::clone(&self.tables),
            keys,
            fetched,
        })
    }
}

impl Rows {
    /// The key is one of these.
    pub(super) fn place_of(&self, key: u32) -> u32 {
        self.keys.partition_point(|&other| other < key) as u32
    }

    /// Among what has been read so far.
    pub(super) fn failures(&self) -> impl Iterator<Item = (u32, &str)> {
        self.keys
            .iter()
            .zip(&self.fetched)
            .filter_map(|(&key, (fetch, place))| Some((key, fetch.failure(*place)?)))
    }
}

impl HostRows for Rows {
    fn count(&self) -> usize {
        self.keys.len()
    }

    fn has_arrived(&self, table: usize) -> bool {
        self.fetched
            .iter()
            .all(|(fetch, _)| fetch.has_arrived(table))
    }

    fn wait(&self, table: usize) -> (WeightFormat, Vec<&[u8]>) {
        let tensor = &self.tables.tensors[table];
        let row = |place: usize| place * tensor.row_bytes()..(place + 1) * tensor.row_bytes();
        let rows = match self.tables.resident.get(table) {
            Some(whole) => self
                .keys
                .iter()
                .map(|&key| &whole[row(key as usize)])
                .collect(),
            None => self
                .fetched
                .iter()
                .map(|(fetch, place)| &fetch.wait(table)[row(*place)])
                .collect(),
        };
        (tensor.format, rows)
    }

    fn note_stall(&self, time: Duration) {
        self.tables.metrics.add_stall(time);
    }
}
