//! The packed layout of each weight format, and its innermost product.
//!
//! A block is 16 outputs by 32 columns, arranged so that vector lanes hold different outputs. Nothing is summed across
//! lanes, so each output adds up its columns in one order, however many tokens share the tile.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::simd::{LANES, ROUNDER, Simd};
use crate::weights::{BLOCK, Quantized, to_finite_f16};

/// The number of outputs in a block: two vectors.
pub(super) const PANEL: usize = 2 * LANES;

/// The running sums of one panel for `T` tokens.
pub(super) type Sums<S, const T: usize> = [[<S as Simd>::F32s; 2]; T];

pub(super) trait Block: Pod + Send + Sync {
    /// One token's activations for the block's columns.
    type Input: Sync;

    fn pack(rows: &[[f32; BLOCK]; PANEL]) -> Self;

    fn unpack(&self, row: usize) -> [f32; BLOCK];

    fn accumulate<S: Simd, const T: usize>(&self, simd: S, inputs: [&Self::Input; T], sums: &mut Sums<S, T>);
}

/// A float type in which weights are kept as they are.
pub(super) trait Float: Pod + Send + Sync {
    fn narrow(value: f32) -> Self;

    fn widen(self) -> f32;

    /// Where in a column `load` expects this row.
    fn slot(row: usize) -> usize {
        row
    }

    fn load<S: Simd>(simd: S, column: &[Self; PANEL]) -> [S::F32s; 2];
}

impl Float for f32 {
    fn narrow(value: f32) -> Self {
        value
    }

    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, column: &[f32; PANEL]) -> [S::F32s; 2] {
        let halves = column.as_chunks().0;
        [simd.load(&halves[0]), simd.load(&halves[1])]
    }
}

impl Float for f16 {
    fn narrow(value: f32) -> Self {
        to_finite_f16(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, column: &[f16; PANEL]) -> [S::F32s; 2] {
        let halves = column.as_chunks().0;
        [simd.load_f16(&halves[0]), simd.load_f16(&halves[1])]
    }
}

impl Float for bf16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn slot(row: usize) -> usize {
        2 * (row % LANES) + row / LANES
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, column: &[bf16; PANEL]) -> [S::F32s; 2] {
        simd.load_bf16(column)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct FloatBlock<F>([[F; PANEL]; BLOCK]);

impl<F: Float> Block for FloatBlock<F> {
    type Input = [f32; BLOCK];

    fn pack(rows: &[[f32; BLOCK]; PANEL]) -> Self {
        let mut block = Self::zeroed();
        for (row, values) in rows.iter().enumerate() {
            for (column, &value) in block.0.iter_mut().zip(values) {
                column[F::slot(row)] = F::narrow(value);
            }
        }
        block
    }

    fn unpack(&self, row: usize) -> [f32; BLOCK] {
        from_fn(|column| self.0[column][F::slot(row)].widen())
    }

    #[inline(always)]
    fn accumulate<S: Simd, const T: usize>(&self, simd: S, inputs: [&[f32; BLOCK]; T], sums: &mut Sums<S, T>) {
        for (index, column) in self.0.iter().enumerate() {
            let [low, high] = F::load(simd, column);
            for (sums, input) in sums.iter_mut().zip(inputs) {
                let x = simd.splat(input[index]);
                *sums = [simd.mul_add(low, x, sums[0]), simd.mul_add(high, x, sums[1])];
            }
        }
    }
}

/// Activations as 16-bit integers. AVX2 multiplies these as fast as signed bytes, and they can never saturate.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct IntegerInput {
    pairs: [[i16; 2]; BLOCK / 2],
    scale: f32,
}

impl IntegerInput {
    #[inline(always)]
    pub(super) fn quantize(&mut self, values: &[f32; BLOCK]) {
        // Comparing bits vectorizes, and carries a NaN into the scale. The floor keeps the reciprocal finite.
        let mut largest = 1e-30_f32.to_bits();
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        self.scale = f32::from_bits(largest) / f32::from(i16::MAX);
        let inverse = self.scale.recip();
        for (level, value) in self.pairs.as_flattened_mut().iter_mut().zip(values) {
            *level = (value * inverse + ROUNDER).to_bits() as i16;
        }
    }
}

/// The integer levels of a quantized block.
pub(super) trait Levels: Pod + Send + Sync {
    fn quantize(values: &[f32; BLOCK]) -> Quantized;

