//! Gated DeltaNet. It goes token by token, so a state has the same bits however its sequence was cut into steps.

use std::ops::Range;

use super::buffer::Buffer;
use super::elementwise::{inverse_root_mean_square, normalize, silu, store};
use super::memory::Arena;
use super::simd::{InstructionSet, Kernel, LANES, Simd};
use super::slots::Slots;
use super::workers::{Disjoint, Workers};
use crate::recurrence::{LENGTH_EPSILON, retention, sigmoid};
use crate::{Batch, ComputeError, DeltaRule, Recurrence, RecurrenceRows, Sequence};

/// A head's matrix is worked on in strips of so many vectors of values, which stay in the L1 cache.
const VECTORS: usize = 4;
const STRIP: usize = VECTORS * LANES;

/// In each slot and layer: the convolution's last inputs, oldest first, and then each head's strips.
pub struct States {
    shape: Recurrence,
    layers: usize,
    pub(super) numbers: Slots<f32>,
}

fn history_len(shape: Recurrence) -> usize {
    ((shape.taps - 1) * shape.channels()).next_multiple_of(STRIP)
}

fn head_len(shape: Recurrence) -> usize {
    shape.key_size * shape.value_size.next_multiple_of(STRIP)
}

pub(super) fn layer_len(shape: Recurrence) -> usize {
    history_len(shape) + shape.value_heads * head_len(shape)
}

impl States {
    pub(super) fn new(
        arena: &mut Arena,
        shape: Recurrence,
        layers: usize,
        slots: usize,
    ) -> Result<Self, ComputeError> {
        Ok(Self {
            shape,
            layers,
            numbers: Slots::new(arena, slots, layers * layer_len(shape))?,
        })
    }
}

pub(super) fn recur(
    isa: InstructionSet,
    workers: &mut Workers,
    batch: &Batch,
    weights: &DeltaRule<Vec<f32>>,
    (states, layer): (&mut States, usize),
    RecurrenceRows {
        projected,
        strengths,
        convolved,
        out,
    }: RecurrenceRows<'_, Buffer>,
) {
    let (shape, layers, numbers) = (states.shape, states.layers, &mut **states.numbers.lock());
    let (channels, kept) = (shape.channels(), shape.taps - 1);
    let start = |slot: u32| (slot as usize * layers + layer) * layer_len(shape);
    // The input from so many tokens before a row, unless the sequence had not begun.
    let earlier = |sequence: &Sequence, row: usize, back: usize| match (sequence.rows.start + back)
        .checked_sub(row + 1)
    {
        None => Some(Ok(row - back)),
        Some(age) => sequence
            .state
            .from
            .map(|slot| Err(start(slot) + (kept - 1 - age) * channels)),
    };
    convolved.fill(workers, batch.rows(), |row, out| {
        out.fill(0.0);
        for (back, weights) in weights.convolution.rchunks(channels).enumerate() {
            let Some(place) = earlier(batch.sequence_of(row), row, back) else {
                break;
            };
            isa.run(AddProducts {
                x: place.map_or_else(|at| &numbers[at..], |row| projected.row(row)),
                weights,
                out,
            });
        }
        isa.run(Activate { shape, row: out });
    });
    for sequence in batch.sequences() {
        for back in (0..kept).rev() {
            let to = start(sequence.state.to) + (kept - 1 - back) * channels;
            match earlier(sequence, sequence.rows.end - 1, back) {
                Some(Ok(row)) => {
                    numbers[to..to + channels].copy_from_slice(&projected.row(row)[..channels])
                }
                Some(Err(from)) => numbers.copy_within(from..from + channels, to),
                None => numbers[to..to + channels].fill(0.0),
            }
        }
    }

    let (out_stride, numbers) = (out.stride(), Disjoint::new(numbers));
    let results = Disjoint::new(out.padded_mut(batch.rows()));
    workers.run(batch.sequences().len() * shape.value_heads, |task, _| {
        let (sequence, head) = (
            &batch.sequences()[task / shape.value_heads],
            task % shape.value_heads,
        );
        let place = |slot: u32| {
            let first = start(slot) + history_len(shape) + head * head_len(shape);
            first..first + head_len(shape)
        };
        // SAFETY: a batch uses the slot that a sequence writes for nothing else, and each of its heads is one task.
        let matrix = unsafe { numbers.slice(place(sequence.state.to)) };
        match sequence.state.from {
            None => matrix.fill(0.0),
            // SAFETY: likewise, no sequence writes this slot.
            Some(from) if from != sequence.state.to => {
                matrix.copy_from_slice(unsafe { numbers.read(place(from)) })
            }
            Some(_) => {}
        }
        let (rows, out) = (sequence.rows.clone(), (&results, out_stride));
        isa.run(Head {
            shape,
            head,
            rows,
            matrix,
            weights,
            convolved,
            strengths,
            out,
        });
    });
    out.fill(workers, batch.rows(), |row, out| {
        isa.run(GatedNorm {
            weights,
            gates: &projected.row(row)[channels..],
            out,
        })
    });
}

