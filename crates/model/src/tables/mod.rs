//! Tables of which a step needs a few rows, known beforehand by their keys. They are on the device, in host memory or in
//! the checkpoint's files.
//!
//! What a key stands for is the executor's business, and what a row is for the architecture's.

mod file;
mod metrics;
mod rows;
mod seal;

use std::sync::Arc;
use std::time::Duration;

use reflexd_compute::{Backend, ComputeError, HostRows};

pub use self::metrics::TableMetrics;
use self::rows::{Rows, Source};
use crate::error::LoadError;
use reflexd_checkpoint::{Stacked, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Device,
    Host,
    File,
}

#[derive(Clone, Copy, Debug)]
pub struct TableOptions {
    pub placement: Placement,
    /// Without it, rows are fetched only when computing has come to them. That is for benchmarks.
    pub prefetch: bool,
    /// Added to each batch of reads from a file, to stand in for a slow disk.
    pub read_delay: Duration,
}

impl From<Placement> for TableOptions {
    fn from(placement: Placement) -> Self {
        Self {
            placement,
            prefetch: true,
            read_delay: Duration::ZERO,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct TableId(pub(crate) usize);

pub(crate) struct Tables<B: Backend> {
    place: Place<B>,
    /// For each row of the step's batch: its key on the device, and otherwise its place among the step's rows.
    order: Vec<u32>,
    pub(crate) metrics: Arc<TableMetrics>,
}

enum Place<B: Backend> {
    Device(Vec<B::Matrix>),
    Elsewhere {
        source: Source,
        prefetch: bool,
        step: Arc<Rows>,
        guess: Option<Arc<Rows>>,
    },
}

impl<B: Backend> Tables<B> {
    /// A step has up to `max_keys` keys.
    pub(crate) fn load(
        backend: &mut B,
        tensors: &[Tensor],
        options: TableOptions,
        max_keys: usize,
    ) -> Result<Self, LoadError> {
        let metrics = Arc::<TableMetrics>::default();
        let place = if options.placement == Placement::Device || tensors.is_empty() {
            let load = |tensor: &Tensor| {
                backend.load_matrix(&Stacked(vec![tensor.clone()]), tensor.format)
            };
            Place::Device(tensors.iter().map(load).collect::<Result<_, _>>()?)
        } else {
            let widths: Vec<usize> = tensors.iter().map(|tensor| tensor.shape[1]).collect();
            backend.prepare_for_host_rows(&widths, max_keys)?;
            let source = Source::open(tensors, options, Arc::clone(&metrics))?;
            Place::Elsewhere {
                step: source.rows(&[], None),
                source,
                prefetch: options.prefetch,
                guess: None,
            }
        };
        Ok(Self {
            place,
            order: Vec::new(),
            metrics,
        })
    }

    /// `keys` has one for each row of the batch. `next` are those that the step after it is likely to have.
    pub(crate) fn begin_step(&mut self, keys: &[u32], next: &[u32]) {
        self.order.clear();
        match &mut self.place {
            Place::Device(_) => self.order.extend_from_slice(keys),
            Place::Elsewhere {
                source,
                step,
                guess,
                ..
            } => {
                *step = source.rows(keys, guess.take());
                self.order
                    .extend(keys.iter().map(|&key| step.place_of(key)));
                self.metrics.count(&self.order, source.row_bytes());
            }
        }
        self.prefetch(next);
    }

    /// Starts to fetch the rows of the next step, as far as an earlier guess has not.
    pub(crate) fn prefetch(&mut self, keys: &[u32]) {
        if let Place::Elsewhere {
            source,
            prefetch: true,
            guess,
            ..
        } = &mut self.place
            && !keys.is_empty()
        {
            *guess = Some(source.rows(keys, guess.take()));
        }
    }

    /// Lets the back end take the guessed rows on to its device.
    pub(crate) fn upload_prefetched(&self, backend: &mut B) -> Result<(), ComputeError> {
        let Place::Elsewhere {
            guess: Some(rows), ..
        } = &self.place
        else {
            return Ok(());
        };
        backend.expect_host_rows(&(Arc::clone(rows) as Arc<dyn HostRows>))
    }

    /// Gives each row of the batch its row of a table.
    pub(crate) fn look_up(&self, backend: &mut B, TableId(table): TableId, out: &mut B::Buffer) {
        match &self.place {
            Place::Device(matrices) => backend.embed(&matrices[table], &self.order, out),
            Place::Elsewhere { step, .. } => {
                backend.embed_from_host(
                    &(Arc::clone(step) as Arc<dyn HostRows>),
                    table,
                    &self.order,
                    out,
                );
            }
        }
    }

    /// Once the step has run: its keys that got zeros for a row, each with the reason.
    pub(crate) fn failures(&self) -> Vec<(u32, &str)> {
        match &self.place {
            Place::Device(_) => Vec::new(),
            Place::Elsewhere { step, .. } => step.failures().collect(),
        }
    }
}
