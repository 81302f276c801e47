//! Matrices on the host, their way to and from a back end, and their comparison.

use std::io;
use std::ops::Range;

use fastrand::Rng;
use reflexd_compute::WeightFormat::F32;
use reflexd_compute::{Backend, MatrixSource, Precision};

#[derive(Clone)]
pub(crate) struct Grid(pub(crate) Vec<Vec<f32>>);

impl Grid {
    pub(crate) fn from_fn(
        rows: usize,
        columns: usize,
        mut value: impl FnMut(usize, usize) -> f32,
    ) -> Self {
        Self(
            (0..rows)
                .map(|row| (0..columns).map(|column| value(row, column)).collect())
                .collect(),
        )
    }

    pub(crate) fn random(seed: u64, rows: usize, columns: usize, scale: f32) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self::from_fn(rows, columns, |_, _| (2.0 * rng.f32() - 1.0) * scale)
    }

    pub(crate) fn part(&self, rows: Range<usize>) -> Self {
        Self(self.0[rows].to_vec())
    }

    pub(crate) fn upload<B: Backend>(&self, backend: &mut B, precision: Precision) -> B::Buffer {
        let table = backend.load_matrix(self, F32).unwrap();
        let mut buffer = backend
            .buffer(self.rows(), self.columns(), precision)
            .unwrap();
        backend.embed(
            &table,
            &(0..self.rows() as u32).collect::<Vec<_>>(),
            &mut buffer,
        );
        buffer
    }

    /// The rows that `operation` writes into a new buffer.
    pub(crate) fn output<B: Backend>(
        backend: &mut B,
        (rows, width, precision): (usize, usize, Precision),
        operation: impl FnOnce(&mut B, &mut B::Buffer),
    ) -> Self {
        let mut out = backend.buffer(rows, width, precision).unwrap();
        operation(backend, &mut out);
        Self(
            (0..rows)
                .map(|row| backend.read(&out, row).unwrap().to_vec())
                .collect(),
        )
    }

    pub(crate) fn bits(&self) -> Vec<u32> {
        self.0
            .iter()
            .flatten()
            .map(|value| value.to_bits())
            .collect()
    }
}

impl MatrixSource for Grid {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn columns(&self) -> usize {
        self.0[0].len()
    }

    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        out.chunks_mut(self.columns())
            .zip(&self.0[first_row..])
            .for_each(|(out, row)| out.copy_from_slice(row));
        Ok(())
    }
}

/// The tolerance is relative to the largest magnitude in each expected row.
#[track_caller]
pub(crate) fn assert_close(actual: &Grid, expected: &Grid, tolerance: f32) {
    assert_eq!(
        (actual.rows(), actual.columns()),
        (expected.rows(), expected.columns())
    );
    for (row, (actual, expected)) in actual.0.iter().zip(&expected.0).enumerate() {
        let allowed = tolerance
            * expected
                .iter()
                .fold(0.0, |largest, value| value.abs().max(largest));
        assert!(allowed.is_finite());
        for (column, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            assert!(
                (actual - expected).abs() <= allowed,
                "[{row}][{column}] is {actual}, not {expected}"
            );
        }
    }
}
