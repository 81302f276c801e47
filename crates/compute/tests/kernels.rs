//! Every CPU kernel against the reference, on odd shapes and extreme values, with each instruction set.

use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;

use fastrand::Rng;
use reflexd_compute::WeightFormat::{Bf16, F16, F32, Q4_0, Q8_0};
use reflexd_compute::{
    Backend, Batch, Cpu, HeadNorms, Heads, InstructionSet, MatrixSource, Norm, PAGE_TOKENS, Reference, WeightFormat,
};

const FORMATS: [WeightFormat; 5] = [F32, F16, Bf16, Q8_0, Q4_0];

#[derive(Clone)]
struct Grid(Vec<Vec<f32>>);

impl Grid {
    fn from_fn(rows: usize, columns: usize, mut value: impl FnMut(usize, usize) -> f32) -> Self {
        Self((0..rows).map(|row| (0..columns).map(|column| value(row, column)).collect()).collect())
    }

    fn random(seed: u64, rows: usize, columns: usize, scale: f32) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self::from_fn(rows, columns, |_, _| (2.0 * rng.f32() - 1.0) * scale)
    }

    fn part(&self, rows: Range<usize>) -> Self {
        Self(self.0[rows].to_vec())
    }

    fn upload<B: Backend>(&self, backend: &mut B) -> B::Buffer {
        let table = backend.load_matrix(self, F32).unwrap();
        let mut buffer = backend.buffer(self.rows(), self.columns()).unwrap();
        backend.embed(&table, &(0..self.rows() as u32).collect::<Vec<_>>(), &mut buffer);
        buffer
    }

    /// The rows that `operation` writes into a new buffer.
    fn output<B: Backend>(
        backend: &mut B,
        rows: usize,
        width: usize,
        operation: impl FnOnce(&mut B, &mut B::Buffer),
    ) -> Self {
        let mut out = backend.buffer(rows, width).unwrap();
        operation(backend, &mut out);
        Self((0..rows).map(|row| backend.read(&out, row).unwrap().to_vec()).collect())
    }

    fn bits(&self) -> Vec<u32> {
        self.0.iter().flatten().map(|value| value.to_bits()).collect()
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
        out.chunks_mut(self.columns()).zip(&self.0[first_row..]).for_each(|(out, row)| out.copy_from_slice(row));
        Ok(())
    }
}

fn cpus(threads: usize) -> [Cpu; 2] {
    [InstructionSet::best(), InstructionSet::PORTABLE]
        .map(|isa| Cpu::new(NonZeroUsize::new(threads).unwrap(), isa).unwrap())
}

/// The tolerance is relative to the largest magnitude in each expected row.
#[track_caller]
fn assert_close(actual: &Grid, expected: &Grid, tolerance: f32) {
    assert_eq!((actual.rows(), actual.columns()), (expected.rows(), expected.columns()));
    for (row, (actual, expected)) in actual.0.iter().zip(&expected.0).enumerate() {
        let allowed = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        assert!(allowed.is_finite());
        for (column, (actual, expected)) in actual.iter().zip(expected).enumerate() {
            assert!((actual - expected).abs() <= allowed, "[{row}][{column}] is {actual}, not {expected}");
        }
    }
}

/// Calls a function of a back end on the reference and on each CPU, and compares the results.
macro_rules! assert_like_reference {
    ($tolerance:expr, $function:ident($($argument:expr),*)) => {
        let expected = $function(&mut Reference, $($argument),*);
        for mut cpu in cpus(3) {
            assert_close(&$function(&mut cpu, $($argument),*), &expected, $tolerance);
        }
    };
}

fn norm<B: Backend>(backend: &mut B, seed: u64, width: usize) -> Norm<B::Vector> {
    Norm { gain: backend.load_vector(&Grid::random(seed, 1, width, 2.0).0[0]).unwrap(), epsilon: 1e-5 }
}

