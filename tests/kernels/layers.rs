//! The operations of experts and of recurrent layers, as functions from grids to a grid.

use reflexd_compute::Precision::{Full, Half};
use reflexd_compute::{
    Backend, Batch, DeltaRule, MatrixSource, Norm, PAGE_TOKENS, Part, Recurrence, RecurrenceRows,
    Router, StateSlots,
};

use crate::grid::Grid;

/// Heads that need padding, heads of the real size, and both ways to share key heads.
pub(crate) const RECURRENCES: [Recurrence; 4] = [
    Recurrence {
        key_heads: 1,
        value_heads: 1,
        key_size: 3,
        value_size: 1,
        taps: 1,
        takes_turns: false,
    },
    Recurrence {
        key_heads: 2,
        value_heads: 6,
        key_size: 20,
        value_size: 35,
        taps: 4,
        takes_turns: false,
    },
    Recurrence {
        key_heads: 3,
        value_heads: 6,
        key_size: 8,
        value_size: 16,
        taps: 3,
        takes_turns: true,
    },
    Recurrence {
        key_heads: 1,
        value_heads: 2,
        key_size: 128,
        value_size: 128,
        taps: 4,
        takes_turns: true,
    },
];

fn pages(first: usize, tokens: usize) -> impl Iterator<Item = u32> {
    (first as u32..).take(tokens.div_ceil(PAGE_TOKENS))
}

/// Sends each token through `chosen` experts twice over, and adds its own row if `chosen` is odd. The experts are square.
pub(crate) fn mix<B: Backend>(
    backend: &mut B,
    x: &Grid,
    logits: &Grid,
    experts: &[Part<'_>],
    chosen: usize,
) -> Grid {
    let (mut batch, width, rows) = (
        Batch::default(),
        x.columns(),
        x.rows().next_multiple_of(8) * chosen,
    );
    batch.push(0..x.rows(), pages(0, x.rows()));
    let gains: Vec<f32> = (0..experts.len())
        .map(|expert| 1.0 + (expert % 3) as f32)
        .collect();
    let router = Router {
        normalizes: chosen > 2,
        gains: backend.load_vector(&gains).unwrap(),
    };
    let (matrix, mut routes) = (
        backend.load_parts(experts).unwrap(),
        backend.routes(x.rows(), experts.len(), chosen).unwrap(),
    );
    let (input, logits) = (x.upload(backend, Half), logits.upload(backend, Full));
    let [mut once, mut twice] = [(); 2].map(|()| backend.buffer(rows, width, Half).unwrap());
    Grid::output(backend, (x.rows(), width, Half), |backend, out| {
        backend.route(&batch, &logits, &router, &mut routes);
        backend.matmul_routed(&input, &matrix, &routes, &mut once);
        backend.matmul_routed(&once, &matrix, &routes, &mut twice);
        backend.combine(
            &twice,
            &routes,
            (chosen % 2 == 1).then_some([&input, &logits]),
            out,
        );
    })
}

/// A token's row for `recur`.
pub(crate) fn recurrence_width(shape: Recurrence) -> usize {
    shape.channels() + shape.value_width() + 2 * shape.value_heads
}

/// Runs two sequences with the same rows through the second of two layers, `chunk` tokens at a time. One keeps its slot,
/// and the other moves on at each step from the slot that it was in. Returns the outputs, having checked that they agree.
pub(crate) fn recur<B: Backend>(
    backend: &mut B,
    x: &Grid,
    shape: Recurrence,
    chunk: usize,
) -> Grid {
    let mut vector = |seed, len, change: fn(f32) -> f32| {
        backend
            .load_vector(
                &Grid::random(seed, 1, len, 1.0).0[0]
                    .iter()
                    .copied()
                    .map(change)
                    .collect::<Vec<_>>(),
            )
            .unwrap()
    };
    let rule = DeltaRule {
        convolution: vector(1, shape.taps * shape.channels(), |weight| weight),
        rates: vector(2, shape.value_heads, |rate| -(4.0 * rate - 2.0).exp()),
        biases: vector(3, shape.value_heads, |bias| bias),
        norm: Norm {
            gain: vector(4, shape.value_size, |gain| 2.0 * gain),
            epsilon: 1e-5,
        },
    };
    let (mut states, split) = (
        backend.states(shape, 2, 3).unwrap(),
        shape.channels() + shape.value_width(),
    );
    let mut outputs = Vec::new();
    for (step, first) in (0..).zip((0..x.rows()).step_by(chunk)) {
        let (positions, mut batch) = (first..x.rows().min(first + chunk), Batch::default());
        for (index, [from, to]) in [[2, 2], [(step + 1) % 2, step % 2]].into_iter().enumerate() {
            batch.push(positions.clone(), pages(index * x.rows(), x.rows()));
            batch.set_state(StateSlots {
                from: (first > 0).then_some(from),
                to,
            });
        }
        let columns = |start, len| {
            Grid::from_fn(batch.rows(), len, |row, at| {
                x.0[first + row % positions.len()][start + at]
            })
        };
        let mut out = backend
            .buffer(batch.rows(), shape.value_width(), Half)
            .unwrap();
        let rows = RecurrenceRows {
            projected: &columns(0, split).upload(backend, Full),
            strengths: &columns(split, 2 * shape.value_heads).upload(backend, Full),
            convolved: &mut backend
                .buffer(batch.rows(), shape.channels(), Full)
                .unwrap(),
            out: &mut out,
        };
        backend.recur(&batch, &rule, (&mut states, 1), rows);
        let both = Grid(
            (0..batch.rows())
                .map(|row| backend.read(&out, row).unwrap().to_vec())
                .collect(),
        );
        assert_eq!(
            both.part(0..positions.len()).bits(),
            both.part(positions.len()..batch.rows()).bits()
        );
        outputs.extend(both.part(0..positions.len()).0);
    }
    Grid(outputs)
}
