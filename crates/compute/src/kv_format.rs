//! How keys and values are kept: mostly as integers, with one range for each head of each token.
//!
//! Keys have a few channels far larger than the rest. As `f16` those keep only 11 bits, which is
//! enough to move SmolLM2's log-probabilities by 0.035; as integers they keep 16. Values have no
//! such channels, and at 16 bits stay `f16`.

use half::f16;

use reflexd_quant::to_finite_f16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvFormat {
    #[default]
    Bits16,
    Bits8,
}

impl KvFormat {
    /// The highest level, which stands for a number as large as the head's range.
    pub(crate) const fn levels(self) -> f32 {
        match self {
            Self::Bits16 => i16::MAX as f32,
            Self::Bits8 => i8::MAX as f32,
        }
    }

    /// Quantizes one head, and returns its range and its levels. A number is then
    /// `level * range / levels()`.
    #[inline(always)]
    pub(crate) fn quantize(self, head: &[f32]) -> (f16, impl Iterator<Item = i16>) {
        let largest = head
            .iter()
            .fold(0.0, |largest, value| value.abs().max(largest));
        // The range is a little more than the largest magnitude, so that rounding the range never
        // clips it.
        let range = to_finite_f16(largest * 1.001 + f16::MIN_POSITIVE_SUBNORMAL.to_f32_const());
        let inverse = self.levels() / range.to_f32();
        let highest = self.levels() as i16;
        let lowest = -highest - 1;
        let levels = head.iter().map(move |value| {
            let rounded = (value * inverse + 0.5_f32.copysign(*value)) as i16;
            rounded.clamp(lowest, highest)
        });
        (range, levels)
    }
}
