//! Each operation of a back end as a function from grids to a grid.

use reflexd_compute::Precision::{Full, Half};
use reflexd_compute::{Backend, Batch, HeadNorms, Heads, MatrixSource, Norm, PAGE_TOKENS, WeightFormat};

use crate::grid::Grid;

fn norm<B: Backend>(backend: &mut B, seed: u64, width: usize) -> Norm<B::Vector> {
    Norm { gain: backend.load_vector(&Grid::random(seed, 1, width, 2.0).0[0]).unwrap(), epsilon: 1e-5 }
}

pub(crate) fn embed<B: Backend>(backend: &mut B, table: &Grid, format: WeightFormat, rows: &[u32]) -> Grid {
    let matrix = backend.load_matrix(table, format).unwrap();
    Grid::output(backend, (rows.len(), table.columns(), Full), |backend, out| backend.embed(&matrix, rows, out))
}

pub(crate) fn gather<B: Backend>(backend: &mut B, x: &Grid, rows: &[u32]) -> Grid {
    let buffer = x.upload(backend, Half);
    Grid::output(backend, (rows.len(), x.columns(), Half), |backend, out| backend.gather(&buffer, rows, out))
}

pub(crate) fn matmul<B: Backend>(
    backend: &mut B,
    x: &Grid,
    weights: &Grid,
    format: WeightFormat,
    bias: Option<&[f32]>,
) -> Grid {
    let (input, matrix) = (x.upload(backend, Half), backend.load_matrix(weights, format).unwrap());
    let bias = bias.map(|bias| backend.load_vector(bias).unwrap());
    // Both precisions get their turn.
    let precision = if weights.rows().is_multiple_of(2) { Half } else { Full };
    Grid::output(backend, (x.rows(), weights.rows(), precision), |backend, out| {
        backend.matmul(&input, &matrix, bias.as_ref(), out)
    })
}

/// Adds `delta` twice, so that the result also shows whether the residual was updated.
pub(crate) fn add_norm<B: Backend>(backend: &mut B, x: &Grid, delta: Option<&Grid>) -> Grid {
    let (mut residual, delta) = (x.upload(backend, Full), delta.map(|delta| delta.upload(backend, Half)));
    let norm = norm(backend, 1, x.columns());
    Grid::output(backend, (x.rows(), x.columns(), Half), |backend, out| {
        (0..2).for_each(|_| backend.add_norm(&mut residual, delta.as_ref(), &norm, out));
    })
}

pub(crate) fn gated_silu<B: Backend>(backend: &mut B, gate_up: &Grid) -> Grid {
    let input = gate_up.upload(backend, Half);
    Grid::output(backend, (gate_up.rows(), gate_up.columns() / 2, Half), |backend, out| backend.gated_silu(&input, out))
}

/// Runs two sequences with the same activations through the second of two layers, `chunk` tokens at a time, on
/// scattered pages. Returns the first sequence's outputs, having checked that the second one's are the same.
pub(crate) fn attend<B: Backend>(backend: &mut B, qkv: &Grid, heads: Heads, normed: bool, chunk: usize) -> Grid {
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
        let mut input =
            Grid([qkv.part(positions.clone()).0, qkv.part(positions.clone()).0].concat()).upload(backend, Full);
        let mut rotations = backend.buffer(batch.rows(), heads.size, Full).unwrap();
        backend.rotations(&batch, &frequencies, &mut rotations);
        backend.rotate_and_store(&batch, &mut input, norms.as_ref(), &rotations, &mut pool, 1);
        let both = Grid::output(backend, (batch.rows(), heads.query_width(), Half), |backend, out| {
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
