//! Attention for several sequences in one step.

use std::ops::Range;

use half::bf16;
use reflexd_compute::Precision::{Full, Half};
use reflexd_compute::{Backend, Batch, HeadNorms, Heads, PAGE_TOKENS, Values};

use crate::grid::Grid;
use crate::operations::rotation;

/// The positions that a sequence attends from, and how many of its first pages are those of the sequence before it.
type Relative = (Range<usize>, usize);

/// Two streams; and drafts, a prompt, a nested family, a family of its own and a stranger.
pub(crate) const FAMILIES: [&[Relative]; 2] = [
    &[(300..301, 0), (288..289, 9)],
    &[
        (600..601, 0),
        (590..597, 17),
        (570..610, 17),
        (300..301, 9),
        (256..258, 8),
        (290..291, 0),
        (299..323, 8),
        (5..6, 0),
    ],
];

pub(crate) fn attend_ragged<B: Backend>(
    backend: &mut B,
    heads: Heads,
    spans: &[Range<usize>],
) -> Grid {
    attend_in_families(
        backend,
        heads,
        &spans
            .iter()
            .map(|span| (span.clone(), 0))
            .collect::<Vec<_>>(),
        true,
    )
}

/// Stores what comes before the spans, and then attends from them: in one step, or from each in a step of its own.
pub(crate) fn attend_in_families<B: Backend>(
    backend: &mut B,
    heads: Heads,
    spans: &[Relative],
    at_once: bool,
) -> Grid {
    let pages: usize = spans
        .iter()
        .map(|(span, _)| span.end.div_ceil(PAGE_TOKENS))
        .sum();
    let (mut free, mut tables) = ((0..pages as u32).rev(), Vec::<Vec<u32>>::new());
    for (span, shared) in spans {
        let inherited = tables.last().into_iter().flatten().copied().take(*shared);
        tables.push(
            inherited
                .chain(&mut free)
                .take(span.end.div_ceil(PAGE_TOKENS))
                .collect(),
        );
    }
    let (mut pool, frequencies) = (
        backend.kv_pool(&[heads; 2], pages).unwrap(),
        rotation(backend, heads),
    );
    let mut step = |sequences: Range<usize>, attends: bool| {
        let (mut batch, mut rows) = (Batch::default(), Vec::new());
        for index in sequences {
            let (span, shared) = spans[index].clone();
            let positions = if attends {
                span
            } else {
                shared * PAGE_TOKENS..span.start
            };
            rows.extend(
                Grid::random(
                    (2 * index + usize::from(attends)) as u64,
                    positions.len(),
                    heads.qkv_width(),
                    2.0,
                )
                .0,
            );
            if !positions.is_empty() {
                batch.push(positions, tables[index].clone());
            }
        }
        // Values that bf16 holds, so that all back ends start from the same.
        let qkv = Grid::from_fn(rows.len(), heads.qkv_width(), |row, column| {
            bf16::from_f32(rows[row][column]).to_f32()
        });
        let (mut qkv, mut rotations) = (
            qkv.upload(backend, Full),
            backend.buffer(rows.len(), heads.size, Full).unwrap(),
        );
        backend.rotations(&batch, &frequencies, &mut rotations);
        backend.rotate_and_store(
            &batch,
            &mut qkv,
            Values::Projected,
            &HeadNorms::NONE,
            &rotations,
            (&mut pool, 1),
        );
        backend.finish().unwrap();
        let shape = (batch.rows(), heads.query_width(), Half);
        attends.then(|| {
            Grid::output(backend, shape, |backend, out| {
                backend.attend(&batch, &qkv, &pool, 1, out)
            })
            .0
        })
    };
    step(0..spans.len(), false);
    let size = if at_once { spans.len() } else { 1 };
    Grid(
        (0..spans.len())
            .step_by(size)
            .flat_map(|first| step(first..first + size, true))
            .flatten()
            .collect(),
    )
}
