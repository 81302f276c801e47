//! Rows of tables that are kept off the device.

use std::time::Duration;

use half::{bf16, f16};

use crate::WeightFormat;

/// The type of a table's numbers, which are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// `bytes` has as many numbers as `out`.
    #[inline(always)]
    pub fn decode<T>(self, bytes: &[u8], out: &mut [T], convert: impl Fn(f32) -> T) {
        assert_eq!(bytes.len(), out.len() * self.bytes());
        let (halves, wholes) = (bytes.as_chunks().0, bytes.as_chunks().0);
        let out = out.iter_mut();
        match self {
            Self::F32 => out.zip(wholes).for_each(|(out, &raw)| *out = convert(f32::from_le_bytes(raw))),
            Self::F16 => out.zip(halves).for_each(|(out, &raw)| *out = convert(f16::from_le_bytes(raw).to_f32())),
            Self::Bf16 => out.zip(halves).for_each(|(out, &raw)| *out = convert(bf16::from_le_bytes(raw).to_f32())),
        }
    }

    pub fn all_finite(self, bytes: &[u8]) -> bool {
        // An infinity or a NaN has every bit of its exponent set, and those are all in the top two bytes.
        let exponent: u16 = if self == Self::F16 { 0x7c00 } else { 0x7f80 };
        let is_finite = |top| u16::from_le_bytes(top) & exponent != exponent;
        match self {
            Self::F32 => bytes.as_chunks().0.iter().fold(true, |all, &[_, _, c, d]| all & is_finite([c, d])),
            Self::F16 | Self::Bf16 => bytes.as_chunks().0.iter().fold(true, |all, &top| all & is_finite(top)),
        }
    }
}

impl From<Float> for WeightFormat {
    fn from(float: Float) -> Self {
        match float {
            Float::F32 => Self::F32,
            Float::F16 => Self::F16,
            Float::Bf16 => Self::Bf16,
        }
    }
}

/// What one step needs of some tables: the same number of rows of each, and no row twice. They may still be on their way.
pub trait HostRows: Send + Sync {
    fn count(&self) -> usize;

    /// Whether `wait` would return at once.
    fn has_arrived(&self, table: usize) -> bool;

    fn wait(&self, table: usize) -> (Float, Vec<&[u8]>);

    /// A back end reports how long its computing stood still for these rows.
    fn note_stall(&self, time: Duration);
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::Float;

    #[test]
    fn every_number_is_finite_just_if_half_says_so() {
        for bits in 0..=u16::MAX {
            let [low, high] = bits.to_le_bytes();
            assert_eq!(Float::F16.all_finite(&[0, 0, low, high]), f16::from_bits(bits).is_finite());
            assert_eq!(Float::Bf16.all_finite(&[low, high, 0, 0]), bf16::from_bits(bits).is_finite());
            assert_eq!(Float::F32.all_finite(&[255, 255, low, high]), bf16::from_bits(bits).is_finite());
        }
    }
}
