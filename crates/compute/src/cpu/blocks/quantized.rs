//! Blocks of quantized weights, which are multiplied in integers.

use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::levels::{Levels, PAIRS};
use super::{Block, Inputs};
use crate::cpu::simd::{PANEL, Panels, ROUNDER};
use crate::{BLOCK, Group, Part};

/// Activations as 16-bit integers, which keep outliers and their neighbours alike, and whose products never saturate.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::cpu) struct IntegerInput {
    pairs: [[i16; 2]; PAIRS],
    scale: f32,
    /// What the weights' offsets multiply.
    sum: f32,
    half_sums: [f32; 2],
}

impl IntegerInput {
    #[inline(always)]
    pub(in crate::cpu) fn quantize(&mut self, values: &[f32; BLOCK]) {
        // Comparing bits vectorizes, and carries a NaN into the scale. The floor keeps the reciprocal finite.
        let mut largest = 1e-30_f32.to_bits();
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        self.scale = f32::from_bits(largest) / f32::from(i16::MAX);
        let (inverse, levels) = (self.scale.recip(), self.pairs.as_flattened_mut());
        for (level, value) in levels.iter_mut().zip(values) {
            *level = (value * inverse + ROUNDER).to_bits() as i16;
        }
        for (half_sum, half) in self.half_sums.iter_mut().zip(levels.chunks_exact(BLOCK / 2)) {
            let mut sum = 0;
            for &level in half {
                sum += i32::from(level);
            }
            *half_sum = sum as f32 * self.scale;
        }
        self.sum = self.half_sums[0] + self.half_sums[1];
    }
}

/// A group has `SCALES` scales, and as many offsets if `OFFSETS` is one. Without scales, the units apply as they are.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(in crate::cpu) struct QuantizedBlock<L, const GROUPS: usize, const SCALES: usize, const OFFSETS: usize> {
    units: [f16; PANEL],
    offset_units: [[f16; PANEL]; OFFSETS],
    scales: [[[i8; PANEL]; SCALES]; GROUPS],
    offsets: [[[[i8; PANEL]; SCALES]; GROUPS]; OFFSETS],
    levels: [L; GROUPS],
}

// SAFETY: every field is `Pod`, has an even size and aligns to at most two bytes, so there is no padding.
unsafe impl<L: Levels, const GROUPS: usize, const SCALES: usize, const OFFSETS: usize> Pod
    for QuantizedBlock<L, GROUPS, SCALES, OFFSETS>
{
}

impl<L: Levels, const GROUPS: usize, const SCALES: usize, const OFFSETS: usize> Block
    for QuantizedBlock<L, GROUPS, SCALES, OFFSETS>
{
    const GROUPS: usize = GROUPS;
    const IS_QUANTIZED: bool = true;

    type Input = IntegerInput;

    fn inputs<'a>(inputs: Inputs<'a>) -> &'a [IntegerInput] {
        inputs.integers
    }

    fn pack(part: Part<'_>, rows: Range<usize>, panel: &mut [Self]) -> io::Result<()> {
        for (row, groups) in part.groups(rows)?.chunks(panel.len() * GROUPS).enumerate() {
            for (index, group) in groups.iter().enumerate() {
                let (block, index) = (&mut panel[index / GROUPS], index % GROUPS);
                block.units[row] = group.unit;
                block.scales[index].iter_mut().zip(group.scales).for_each(|(scales, scale)| scales[row] = scale);
                for (units, offsets) in block.offset_units.iter_mut().zip(&mut block.offsets) {
                    units[row] = group.offset_unit;
                    offsets[index].iter_mut().zip(group.offsets).for_each(|(offsets, offset)| offsets[row] = offset);
                }
                block.levels[index].set_row(row, &group.levels);
            }
        }
        Ok(())
    }

    fn unpack(&self, row: usize, group: usize) -> [f32; BLOCK] {
        let halves = |all: &[[i8; PANEL]; SCALES]| [all.first(), all.last()].map(|all| all.map_or(1, |all| all[row]));
        let group = Group {
            unit: self.units[row],
            offset_unit: self.offset_units.first().map_or(f16::ZERO, |units| units[row]),
            scales: halves(&self.scales[group]),
            offsets: self.offsets.first().map_or([0; 2], |offsets| halves(&offsets[group])),
            levels: self.levels[group].row(row),
        };
        group.to_f32()
    }

    #[inline(always)]
    fn accumulate<P: Panels, const T: usize>(
        &self,
        simd: P,
        group: usize,
        inputs: [&IntegerInput; T],
        sums: &mut [P::Floats; T],
    ) {
        let mut dots = [simd.zero_ints(); T];
        // Spelt out, since each pair's shifts must be constants and the compiler will not unroll this much.
        macro_rules! add_pairs {
            ($($pair:literal)*) => {$(
                let weights = self.levels[group].load(simd, $pair);
                for (dot, input) in dots.iter_mut().zip(inputs) {
                    *dot = simd.dot_pairs(weights, &input.pairs[$pair], *dot);
                }
            )*};
        }
        add_pairs!(0 1 2 3 4 5 6 7);
        if SCALES == 2 {
            self.add_scaled(simd, [group, 0], std::mem::replace(&mut dots, [simd.zero_ints(); T]), inputs, sums);
        }
        add_pairs!(8 9 10 11 12 13 14 15);
        self.add_scaled(simd, [group, usize::from(SCALES == 2)], dots, inputs, sums);
    }
}

impl<L, const GROUPS: usize, const SCALES: usize, const OFFSETS: usize> QuantizedBlock<L, GROUPS, SCALES, OFFSETS> {
    /// `dots` are of a run of a group's columns that share a scale.
    #[inline(always)]
    fn add_scaled<P: Panels, const T: usize>(
        &self,
        simd: P,
        [group, run]: [usize; 2],
        dots: [P::Ints; T],
        inputs: [&IntegerInput; T],
        sums: &mut [P::Floats; T],
    ) {
        let scales = scaled(simd, &self.units, self.scales[group].get(run));
        for token in 0..T {
            let scale = simd.mul(scales, simd.splat(inputs[token].scale));
            sums[token] = simd.mul_add(simd.to_floats(dots[token]), scale, sums[token]);
        }
        for (units, offsets) in self.offset_units.iter().zip(&self.offsets) {
            let offsets = scaled(simd, units, offsets[group].get(run));
            for (sum, input) in sums.iter_mut().zip(inputs) {
                *sum =
                    simd.mul_add(offsets, simd.splat(if SCALES == 2 { input.half_sums[run] } else { input.sum }), *sum);
            }
        }
    }
}

#[inline(always)]
fn scaled<P: Panels>(simd: P, units: &[f16; PANEL], factors: Option<&[i8; PANEL]>) -> P::Floats {
    match factors {
        Some(factors) => simd.mul(simd.load_f16(units), simd.load_i8(factors)),
        None => simd.load_f16(units),
    }
}
