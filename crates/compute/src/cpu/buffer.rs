//! Rows of activations.

use reflexd_quant::GROUP_WEIGHTS;

use super::memory::{Arena, Slab};
use super::workers::Workers;
use crate::error::ComputeError;

/// Row-wise work is shared out in tasks of this many rows, so a decode step does it without waking
/// anyone.
const TASK_ROWS: usize = 8;

/// Each row is padded with zeros to whole blocks, so that matrix kernels need no edge cases.
pub struct Buffer {
    values: Slab<f32>,
    rows: usize,
    width: usize,
}

impl Buffer {
    pub(super) fn new(
        arena: &mut Arena,
        max_rows: usize,
        width: usize,
    ) -> Result<Self, ComputeError> {
        Ok(Self {
            values: arena.allocate(max_rows * width.next_multiple_of(GROUP_WEIGHTS))?,
            rows: 0,
            width,
        })
    }

    pub(super) fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }

    /// The distance between the starts of two rows.
    pub(super) fn stride(&self) -> usize {
        self.width.next_multiple_of(GROUP_WEIGHTS)
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.padded()[row * self.stride()..][..self.width]
    }

    pub(super) fn padded(&self) -> &[f32] {
        &self.values[..self.rows * self.stride()]
    }

    /// Sets the number of rows and returns them with their padding, which must stay zero.
    pub(super) fn padded_mut(&mut self, rows: usize) -> &mut [f32] {
        self.rows = rows;
        let len = rows * self.stride();
        &mut self.values[..len]
    }

    /// Sets the number of rows and calls `work(index, row)` for each, in parallel.
    pub(super) fn fill(
        &mut self,
        workers: &mut Workers,
        rows: usize,
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let width = self.width;
        let stride = self.stride();
        workers.for_chunks(self.padded_mut(rows), TASK_ROWS * stride, |task, chunk| {
            for (index, row) in chunk.chunks_exact_mut(stride).enumerate() {
                work(task * TASK_ROWS + index, &mut row[..width]);
            }
        });
    }
}
