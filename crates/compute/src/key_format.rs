//! How a key is kept in 16 bits: as integers, with one range for each head of each token.
//!
//! Keys have a few channels far larger than the rest. As `f16` those keep only 11 bits, which is enough to move
//! SmolLM2's log-probabilities by 0.035; as integers they keep 16. Values have no such channels and stay `f16`.

use half::f16;

use crate::weights::to_finite_f16;

/// The level that stands for the whole range.
pub(crate) const KEY_LEVELS: f32 = i16::MAX as f32;

/// A key is `level * range / KEY_LEVELS`. Returns the range and the levels.
#[inline(always)]
pub(crate) fn quantize_key(key: &[f32]) -> (f16, impl Iterator<Item = i16>) {
    let largest = key.iter().fold(0.0, |largest, value| value.abs().max(largest));
    // A little more than the largest, so that rounding the range never clips it.
    let range = to_finite_f16(largest * 1.001 + f16::MIN_POSITIVE_SUBNORMAL.to_f32_const());
    let inverse = KEY_LEVELS / range.to_f32();
    (range, key.iter().map(move |value| (value * inverse + 0.5_f32.copysign(*value)) as i16))
}
