//! Each operation of a back end as a function from grids to a grid.

use std::sync::Arc;
use std::time::Duration;

use reflexd_compute::Precision::{Full, Half};
use reflexd_compute::{
    Activation, Backend, Batch, HeadNorms, Heads, HostRows, KvFormat, MatrixSource, Norm,
    PAGE_TOKENS, Part, Rotation, Values, WeightFormat,
};

use crate::grid::Grid;

fn norm<B: Backend>(backend: &mut B, seed: u64, width: usize) -> Norm<B::Vector> {
    Norm {
        gain: backend
            .load_vector(&Grid::random(seed, 1, width, 2.0).0[0])
            .unwrap(),
        epsilon: 1e-5,
    }
}

/// Every third pair does not turn.
pub(crate) fn rotation<B: Backend>(backend: &mut B, heads: Heads) -> Rotation<B::Vector> {
    let mut frequencies = Grid::random(1, 1, heads.size / 2, 1.0).0.remove(0);
    frequencies
        .iter_mut()
        .skip(2)
        .step_by(3)
        .for_each(|frequency| *frequency = 0.0);
    Rotation {
        frequencies: backend.load_vector(&frequencies).unwrap(),
        magnitude: 0.8,
    }
}

pub(crate) fn embed<B: Backend>(
    backend: &mut B,
    table: &dyn MatrixSource,
    format: WeightFormat,
    rows: &[u32],
) -> Grid {
    let matrix = backend.load_matrix(table, format).unwrap();
    Grid::output(
        backend,
        (rows.len(), table.columns(), Full),
        |backend, out| backend.embed(&matrix, rows, out),
    )
}

pub(crate) fn gather<B: Backend>(backend: &mut B, x: &Grid, rows: &[u32]) -> Grid {
    let buffer = x.upload(backend, Half);
    Grid::output(backend, (rows.len(), x.columns(), Half), |backend, out| {
        backend.gather(&buffer, rows, out)
    })
}

pub(crate) fn matmul<B: Backend>(
    backend: &mut B,
    x: &Grid,
    weights: &dyn MatrixSource,
    format: WeightFormat,
    bias: Option<&[f32]>,
) -> Grid {
    let (input, matrix) = (
        x.upload(backend, Half),
        backend.load_matrix(weights, format).unwrap(),
    );
    let bias = bias.map(|bias| backend.load_vector(bias).unwrap());
    // Both precisions get their turn.
    let precision = if weights.rows().is_multiple_of(2) {
        Half
    } else {
        Full
    };
    Grid::output(
        backend,
        (x.rows(), weights.rows(), precision),
        |backend, out| backend.matmul(&input, &matrix, bias.as_ref(), out),
    )
}

