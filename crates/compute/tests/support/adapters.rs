//! Adapters' changes to the outputs of a product.

use std::ops::Range;

use reflexd_compute::{AdaptedRows, Backend, LowRank, MatrixSource, Precision};

use super::matrix::Matrix;

/// The second of two layers is changed at these ranks, and the last adapter leaves it as it is.
const RANKS: [Option<usize>; 3] = [Some(5), Some(72), None];

/// Rows of 40, and which adapter takes them. Row 4 and the last take none.
pub(crate) const MIXED_ROWS: &[(Range<usize>, usize)] =
    &[(0..1, 0), (1..4, 1), (5..24, 0), (24..26, 2), (26..39, 1)];

/// The inputs and the outputs of a layer.
pub(crate) const ADAPTED_SHAPES: [(usize, usize); 3] = [(1, 1), (100, 301), (2300, 64)];

fn random_change(rank: usize, inputs: usize, outputs: usize) -> LowRank {
    let random = |seed, width| Matrix::random(seed, rank, width, 0.5).rounded_to_bf16();
    LowRank {
        rank,
        down: random(1, inputs).0.concat(),
        up: random(2, outputs).0.concat(),
    }
}

/// Returns `before`, with what the adapters add to it for the inputs `x`.
pub(crate) fn adapt<B: Backend>(
    backend: &mut B,
    x: &Matrix,
    (before, precision): (&Matrix, Precision),
    mix: &[(Range<usize>, usize)],
) -> Matrix {
    let adapters = RANKS.map(|rank| {
        let other_layer = random_change(3, 7, 9);
        let change = rank.map(|rank| random_change(rank, x.columns(), before.columns()));
        backend
            .load_adapter(vec![Some(other_layer), change])
            .unwrap()
    });
    let adapted: Vec<_> = mix
        .iter()
        .map(|(rows, number)| AdaptedRows {
            rows: rows.clone(),
            adapter: &adapters[*number],
        })
        .collect();

    let inputs = x.upload(backend, Precision::Half);
    let mut out = before.upload(backend, precision);
    backend.adapt(&adapted, 1, &inputs, &mut out);
    Matrix::download(backend, &out, x.rows())
}
