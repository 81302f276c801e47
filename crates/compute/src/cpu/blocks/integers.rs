//! Activations, quantized to 16-bit integers. That many bits keep an outlier without losing the
//! small numbers beside it.

use bytemuck::{Pod, Zeroable};
use reflexd_quant::GROUP_WEIGHTS;

use super::levels::PAIRS;
use crate::cpu::simd::ROUNDER;

/// The number of groups in a long block, which has 256 weights. GGML calls it a super-block.
pub(in crate::cpu) const LONG_BLOCK_GROUPS: usize = 8;

/// A level times its scale is at most 4,096. With activations whose magnitudes add up to no more
/// than this, and half a unit of rounding in each, the sum over a long block fits in 32 bits.
const MAX_TOTAL: f32 = 520_000.0;

/// 32 activations of one token. Each is its integer times `scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::cpu) struct IntegerInput {
    pub(super) pairs: [[i16; 2]; PAIRS],
    pub(super) scale: f32,
    /// The sum of the activations, which the weights' offsets are multiplied by.
    pub(super) sum: f32,
    /// The sum of each half, for the formats that have an offset for each half.
    pub(super) half_sums: [f32; 2],
}

impl IntegerInput {
    /// Quantizes a single group, or the groups of a long block, with one scale.
    #[inline(always)]
    pub(in crate::cpu) fn quantize(out: &mut [Self], groups: &[[f32; GROUP_WEIGHTS]]) {
        // Comparing bits vectorizes, and carries a NaN into the scale. The floor keeps the
        // reciprocal finite.
        let mut largest = 1e-30_f32.to_bits();
        for value in groups.as_flattened() {
            largest = largest.max(value.abs().to_bits());
        }
        let mut scale = f32::from_bits(largest) / f32::from(i16::MAX);

        if groups.len() > 1 {
            let mut shares = [0.0; GROUP_WEIGHTS];
            for group in groups {
                for (share, value) in shares.iter_mut().zip(group) {
                    *share += value.abs() * MAX_TOTAL.recip();
                }
            }
            let least_safe_scale: f32 = shares.iter().sum();
            scale = f32::from_bits(scale.to_bits().max(least_safe_scale.to_bits()));
        }

        for (out, values) in out.iter_mut().zip(groups) {
            out.round(values, scale);
        }
    }

    #[inline(always)]
    fn round(&mut self, values: &[f32; GROUP_WEIGHTS], scale: f32) {
        let inverse = scale.recip();
        let levels = self.pairs.as_flattened_mut();
        for (level, value) in levels.iter_mut().zip(values) {
            *level = (value * inverse + ROUNDER).to_bits() as i16;
        }

        let halves = levels.chunks_exact(GROUP_WEIGHTS / 2);
        for (half_sum, half) in self.half_sums.iter_mut().zip(halves) {
            let mut sum = 0;
            for &level in half {
                sum += i32::from(level);
            }
            *half_sum = sum as f32 * scale;
        }
        self.scale = scale;
        self.sum = self.half_sums[0] + self.half_sums[1];
    }
}