    fn get(&self, row: usize, column: usize) -> i8;

    /// The level must still be zero.
    fn set(&mut self, row: usize, column: usize, level: i8);

    /// Columns `4 * quad + 2 * pair` and the next, side by side, for the low and the high outputs.
    fn load<S: Simd>(&self, simd: S, quad: usize, pair: usize) -> [S::I16s; 2];
}

/// Indexed by column pair, vector and lane.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Bytes([[[i8; 2 * LANES]; 2]; BLOCK / 2]);

fn lane(row: usize, column: usize) -> usize {
    2 * (row % LANES) + column % 2
}

impl Levels for Bytes {
    fn quantize(values: &[f32; BLOCK]) -> Quantized {
        Quantized::q8_0(values)
    }

    fn get(&self, row: usize, column: usize) -> i8 {
        self.0[column / 2][row / LANES][lane(row, column)]
    }

    fn set(&mut self, row: usize, column: usize, level: i8) {
        self.0[column / 2][row / LANES][lane(row, column)] = level;
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, quad: usize, pair: usize) -> [S::I16s; 2] {
        let [low, high] = &self.0[2 * quad + pair];
        [simd.load_i8(low), simd.load_i8(high)]
    }
}

/// Indexed by column quad and lane. A lane's four nibbles belong to two column pairs of two vectors.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Nibbles([[u16; 2 * LANES]; BLOCK / 4]);

impl Nibbles {
    fn shift(row: usize, column: usize) -> usize {
        4 * (column % 4 / 2 * 2 + row / LANES)
    }
}

impl Levels for Nibbles {
    fn quantize(values: &[f32; BLOCK]) -> Quantized {
        Quantized::q4_0(values)
    }

    fn get(&self, row: usize, column: usize) -> i8 {
        ((self.0[column / 4][lane(row, column)] >> Self::shift(row, column)) as i8) << 4 >> 4
    }

    fn set(&mut self, row: usize, column: usize, level: i8) {
        self.0[column / 4][lane(row, column)] |= (level as u16 & 0xf) << Self::shift(row, column);
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, quad: usize, pair: usize) -> [S::I16s; 2] {
        [simd.load_nibble(&self.0[quad], 2 * pair), simd.load_nibble(&self.0[quad], 2 * pair + 1)]
    }
}

#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(super) struct QuantizedBlock<L> {
    scales: [f16; PANEL],
    levels: L,
}

// SAFETY: both fields are `Pod`, and both kinds of levels have an even size and align to at most two, so no padding.
unsafe impl<L: Levels> Pod for QuantizedBlock<L> {}

impl<L: Levels> Block for QuantizedBlock<L> {
    type Input = IntegerInput;

    fn pack(rows: &[[f32; BLOCK]; PANEL]) -> Self {
        let mut block = Self::zeroed();
        for (row, values) in rows.iter().enumerate() {
            let Quantized { scale, levels } = L::quantize(values);
            block.scales[row] = scale;
            levels.into_iter().enumerate().for_each(|(column, level)| block.levels.set(row, column, level));
        }
        block
    }

    fn unpack(&self, row: usize) -> [f32; BLOCK] {
        Quantized { scale: self.scales[row], levels: from_fn(|column| self.levels.get(row, column)) }.to_f32()
    }

    #[inline(always)]
    fn accumulate<S: Simd, const T: usize>(&self, simd: S, inputs: [&IntegerInput; T], sums: &mut Sums<S, T>) {
        let mut dots = [[simd.zero_i32s(); 2]; T];
        for quad in 0..BLOCK / 4 {
            for pair in 0..2 {
                let [low, high] = self.levels.load(simd, quad, pair);
                for (dots, input) in dots.iter_mut().zip(inputs) {
                    let x = simd.splat_pair(&input.pairs[2 * quad + pair]);
                    *dots = [simd.dot_pairs(low, x, dots[0]), simd.dot_pairs(high, x, dots[1])];
                }
            }
        }
        for (half, scales) in f16::load(simd, &self.scales).into_iter().enumerate() {
            for token in 0..T {
                let scale = simd.mul(scales, simd.splat(inputs[token].scale));
                sums[token][half] = simd.mul_add(simd.to_f32s(dots[token][half]), scale, sums[token][half]);
            }
        }
    }
}
