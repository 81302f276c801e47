//! One task of a product: some panels of weights, which a few tokens at a time pass over.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::blocks::{Block, Inputs, Multiplicand};
use super::disjoint::Disjoint;
use super::simd::{InstructionSet, PANEL, PanelKernel, Panels};

/// The sums of this many tokens fill AVX2's registers.
pub(super) const TILE_TOKENS: usize = 6;

/// The sums of this many tokens fill AVX-512's registers. Such a tile pays only for weights that
/// take work to unpack.
const WIDE_TILE_TOKENS: usize = 12;

/// From this many tokens on, it pays to unpack each panel once, and not for each tile.
const WIDENING_TOKENS: usize = 24;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

thread_local! {
    /// Room for one panel of unpacked weights.
    static WIDENED: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

/// How far ahead of the arithmetic the weights are requested from memory.
const PREFETCH_BYTES: usize = 2048;

/// What a product's tasks share.
pub(super) struct Operands<'a> {
    pub(super) inputs: Inputs<'a>,
    /// The number of groups in a row of the inputs.
    pub(super) groups: usize,
    /// This many consecutive rows of the output come from one row of the inputs.
    pub(super) fan_out: usize,
    pub(super) bias: Option<&'a [f32]>,
    pub(super) out: Disjoint<'a, f32>,
    pub(super) out_stride: usize,
}

/// The part of the output that one task computes. No two strips of a product share both a row and a
/// column of the output.
pub(super) struct Strip<'a> {
    pub(super) operands: &'a Operands<'a>,
    pub(super) rows: &'a [u32],
    pub(super) panels: Range<usize>,
    /// The columns of the output that these weights fill, counting the panels of other strips too.
    pub(super) columns: Range<usize>,
}

pub(super) fn multiply<B: Block>(isa: InstructionSet, weights: &[B], strip: &Strip<'_>) {
    let panel_blocks = strip.operands.groups / B::GROUPS;
    let weights = &weights[strip.panels.start * panel_blocks..strip.panels.end * panel_blocks];
    if !B::IS_QUANTIZED || strip.rows.len() < WIDENING_TOKENS {
        multiply_tiles(isa, weights, strip);
        return;
    }

    WIDENED.with_borrow_mut(|lines| {
        let bytes = panel_blocks * size_of::<B::Wide>();
        let needed_lines = bytes.div_ceil(size_of::<CacheLine>());
        if lines.len() < needed_lines {
            lines.resize(needed_lines, CacheLine::zeroed());
        }
        let wide: &mut [B::Wide] = cast_slice_mut(&mut cast_slice_mut::<_, u8>(lines)[..bytes]);

        for (panel, blocks) in strip.panels.clone().zip(weights.chunks(panel_blocks)) {
            isa.run_on_panels(Widen { blocks, wide });
            let one_panel = Strip {
                panels: panel..panel + 1,
                columns: strip.columns.clone(),
                ..*strip
            };
            multiply_tiles(isa, wide, &one_panel);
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

/// Passes over the weights once for each tile of tokens. `weights` has just the strip's panels.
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
            11.. if B::IS_QUANTIZED && isa.is_wide() => {
                isa.run_wide(Tokens::<B, WIDE_TILE_TOKENS>(tile));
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
    /// Only the first tile prefetches, since later ones find the weights in the cache.
    is_first: bool,
}

/// Computes a tile's first `T` rows. If it has fewer, the last is computed again, and those results
/// are dropped.
struct Tokens<'a, B, const T: usize>(Tile<'a, B>);

impl<B: Multiplicand, const T: usize> Tokens<'_, B, T> {
    /// Returns the number of rows that it has covered.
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
            let row = rows[token.min(rows.len() - 1)] as usize;
            &B::inputs(inputs)[row / fan_out * groups..][..groups]
        });
        let panel_blocks = groups / B::GROUPS;
        let group_bytes = size_of::<B>() / B::GROUPS;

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
                                let offset = group * group_bytes + offset;
                                simd.prefetch(ahead.wrapping_byte_add(offset));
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
                let len = PANEL.min(strip.columns.end - first);
                // SAFETY: strips do not overlap, and this is the only slice that the task holds.
                let out = unsafe { out.slice(start..start + len) };
                match out.first_chunk_mut() {
                    Some(whole) => *whole = *result,
                    None => out.copy_from_slice(&result[..out.len()]),
                }
                if let Some(bias) = bias {
                    for (out, bias) in out.iter_mut().zip(&bias[first..]) {
                        *out += bias;
                    }
                }
            }
        }
    }
}