struct AddProducts<'a> {
    x: &'a [f32],
    weights: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for AddProducts<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _simd: S) {
        for ((out, x), weight) in self.out.iter_mut().zip(self.x).zip(self.weights) {
            *out += x * weight;
        }
    }
}

/// Applies SiLU, and scales queries and keys.
struct Activate<'a> {
    shape: Recurrence,
    row: &'a mut [f32],
}

impl Kernel for Activate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for chunk in self.row.chunks_mut(LANES) {
            store(simd, silu(simd, simd.load_padded(chunk)), chunk);
        }
        let (size, heads) = (self.shape.key_size as f32, self.shape.key_heads);
        for (index, head) in self
            .row
            .chunks_mut(self.shape.key_size)
            .take(2 * heads)
            .enumerate()
        {
            let divisor = if index < heads { size } else { size.sqrt() };
            let scale = inverse_root_mean_square(simd, head, LENGTH_EPSILON / size) / divisor;
            for x in head {
                *x *= scale;
            }
        }
    }
}

/// Takes one value head through the tokens of one sequence.
struct Head<'a> {
    shape: Recurrence,
    head: usize,
    rows: Range<usize>,
    matrix: &'a mut [f32],
    weights: &'a DeltaRule<Vec<f32>>,
    convolved: &'a Buffer,
    strengths: &'a Buffer,
    out: (&'a Disjoint<'a, f32>, usize),
}

impl Kernel for Head<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self {
            shape,
            head,
            weights,
            out: (out, out_stride),
            ..
        } = self;
        let first_key = shape.key_head(head) * shape.key_size;
        for (index, strip) in self
            .matrix
            .as_chunks_mut::<STRIP>()
            .0
            .chunks_mut(shape.key_size)
            .enumerate()
        {
            let (first, len) = (
                head * shape.value_size + index * STRIP,
                STRIP.min(shape.value_size - index * STRIP),
            );
            for row in self.rows.clone() {
                let (x, strengths) = (self.convolved.row(row), self.strengths.row(row));
                let (query, key) = (&x[first_key..], &x[shape.key_width() + first_key..]);
                let mut value = [0.0; STRIP];
                value[..len].copy_from_slice(&x[2 * shape.key_width() + first..][..len]);
                let kept = retention(
                    weights.rates[head],
                    strengths[shape.value_heads + head] + weights.biases[head],
                );
                let result = update(
                    simd,
                    strip,
                    [query, key],
                    &value,
                    [kept, sigmoid(strengths[head])],
                );
                let start = row * out_stride + first;
                // SAFETY: these columns of this row are this task's alone.
                unsafe { out.slice(start..start + len) }
                    .copy_from_slice(&result.as_flattened()[..len]);
            }
        }
    }
}

#[inline(always)]
fn update<S: Simd>(
    simd: S,
    strip: &mut [[f32; STRIP]],
    [query, key]: [&[f32]; 2],
    value: &[f32; STRIP],
    [kept, strength]: [f32; 2],
) -> [[f32; LANES]; VECTORS] {
    let (kept, mut changes) = (simd.splat(kept), [simd.splat(0.0); VECTORS]);
    for (line, &key) in strip.iter().zip(key) {
        for (recalled, part) in changes.iter_mut().zip(line.as_chunks().0) {
            *recalled = simd.mul_add(simd.load(part), simd.splat(key), *recalled);
        }
    }
    for (change, value) in changes.iter_mut().zip(value.as_chunks().0) {
        *change = simd.mul(
            simd.sub(simd.load(value), simd.mul(*change, kept)),
            simd.splat(strength),
        );
    }
    let mut sums = [simd.splat(0.0); VECTORS];
    for ((line, &key), &query) in strip.iter_mut().zip(key).zip(query) {
        for ((part, change), sum) in line
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(changes)
            .zip(&mut sums)
        {
            // Without the rounding to zero, a state that only decays would spend a long time among the slow subnormals.
            let tiny = simd.splat(1e-20);
            let updated = simd.sub(
                simd.mul_add(
                    change,
                    simd.splat(key),
                    simd.mul_add(simd.load(part), kept, tiny),
                ),
                tiny,
            );
            *part = simd.to_array(updated);
            *sum = simd.mul_add(updated, simd.splat(query), *sum);
        }
    }
    let mut result = [[0.0; LANES]; VECTORS];
    for (result, sum) in result.iter_mut().zip(sums) {
        *result = simd.to_array(sum);
    }
    result
}

struct GatedNorm<'a> {
    weights: &'a DeltaRule<Vec<f32>>,
    gates: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for GatedNorm<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for head in self.out.chunks_mut(self.weights.norm.gain.len()) {
            normalize(simd, head, &self.weights.norm);
        }
        for (out, gates) in self.out.chunks_mut(LANES).zip(self.gates.chunks(LANES)) {
            store(
                simd,
                simd.mul(silu(simd, simd.load_padded(gates)), simd.load_padded(out)),
                out,
            );
        }
    }
}