pub(crate) fn matmul_parts<B: Backend>(backend: &mut B, x: &Grid, parts: &[Part<'_>]) -> Grid {
    let (input, matrix) = (x.upload(backend, Half), backend.load_parts(parts).unwrap());
    let outputs = parts.iter().map(|part| part.source.rows()).sum();
    Grid::output(backend, (x.rows(), outputs, Full), |backend, out| {
        backend.matmul(&input, &matrix, None, out)
    })
}

/// Adds `delta` twice, so that the result also shows whether the residual was updated.
pub(crate) fn add_norm<B: Backend>(backend: &mut B, x: &Grid, delta: Option<&Grid>) -> Grid {
    let (mut residual, delta) = (
        x.upload(backend, Full),
        delta.map(|delta| delta.upload(backend, Half)),
    );
    let norm = norm(backend, 1, x.columns());
    Grid::output(backend, (x.rows(), x.columns(), Half), |backend, out| {
        (0..2).for_each(|_| backend.add_norm(&mut residual, delta.as_ref(), &norm, out));
    })
}

/// Calls an operation that changes a buffer in place.
fn in_place<B: Backend>(
    backend: &mut B,
    x: &Grid,
    change: impl FnOnce(&mut B, &mut B::Buffer),
) -> Grid {
    let mut buffer = x.upload(backend, Full);
    Grid::output(backend, (x.rows(), x.columns(), Full), |backend, out| {
        change(backend, &mut buffer);
        backend.gather(&buffer, &(0..x.rows() as u32).collect::<Vec<_>>(), out);
    })
}

pub(crate) fn norm_add<B: Backend>(backend: &mut B, x: &Grid, delta: &Grid, groups: usize) -> Grid {
    let (delta, norm) = (
        delta.upload(backend, Half),
        norm(backend, 1, x.columns() / groups),
    );
    in_place(backend, x, |backend, residual| {
        backend.norm_add(residual, &delta, &norm, -0.3)
    })
}

pub(crate) fn scale_and_cap<B: Backend>(backend: &mut B, x: &Grid) -> Grid {
    in_place(backend, x, |backend, x| {
        backend.scale(x, 7.0);
        backend.soft_cap(x, 30.0);
    })
}

pub(crate) const ACTIVATIONS: [Activation; 3] =
    [Activation::Silu, Activation::Gelu, Activation::Sigmoid];

/// The first half of each row gates the second.
pub(crate) fn gate<B: Backend>(backend: &mut B, activation: Activation, gate_up: &Grid) -> Grid {
    let (input, width) = (gate_up.upload(backend, Half), gate_up.columns() / 2);
    Grid::output(backend, (gate_up.rows(), width, Half), |backend, out| {
        backend.gate(activation, &input, &input, width, out)
    })
}

/// The rows of each table, as `f32`.
struct Resident(Vec<Vec<Vec<u8>>>);

impl HostRows for Resident {
    fn count(&self) -> usize {
        self.0[0].len()
    }

    fn has_arrived(&self, _table: usize) -> bool {
        true
    }

    fn wait(&self, table: usize) -> (WeightFormat, Vec<&[u8]>) {
        (
            WeightFormat::F32,
            self.0[table].iter().map(Vec::as_slice).collect(),
        )
    }

    fn note_stall(&self, _time: Duration) {}
}

/// Runs a step for each list of tables, and tells the back end of the next one's rows before it ends. Returns a row for
/// each step, with a few rows of every table.
pub(crate) fn embed_from_host<B: Backend>(backend: &mut B, steps: &[Vec<Grid>]) -> Grid {
    let widths: Vec<usize> = steps[0].iter().map(Grid::columns).collect();
    backend
        .prepare_for_host_rows(
            &widths,
            steps.iter().map(|tables| tables[0].rows()).max().unwrap(),
        )
        .unwrap();
    let mut buffers: Vec<_> = widths
        .iter()
        .map(|&width| backend.buffer(3, width, Full).unwrap())
        .collect();
    let bytes = |table: &Grid| {
        table
            .0
            .iter()
            .map(|row| row.iter().flat_map(|x| x.to_le_bytes()).collect())
            .collect()
    };
    let steps: Vec<Arc<dyn HostRows>> = steps
        .iter()
        .map(|tables| Arc::new(Resident(tables.iter().map(bytes).collect())) as _)
        .collect();
    let run = |(index, rows): (usize, &Arc<dyn HostRows>)| {
        let last = rows.count() as u32 - 1;
        (buffers.iter_mut().enumerate())
            .for_each(|(table, out)| backend.embed_from_host(rows, table, &[last, 0, last], out));
        steps
            .get(index + 1)
            .inspect(|next| backend.expect_host_rows(next).unwrap());
        let places = buffers
            .iter()
            .flat_map(|buffer| (0..3).map(move |row| (buffer, row)));
        places
            .flat_map(|(buffer, row)| backend.read(buffer, row).unwrap().to_vec())
            .collect()
    };
    Grid(steps.iter().enumerate().map(run).collect())
}

/// Stores a layer whose values are remembered. Returns the outputs of another that shares them, with queries of its own.
pub(crate) fn attend_to_memory<B: Backend>(backend: &mut B, qkv: &Grid, heads: Heads) -> Grid {
    let pages = qkv.rows().div_ceil(PAGE_TOKENS);
    let (mut pool, mut batch) = (backend.kv_pool(&[heads], pages).unwrap(), Batch::default());
    batch.push(0..qkv.rows(), 0..pages as u32);
    let frequencies = rotation(backend, heads);
    let [query, key, value] = [2, 3, 4].map(|seed| Some(norm(backend, seed, heads.size)));
    let norms = HeadNorms { query, key, value };
    let columns =
        |first, len| Grid::from_fn(qkv.rows(), len, |row, column| qkv.0[row][first + column]);
    let mut qk = columns(0, heads.query_width() + heads.kv_width()).upload(backend, Full);
    let mut memory =
        columns(heads.query_width() + heads.kv_width(), heads.kv_width()).upload(backend, Half);
    let mut queries = columns(1, heads.query_width()).upload(backend, Full);
    let mut rotations = backend.buffer(qkv.rows(), heads.size, Full).unwrap();
    Grid::output(
        backend,
        (qkv.rows(), heads.query_width(), Half),
        |backend, out| {
            backend.rotations(&batch, &frequencies, &mut rotations);
            backend.rotate_and_store(
                &batch,
                &mut qk,
                Values::Remembered(&mut memory),
                &norms,
                &rotations,
                (&mut pool, 0),
            );
            backend.rotate_and_store(
                &batch,
                &mut queries,
                Values::Shared,
                &norms,
                &rotations,
                (&mut pool, 0),
            );
            backend.attend(&batch, &queries, &pool, 0, out);
        },
    )
}

pub(crate) fn attend_at_8_bits<B: Backend>(
    backend: &mut B,
    qkv: &Grid,
    heads: Heads,
    chunk: usize,
) -> Grid {
    backend.set_kv_format(KvFormat::Bits8);
    attend(backend, qkv, heads, false, chunk)
}

/// Runs two sequences with the same activations through the second of two layers, `chunk` tokens at a time, on
/// scattered pages. Returns the first sequence's outputs, having checked that the second one's are the same.
pub(crate) fn attend<B: Backend>(
    backend: &mut B,
    qkv: &Grid,
    heads: Heads,
    normed: bool,
    chunk: usize,
) -> Grid {
    let count = qkv.rows().div_ceil(PAGE_TOKENS) as u32;
    let mut spare_page = 2 * count;
    let mut tables: [Vec<u32>; 2] = [
        (0..count).rev().map(|page| 2 * page).collect(),
        (0..count).map(|page| 2 * page + 1).collect(),
    ];
    let mut pool = backend
        .kv_pool(
            &[
                Heads {
                    query: 1,
                    kv: 1,
                    size: 6,
                    window: None,
                },
                heads,
            ],
            2 * count as usize + 1,
        )
        .unwrap();
    let frequencies: Vec<f32> = (0..heads.size / 2)
        .map(|index| 0.8_f32.powi(index as i32))
        .collect();
    let frequencies = Rotation {
        frequencies: backend.load_vector(&frequencies).unwrap(),
        magnitude: 1.0,
    };
    let [query, key, value] = [2, 3, 4].map(|seed| normed.then(|| norm(backend, seed, heads.size)));
    let norms = HeadNorms { query, key, value };
    let mut outputs = Vec::new();
    for first in (0..qkv.rows()).step_by(chunk) {
        let positions = first..qkv.rows().min(first + chunk);
        let mut batch = Batch::default();
        tables
            .iter()
            .for_each(|table| batch.push(positions.clone(), table.iter().copied()));
        let mut input =
            Grid([qkv.part(positions.clone()).0, qkv.part(positions.clone()).0].concat())
                .upload(backend, Full);
        let mut rotations = backend.buffer(batch.rows(), heads.size, Full).unwrap();
        backend.rotations(&batch, &frequencies, &mut rotations);
        backend.rotate_and_store(
            &batch,
            &mut input,
            Values::Projected,
            &norms,
            &rotations,
            (&mut pool, 1),
        );
        let both = Grid::output(
            backend,
            (batch.rows(), heads.query_width(), Half),
            |backend, out| {
                backend.attend(&batch, &input, &pool, 1, out);
            },
        );
        assert_eq!(
            both.part(0..positions.len()).bits(),
            both.part(positions.len()..batch.rows()).bits()
        );
        outputs.extend(both.part(0..positions.len()).0);
        // The second sequence goes on from a copy of its first page.
        backend.copy_page(&mut pool, tables[1][0], spare_page);
        std::mem::swap(&mut tables[1][0], &mut spare_page);
    }
    Grid(outputs)
}
