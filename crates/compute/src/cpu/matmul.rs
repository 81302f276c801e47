//! The threaded product of activations and packed weights.

use std::ops::Range;

use bytemuck::Zeroable;

use super::blocks::{Block, IntegerInput, PANEL};
use super::buffer::Buffer;
use super::matrix::{Blocks, Matrix};
use super::simd::{InstructionSet, Kernel, Simd};
use super::workers::{Disjoint, Workers};
use crate::weights::BLOCK;

/// Six tokens by two vectors fill AVX2's registers.
const TILE_TOKENS: usize = 6;

/// A task's weights should stay in the L2 cache while every tile of tokens passes over them.
const TASK_BYTES: usize = 128 << 10;

/// More tasks than threads, so that a thread that is held up does not hold up the rest.
const TASKS_PER_THREAD: usize = 2;

/// How far ahead of the arithmetic the weights are requested from memory.
const PREFETCH_BYTES: usize = 2048;

const QUANTIZE_TASK_BLOCKS: usize = 512;

/// The memory that products reuse from step to step.
#[derive(Default)]
pub(super) struct Scratch(Vec<IntegerInput>);

impl Scratch {
    fn quantize(&mut self, isa: InstructionSet, workers: &mut Workers, values: &[[f32; BLOCK]]) -> &[IntegerInput] {
        self.0.resize(self.0.len().max(values.len()), IntegerInput::zeroed());
        workers.for_chunks(&mut self.0[..values.len()], QUANTIZE_TASK_BLOCKS, |task, out| {
            isa.run(Quantize { values: &values[task * QUANTIZE_TASK_BLOCKS..], out });
        });
        &self.0[..values.len()]
    }
}

struct Quantize<'a> {
    values: &'a [[f32; BLOCK]],
    out: &'a mut [IntegerInput],
}

impl Kernel for Quantize<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _simd: S) {
        for (out, values) in self.out.iter_mut().zip(self.values) {
            out.quantize(values);
        }
    }
}

pub(super) fn matmul(
    isa: InstructionSet,
    workers: &mut Workers,
    scratch: &mut Scratch,
    x: &Buffer,
    weights: &Matrix,
    bias: Option<&[f32]>,
    out: &mut Buffer,
) {
    assert!(x.width() == weights.columns && out.width() == weights.rows);
    let floats = x.padded().as_chunks().0;
    let layout = Layout {
        tokens: x.rows(),
        panel_blocks: x.stride() / BLOCK,
        bias,
        out_stride: out.stride(),
        out: Disjoint::new(out.padded_mut(x.rows())),
    };
    match &weights.blocks {
        Blocks::F32(blocks) => layout.multiply(isa, blocks, floats, workers),
        Blocks::F16(blocks) => layout.multiply(isa, blocks, floats, workers),
        Blocks::Bf16(blocks) => layout.multiply(isa, blocks, floats, workers),
        Blocks::Q8_0(blocks) => layout.multiply(isa, blocks, scratch.quantize(isa, workers, floats), workers),
        Blocks::Q4_0(blocks) => layout.multiply(isa, blocks, scratch.quantize(isa, workers, floats), workers),
    }
}

/// What a product's tasks share, whatever the weight format.
struct Layout<'a> {
    tokens: usize,
    panel_blocks: usize,
    bias: Option<&'a [f32]>,
    out: Disjoint<'a, f32>,
    out_stride: usize,
}

impl Layout<'_> {
    fn multiply<B: Block>(&self, isa: InstructionSet, weights: &[B], inputs: &[B::Input], workers: &mut Workers) {
        let panels = weights.len() / self.panel_blocks;
        let mut tasks = TASKS_PER_THREAD * workers.threads();
        if self.tokens > TILE_TOKENS {
            tasks = tasks.max(size_of_val(weights) / TASK_BYTES).next_multiple_of(workers.threads());
        }
        let tasks = tasks.min(panels);
        workers.run(tasks, |task, _| {
            let panels = task * panels / tasks..(task + 1) * panels / tasks;
            for first in (0..self.tokens).step_by(TILE_TOKENS) {
                let strip = Strip { layout: self, weights, inputs, panels: panels.clone(), first };
                match self.tokens - first {
                    1 => isa.run(Tiles::<B, 1>(strip)),
                    2 => isa.run(Tiles::<B, 2>(strip)),
                    3 => isa.run(Tiles::<B, 3>(strip)),
                    4 => isa.run(Tiles::<B, 4>(strip)),
                    5 => isa.run(Tiles::<B, 5>(strip)),
                    _ => isa.run(Tiles::<B, TILE_TOKENS>(strip)),
                }
            }
        });
    }
}

/// One task's panels, for the tokens from `first` on.
struct Strip<'a, B: Block> {
    layout: &'a Layout<'a>,
    weights: &'a [B],
    inputs: &'a [B::Input],
    panels: Range<usize>,
    first: usize,
}

/// Computes a strip for `T` tokens.
struct Tiles<'a, B: Block, const T: usize>(Strip<'a, B>);

impl<B: Block, const T: usize> Kernel for Tiles<'_, B, T> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Strip { layout, weights, inputs, panels, first } = self.0;
        let len = layout.panel_blocks;
        let rows: [&[B::Input]; T] = std::array::from_fn(|token| &inputs[(first + token) * len..][..len]);
        for panel in panels {
            let mut sums = [[simd.splat(0.0); 2]; T];
            for (index, block) in weights[panel * len..][..len].iter().enumerate() {
                // Later tiles find the weights in the cache.
                if first == 0 {
                    for offset in (0..size_of::<B>()).step_by(64) {
                        simd.prefetch(std::ptr::from_ref(block).wrapping_byte_add(PREFETCH_BYTES + offset));
                    }
                }
                block.accumulate(simd, rows.map(|row| &row[index]), &mut sums);
            }
            for (token, [low, high]) in sums.into_iter().enumerate() {
                let start = (first + token) * layout.out_stride + panel * PANEL;
                // SAFETY: tasks have different panels, and this is the only slice that the task holds.
                let out = unsafe { layout.out.slice(start..start + PANEL) };
                out.copy_from_slice([simd.to_array(low), simd.to_array(high)].as_flattened());
                if let Some(bias) = layout.bias {
                    out.iter_mut().zip(&bias[panel * PANEL..]).for_each(|(out, bias)| *out += bias);
                }
            }
        }
    }
}