fn embed<B: Backend>(backend: &mut B, table: &Grid, format: WeightFormat, rows: &[u32]) -> Grid {
    let matrix = backend.load_matrix(table, format).unwrap();
    Grid::output(backend, rows.len(), table.columns(), |backend, out| backend.embed(&matrix, rows, out))
}

fn gather<B: Backend>(backend: &mut B, x: &Grid, rows: &[u32]) -> Grid {
    let buffer = x.upload(backend);
    Grid::output(backend, rows.len(), x.columns(), |backend, out| backend.gather(&buffer, rows, out))
}

fn matmul<B: Backend>(backend: &mut B, x: &Grid, weights: &Grid, format: WeightFormat, bias: Option<&[f32]>) -> Grid {
    let (input, matrix) = (x.upload(backend), backend.load_matrix(weights, format).unwrap());
    let bias = bias.map(|bias| backend.load_vector(bias).unwrap());
    Grid::output(backend, x.rows(), weights.rows(), |backend, out| backend.matmul(&input, &matrix, bias.as_ref(), out))
}

/// Adds `delta` twice, so that the result also shows whether the residual was updated.
fn add_norm<B: Backend>(backend: &mut B, x: &Grid, delta: Option<&Grid>) -> Grid {
    let (mut residual, delta) = (x.upload(backend), delta.map(|delta| delta.upload(backend)));
    let norm = norm(backend, 1, x.columns());
    Grid::output(backend, x.rows(), x.columns(), |backend, out| {
        (0..2).for_each(|_| backend.add_norm(&mut residual, delta.as_ref(), &norm, out));
    })
}

fn gated_silu<B: Backend>(backend: &mut B, gate_up: &Grid) -> Grid {
    let input = gate_up.upload(backend);
    Grid::output(backend, gate_up.rows(), gate_up.columns() / 2, |backend, out| backend.gated_silu(&input, out))
}

/// Runs two sequences with the same activations through the second of two layers, `chunk` tokens at a time, on
/// scattered pages. Returns the first sequence's outputs, having checked that the second one's are the same.
fn attend<B: Backend>(backend: &mut B, qkv: &Grid, heads: Heads, normed: bool, chunk: usize) -> Grid {
    let count = qkv.rows().div_ceil(PAGE_TOKENS) as u32;
    let mut spare_page = 2 * count;
    let mut tables: [Vec<u32>; 2] =
        [(0..count).rev().map(|page| 2 * page).collect(), (0..count).map(|page| 2 * page + 1).collect()];
    let mut pool =
        backend.kv_pool(&[Heads { query: 1, kv: 1, size: 6, window: None }, heads], 2 * count as usize + 1).unwrap();
    let frequencies: Vec<f32> = (0..heads.size / 2).map(|index| 0.8_f32.powi(index as i32)).collect();
    let frequencies = backend.load_vector(&frequencies).unwrap();
    let norms = normed.then(|| HeadNorms { query: norm(backend, 2, heads.size), key: norm(backend, 3, heads.size) });
    let mut outputs = Vec::new();
    for first in (0..qkv.rows()).step_by(chunk) {
        let positions = first..qkv.rows().min(first + chunk);
        let mut batch = Batch::default();
        tables.iter().for_each(|table| batch.push(positions.clone(), table.iter().copied()));
        let mut input = Grid([qkv.part(positions.clone()).0, qkv.part(positions.clone()).0].concat()).upload(backend);
        let mut rotations = backend.buffer(batch.rows(), heads.size).unwrap();
        backend.rotations(&batch, &frequencies, &mut rotations);
        backend.rotate_and_store(&batch, &mut input, norms.as_ref(), &rotations, &mut pool, 1);
        let both = Grid::output(backend, batch.rows(), heads.query_width(), |backend, out| {
            backend.attend(&batch, &input, &pool, 1, out);
        });
        assert_eq!(both.part(0..positions.len()).bits(), both.part(positions.len()..batch.rows()).bits());
        outputs.extend(both.part(0..positions.len()).0);
        // The second sequence goes on from a copy of its first page.
        backend.copy_page(&mut pool, tables[1][0], spare_page);
        std::mem::swap(&mut tables[1][0], &mut spare_page);
    }
    Grid(outputs)
}

