//! One task of a product: some panels of weights, which a few tokens at a time pass over.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::blocks::{Block, Inputs, Multiplicand};
use super::simd::{InstructionSet, PANEL, PanelKernel, Panels};
use super::workers::Disjoint;

/// So many tokens fill AVX2's registers.
pub(super) const TILE_TOKENS: usize = 6;

/// And so many AVX-512's. That pays only for weights that take work to unpack.
const WIDE_TILE_TOKENS: usize = 12;

/// From so many tokens on, it pays to unpack each panel once, and not for each tile.
const WIDENING_TOKENS: usize = 24;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

thread_local!(static WIDENED: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });

/// How far ahead of the arithmetic the weights are requested from memory.
const PREFETCH_BYTES: usize = 2048;

/// What a product's tasks share.
pub(super) struct Operands<'a> {
    pub(super) inputs: Inputs<'a>,
    /// In a row of the inputs.
    pub(super) groups: usize,
    /// So many consecutive rows of the output come from one row of the inputs.
    pub(super) fan_out: usize,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) out: Disjoint<'a, f32>,
    pub(super) out_stride: usize,
}

/// No two strips of a product share both a row and a column of the output.
pub(super) struct Strip<'a> {
    pub(super) operands: &'a Operands<'a>,
    pub(super) rows: &'a [u32],
    pub(super) panels: Range<usize>,
    /// Those of the output that all panels of these weights fill.
    pub(super) columns: Range<usize>,
}

pub(super) fn multiply<B: Block>(isa: InstructionSet, weights: &[B], strip: &Strip<'_>) {
    let panel_blocks = strip.operands.groups / B::GROUPS;
    let weights = &weights[strip.panels.start * panel_blocks..strip.panels.end * panel_blocks];
    if !B::IS_QUANTIZED || strip.rows.len() < WIDENING_TOKENS {
        return multiply_tiles(isa, weights, strip);
    }
    WIDENED.with_borrow_mut(|lines| {
        let bytes = panel_blocks * size_of::<B::Wide>();
        lines.resize(
            lines.len().max(bytes.div_ceil(size_of::<Line>())),
            Line::zeroed(),
        );
        let wide: &mut [B::Wide] = cast_slice_mut(&mut cast_slice_mut::<_, u8>(lines)[..bytes]);
        for (panel, blocks) in strip.panels.clone().zip(weights.chunks(panel_blocks)) {
            isa.run_on_panels(Widen { blocks, wide });
            multiply_tiles(
                isa,
                wide,
                &Strip {
                    panels: panel..panel + 1,
                    columns: strip.columns.clone(),
                    ..*strip
                },
            );
        }
    });
}

struct Widen<'a, B: Block> {
    blocks: &'a [B],
    wide: &'a mut [B::Wide],
}

impl<B: Block> PanelKernel for Widen<'_, B> {
    #[inline(always)]
    fn run<P: Panels>(self, simd: P) {
        for (block, out) in self.blocks.iter().zip(self.wide) {
            block.widen(simd, out);
        }
    }
}

/// `weights` has just the strip's panels.
fn multiply_tiles<B: Multiplicand>(isa: InstructionSet, weights: &[B], strip: &Strip<'_>) {
    let mut rest = strip.rows;
    while !rest.is_empty() {
        let is_first = rest.len() == strip.rows.len();
        let tile = Tile {
            weights,
            strip,
            rows: rest,
            is_first,
        };
        let done = match rest.len() {
            1 => Tokens::<B, 1>(tile).run_with(isa),
            2 => Tokens::<B, 2>(tile).run_with(isa),
            3 | 4 | 7 | 8 => Tokens::<B, 4>(tile).run_with(isa),
            11.. if B::IS_QUANTIZED && isa.run_wide(Tokens::<B, WIDE_TILE_TOKENS>(tile)) => {
                WIDE_TILE_TOKENS
            }
            _ => Tokens::<B, TILE_TOKENS>(tile).run_with(isa),
        };
        rest = &rest[done.min(rest.len())..];
    }
}

#[derive(Clone, Copy)]
struct Tile<'a, B> {
    weights: &'a [B],
    strip: &'a Strip<'a>,
    rows: &'a [u32],
    /// Later tiles find the weights in the cache.
    is_first: bool,
}

/// Computes a tile's first `T` rows. If it has fewer, the last is computed again in vain.
struct Tokens<'a, B, const T: usize>(Tile<'a, B>);

impl<B: Multiplicand, const T: usize> Tokens<'_, B, T> {
    fn run_with(self, isa: InstructionSet) -> usize {
        isa.run_on_panels(self);
        T
    }
}

impl<B: Multiplicand, const T: usize> PanelKernel for Tokens<'_, B, T> {
    #[inline(always)]
    fn run<P: Panels>(self, simd: P) {
        let Tile {
            weights,
            strip,
            rows,
            is_first,
        } = self.0;
        let Operands {
            inputs,
            groups,
            fan_out,
            bias,
            ref out,
            out_stride,
        } = *strip.operands;
        let inputs: [&[B::Input]; T] = from_fn(|token| {
            &B::inputs(inputs)[rows[token.min(rows.len() - 1)] as usize / fan_out * groups..]
                [..groups]
        });
        let (panel_blocks, group_bytes) = (groups / B::GROUPS, size_of::<B>() / B::GROUPS);
        for (panel, blocks) in strip.panels.clone().zip(weights.chunks_exact(panel_blocks)) {
            let mut sums = [simd.splat(0.0); T];
            for (index, block) in blocks.iter().enumerate() {
                let mut own = inputs;
                for own in &mut own {
                    *own = &own[index * B::GROUPS..][..B::GROUPS];
                }
                let ahead = std::ptr::from_ref(block).wrapping_byte_add(PREFETCH_BYTES);
                block.accumulate(
                    simd,
                    own,
                    &mut sums,
                    #[inline(always)]
                    |group| {
                        if is_first {
                            for offset in (0..group_bytes).step_by(64) {
                                simd.prefetch(
                                    ahead.wrapping_byte_add(group * group_bytes + offset),
                                );
                            }
                        }
                    },
                );
            }
            let mut results = [[0.0; PANEL]; T];
            for (result, sum) in results.iter_mut().zip(sums) {
                *result = simd.to_array(sum);
            }
            let first = strip.columns.start + panel * PANEL;
            for (&row, result) in rows.iter().zip(&results) {
                let start = row as usize * out_stride + first;
                // SAFETY: strips do not overlap, and this is the only slice that the task holds.
                let out = unsafe { out.slice(start..start + PANEL.min(strip.columns.end - first)) };
                match out.first_chunk_mut() {
                    Some(whole) => *whole = *result,
                    None => out.copy_from_slice(&result[..out.len()]),
                }
                if let Some(bias) = bias {
                    out.iter_mut()
                        .zip(&bias[first..])
                        .for_each(|(out, bias)| *out += bias);
                }
            }
        }
    }
}
