//! Matrices on the host, their way to and from a back end, and their comparison.

use std::io;
use std::ops::Range;

use fastrand::Rng;
use half::bf16;
use reflexd_compute::WeightFormat::F32;
use reflexd_compute::{Backend, MatrixSource, Part, Precision, WeightFormat};

/// A list of rows.
#[derive(Clone)]
pub(crate) struct Matrix(pub(crate) Vec<Vec<f32>>);

impl Matrix {
    pub(crate) fn from_fn(
        rows: usize,
        columns: usize,
        mut value: impl FnMut(usize, usize) -> f32,
    ) -> Self {
        let row = |row| (0..columns).map(|column| value(row, column)).collect();
        Self((0..rows).map(row).collect())
    }

    pub(crate) fn random(seed: u64, rows: usize, columns: usize, scale: f32) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self::from_fn(rows, columns, |_, _| (2.0 * rng.f32() - 1.0) * scale)
    }

    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        Self(self.0[rows].to_vec())
    }

    pub(crate) fn slice_columns(&self, first: usize, count: usize) -> Self {
        Self::from_fn(self.rows(), count, |row, column| {
            self.0[row][first + column]
        })
    }

    /// The same rows twice over, for two sequences with the same input.
    pub(crate) fn twice(&self) -> Self {
        Self([&self.0[..], &self.0].concat())
    }

    /// Checks that the second half of the rows has the bits of the first, and returns the first.
    #[track_caller]
    pub(crate) fn identical_half(&self) -> Self {
        let first = self.slice(0..self.rows() / 2);
        let second = self.slice(self.rows() / 2..self.rows());
        assert_eq!(first.bits(), second.bits());
        first
    }

    /// Rounds to values that bf16 holds, so that all back ends start from the same.
    pub(crate) fn rounded_to_bf16(mut self) -> Self {
        for value in self.0.iter_mut().flatten() {
            *value = bf16::from_f32(*value).to_f32();
        }
        self
    }

    pub(crate) fn upload<B: Backend>(&self, backend: &mut B, precision: Precision) -> B::Buffer {
        let table = backend.load_matrix(self, F32).unwrap();
        let mut buffer = backend
            .buffer(self.rows(), self.columns(), precision)
            .unwrap();
        let rows: Vec<u32> = (0..self.rows() as u32).collect();
        backend.embed(&table, &rows, &mut buffer);
        buffer
    }

    pub(crate) fn download<B: Backend>(backend: &mut B, buffer: &B::Buffer, rows: usize) -> Self {
        let read = |row| backend.read(buffer, row).unwrap().to_vec();
        Self((0..rows).map(read).collect())
    }

    pub(crate) fn bits(&self) -> Vec<u32> {
        self.0
            .iter()
            .flatten()
            .map(|value| value.to_bits())
            .collect()
    }
}

impl MatrixSource for Matrix {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn columns(&self) -> usize {
        self.0[0].len()
    }

    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        for (out, row) in out.chunks_mut(self.columns()).zip(&self.0[first_row..]) {
            out.copy_from_slice(row);
        }
        Ok(())
    }
}

pub(crate) fn part(source: &dyn MatrixSource, format: WeightFormat) -> Part<'_> {
    Part { source, format }
}

/// Checks that one row is all NaN, and that no other row has any.
#[track_caller]
pub(crate) fn assert_only_row_is_nan(matrix: &Matrix, nan_row: usize) {
    assert!(nan_row < matrix.rows() && matrix.columns() > 0);
    for (row, values) in matrix.0.iter().enumerate() {
        for value in values {
            assert_eq!(value.is_nan(), row == nan_row, "row {row} has {value}");
        }
    }
}

/// The tolerance is relative to the largest magnitude in each expected row.
#[track_caller]
pub(crate) fn assert_close(actual: &Matrix, expected: &Matrix, tolerance: f32) {
    assert_eq!(actual.rows(), expected.rows());
    assert!(
        expected.rows() > 0 && expected.columns() > 0,
        "there is nothing to compare"
    );
    for (row, (actual, expected)) in actual.0.iter().zip(&expected.0).enumerate() {
        assert_eq!(actual.len(), expected.len(), "the length of row {row}");
        let largest = expected
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        let allowed = tolerance * largest;
        assert!(allowed.is_finite());
        for (column, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            assert!(
                (actual - expected).abs() <= allowed,
                "[{row}][{column}] is {actual}, not {expected}"
            );
        }
    }
}