#[test]
fn lookups_return_the_rounded_weights_exactly() {
    let table = Grid::random(1, 37, 71, 3.0);
    let rows = [36, 0, 17, 17, 8, 31, 15, 16, 32, 7];
    for format in FORMATS {
        assert_like_reference!(0.0, embed(&table, format, &rows));
    }
    assert_like_reference!(0.0, gather(&table, &rows));
}

#[test]
fn quantizing_keeps_values_on_its_grid_and_rounds_to_the_nearest_level() {
    let on_grid = |level: fn(f32) -> f32| Grid::from_fn(1, 32, |_, column| 0.25 * level(column as f32));
    let bytes = on_grid(|column| 8.0 * column - 127.0);
    assert_eq!(embed(&mut Reference, &bytes, Q8_0, &[0]).0, bytes.0);
    // With 8 as the extreme the scale is negative, and -8 is the level that does not exist.
    let between_levels = on_grid(|column| if column == 0.0 { 8.0 } else { column % 15.0 - 7.6 });
    let nearest = on_grid(|column| if column == 0.0 { 8.0 } else { (column % 15.0 - 8.0).max(-7.0) });
    assert_eq!(embed(&mut Reference, &between_levels, Q4_0, &[0]).0, nearest.0);
}

#[test]
fn matmul_matches_on_odd_shapes() {
    let shapes = [(1, 9, 1), (2, 17, 31), (3, 16, 32), (4, 33, 33), (5, 47, 100), (6, 130, 65), (19, 301, 577)];
    for (format, (tokens, outputs, columns)) in
        FORMATS.into_iter().flat_map(|format| shapes.map(|shape| (format, shape)))
    {
        let (x, weights) = (Grid::random(1, tokens, columns, 4.0), Grid::random(2, outputs, columns, 0.5));
        let bias = Grid::random(3, 1, outputs, 1.0);
        assert_like_reference!(1e-4, matmul(&x, &weights, format, (tokens % 2 == 1).then_some(&bias.0[0])));
    }
}

#[test]
fn matmul_neither_saturates_nor_underflows() {
    // Every product has the largest magnitude and, in the first rows, the same sign.
    let sign = |row: usize, column: usize| if column.is_multiple_of(row + 1) { -1.0 } else { 1.0 };
    for format in FORMATS {
        for (weight, activation) in [(60_000.0, 1e25), (1.0, 1.0), (1e-5, 1e-20), (0.0, 1.0), (1.0, 0.0)] {
            let weights = Grid::from_fn(18, 2048, |row, column| weight * sign(row, column));
            let x = Grid::from_fn(7, 2048, |row, column| activation * sign(row, column));
            assert_like_reference!(1e-4, matmul(&x, &weights, format, None));
        }
    }
}

#[test]
fn matmul_keeps_a_nan_visible_and_in_its_own_row() {
    let mut x = Grid::random(1, 3, 40, 1.0);
    x.0[1][35] = f32::NAN;
    for (format, mut cpu) in FORMATS.into_iter().flat_map(|format| cpus(1).map(|cpu| (format, cpu))) {
        let out = matmul(&mut cpu, &x, &Grid::random(2, 20, 40, 1.0), format, None);
        assert!(out.0.iter().enumerate().all(|(row, values)| values.iter().all(|value| value.is_nan() == (row == 1))));
    }
}

