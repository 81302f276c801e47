//! A Gated DeltaNet layer, as a function from a matrix to a matrix.

use reflexd_compute::Precision::{Full, Half};
use reflexd_compute::{
    Backend, Batch, DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, MatrixSource, Norm,
    PAGE_TOKENS, StateSlots,
};

use super::matrix::Matrix;

/// These cover heads that need padding, heads of the real size, and both ways to share key heads.
pub(crate) const DELTA_NET_SHAPES: [DeltaNetShape; 4] = [
    DeltaNetShape {
        key_heads: 1,
        value_heads: 1,
        key_size: 3,
        value_size: 1,
        conv_kernel: 1,
        interleaves_heads: false,
    },
    DeltaNetShape {
        key_heads: 2,
        value_heads: 6,
        key_size: 20,
        value_size: 35,
        conv_kernel: 4,
        interleaves_heads: false,
    },
    DeltaNetShape {
        key_heads: 3,
        value_heads: 6,
        key_size: 8,
        value_size: 16,
        conv_kernel: 3,
        interleaves_heads: true,
    },
    DeltaNetShape {
        key_heads: 1,
        value_heads: 2,
        key_size: 128,
        value_size: 128,
        conv_kernel: 4,
        interleaves_heads: true,
    },
];

fn pages(first: usize, tokens: usize) -> impl Iterator<Item = u32> {
    (first as u32..).take(tokens.div_ceil(PAGE_TOKENS))
}

fn random_weights<B: Backend>(backend: &mut B, shape: DeltaNetShape) -> DeltaNetWeights<B::Vector> {
    let mut vector = |seed, len, change: fn(f32) -> f32| {
        let uniform = Matrix::random(seed, 1, len, 1.0).0.remove(0);
        let values: Vec<f32> = uniform.into_iter().map(change).collect();
        backend.load_vector(&values).unwrap()
    };
    DeltaNetWeights {
        convolution: vector(1, shape.conv_kernel * shape.channels(), |weight| weight),
        rates: vector(2, shape.value_heads, |rate| -(4.0 * rate - 2.0).exp()),
        biases: vector(3, shape.value_heads, |bias| bias),
        norm: Norm {
            gain: vector(4, shape.value_size, |gain| 2.0 * gain),
            epsilon: 1e-5,
        },
    }
}

/// The width of the input of `gated_delta_net`, whose rows hold the projections and then the
/// strengths.
pub(crate) fn delta_net_width(shape: DeltaNetShape) -> usize {
    shape.channels() + shape.value_width() + 2 * shape.value_heads
}

/// Runs two sequences with the same rows through the second of two layers, `chunk` tokens at a
/// time. One keeps its slot, and the other moves on at each step from the slot that it was in.
/// Returns the outputs, having checked that they agree.
pub(crate) fn gated_delta_net<B: Backend>(
    backend: &mut B,
    x: &Matrix,
    shape: DeltaNetShape,
    chunk: usize,
) -> Matrix {
    let weights = random_weights(backend, shape);
    let mut states = backend.states(shape, 2, 3).unwrap();
    let projected_width = shape.channels() + shape.value_width();

    let mut outputs = Vec::new();
    for (step, first) in (0..).zip((0..x.rows()).step_by(chunk)) {
        let positions = first..x.rows().min(first + chunk);
        let mut batch = Batch::default();
        let slots = [(2, 2), ((step + 1) % 2, step % 2)];
        for (index, (from, to)) in slots.into_iter().enumerate() {
            batch.push(positions.clone(), pages(index * x.rows(), x.rows()));
            batch.set_state(StateSlots {
                from: (first > 0).then_some(from),
                to,
            });
        }

        let input = x.slice(positions).twice();
        let projected = input.slice_columns(0, projected_width);
        let strengths = input.slice_columns(projected_width, 2 * shape.value_heads);
        let mut out = backend
            .buffer(batch.rows(), shape.value_width(), Half)
            .unwrap();
        let rows = DeltaNetBuffers {
            projected: &projected.upload(backend, Full),
            strengths: &strengths.upload(backend, Full),
            convolved: &mut backend
                .buffer(batch.rows(), shape.channels(), Full)
                .unwrap(),
            out: &mut out,
        };

        backend.gated_delta_net(&batch, &weights, (&mut states, 1), rows);
        let both = Matrix::download(backend, &out, batch.rows());
        outputs.extend(both.identical_half().0);
    }
    Matrix(outputs)
}