#[test]
fn matmul_has_the_same_bits_for_any_batch_and_thread_count() {
    let (x, weights) = (Grid::random(1, 20, 200, 4.0), Grid::random(2, 150, 200, 0.5));
    for format in FORMATS {
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(5)) {
            let whole = matmul(&mut one, &x, &weights, format, None);
            for rows in (1..=7).map(|len| len..2 * len) {
                assert_eq!(
                    matmul(&mut many, &x.part(rows.clone()), &weights, format, None).bits(),
                    whole.part(rows).bits()
                );
            }
        }
    }
}

#[test]
fn add_norm_matches_on_odd_shapes_and_extreme_values() {
    for (rows, width, scale) in [(1, 1, 1.0), (3, 7, 1e-25), (19, 577, 1.0), (2, 64, 1e16), (2, 33, 0.0)] {
        let (x, delta) = (Grid::random(1, rows, width, scale), Grid::random(2, rows, width, scale));
        assert_like_reference!(1e-5, add_norm(&x, Some(&delta)));
        assert_like_reference!(1e-5, add_norm(&x, None));
    }
}

#[test]
fn gated_silu_matches_on_odd_shapes_and_extreme_values() {
    for (rows, width, scale) in [(1, 1, 1.0), (3, 13, 1e-15), (19, 1537, 8.0), (2, 64, 200.0), (2, 70, 1e15)] {
        assert_like_reference!(1e-6, gated_silu(&Grid::random(1, rows, 2 * width, scale)));
    }
}

/// Group sizes from 1 to 7, head sizes that need padding, and windows shorter and longer than a segment.
const ATTENTION_SHAPES: [Heads; 6] = [
    Heads { query: 2, kv: 2, size: 2, window: None },
    Heads { query: 4, kv: 2, size: 18, window: Some(1) },
    Heads { query: 3, kv: 1, size: 64, window: None },
    Heads { query: 4, kv: 1, size: 34, window: Some(45) },
    Heads { query: 5, kv: 1, size: 8, window: Some(270) },
    Heads { query: 7, kv: 1, size: 16, window: None },
];

#[test]
fn attention_matches_on_odd_shapes() {
    for (index, heads) in ATTENTION_SHAPES.into_iter().enumerate() {
        let qkv = Grid::random(1, 531, heads.qkv_width(), 2.0);
        // A normalized key may round to the neighbouring 16-bit value, which moves its score.
        let (normed, tolerance) = if index % 2 == 1 { (true, 5e-3) } else { (false, 2e-5) };
        assert_like_reference!(tolerance, attend(&qkv, heads, normed, 101));
    }
}

#[test]
fn attention_survives_values_beyond_and_below_sixteen_bits() {
    let heads = Heads { query: 2, kv: 1, size: 128, window: None };
    // At 30, scores are hundreds apart, far beyond what `exp` can take unshifted.
    for scale in [1e6, 30.0, 1e-6, 0.0] {
        assert_like_reference!(1e-3, attend(&Grid::random(2, 270, heads.qkv_width(), scale), heads, false, 67));
    }
}

#[test]
fn attention_ignores_a_nan_at_a_later_position() {
    let heads = ATTENTION_SHAPES[2];
    let mut qkv = Grid::random(1, 21, heads.qkv_width(), 2.0);
    for mut cpu in cpus(1) {
        let alone = attend(&mut cpu, &qkv.part(0..20), heads, false, 20);
        qkv.0[20].fill(f32::NAN);
        assert_eq!(attend(&mut cpu, &qkv, heads, false, 21).part(0..20).bits(), alone.bits());
    }
}

#[test]
fn attention_has_the_same_bits_for_any_chunking_and_thread_count() {
    for heads in ATTENTION_SHAPES {
        let qkv = Grid::random(3, 560, heads.qkv_width(), 2.0);
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(4)) {
            let whole = attend(&mut one, &qkv, heads, true, 560).bits();
            for chunk in [1, 5, 77] {
                assert!(attend(&mut many, &qkv, heads, true, chunk).bits() == whole, "{heads:?} in chunks of {chunk}");
            }
        }
    }
}
