//! Weight formats, which files and back ends share, and where a back end gets its matrices from.
//!
//! Internal to reflexd. Its interface may change in any release.

mod ggml;
mod group;

use std::array::from_fn;
use std::io;
use std::ops::Range;

use half::{bf16, f16};

pub use self::ggml::UNEVEN_LEVELS;
pub use self::group::Group;

/// The number of consecutive weights in a [`Group`].
pub const BLOCK: usize = 32;

/// In a product, each part of a matrix but the last has a multiple of this many rows.
pub const PART_ROWS: usize = 32;

/// A matrix that can be read a few rows at a time, so that loading needs little more memory than its result.
pub trait MatrixSource: Sync {
    fn rows(&self) -> usize;

    fn columns(&self) -> usize;

    /// Fills `out` with whole rows, from `first_row` on. Every value is finite.
    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()>;

    /// The same rows without any rounding, if they are quantized already.
    fn read_groups(&self, _rows: Range<usize>) -> Option<io::Result<Vec<Group>>> {
        None
    }
}

/// Some rows of a matrix, and the format to keep them in. That is the source's own, a float, Q8_0 or Q4_0.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub source: &'a dyn MatrixSource,
    pub format: WeightFormat,
}

impl Part<'_> {
    /// Those of `rows` that exist.
    pub fn floats(&self, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let mut values = vec![0.0; self.clip(&rows).len() * self.source.columns()];
        if !values.is_empty() {
            self.source.read(rows.start, &mut values)?;
        }
        Ok(values)
    }

    /// Likewise, with each row padded to whole groups.
    pub fn groups(&self, rows: Range<usize>) -> io::Result<Vec<Group>> {
        self.source
            .read_groups(self.clip(&rows))
            .unwrap_or_else(|| {
                let quantize = if self.format == WeightFormat::Q4_0 {
                    Group::q4_0
                } else {
                    Group::q8_0
                };
                let values = self.floats(rows)?;
                let blocks = values
                    .chunks(self.source.columns())
                    .flat_map(|row| row.chunks(BLOCK));
                Ok(blocks
                    .map(|block| {
                        quantize(&from_fn(|column| block.get(column).copied().unwrap_or(0.0)))
                    })
                    .collect())
            })
    }

    fn clip(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start.min(self.source.rows())..rows.end.min(self.source.rows())
    }
}

/// How numbers are kept, in a file or on a back end. The quantized formats are GGML's types of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
}

impl WeightFormat {
    pub fn is_quantized(self) -> bool {
        self.block_weights() > 1
    }

    /// A row in a file has a multiple of so many.
    pub fn block_weights(self) -> usize {
        self.block().0
    }

    /// What this many weights take in a file, and within 3% of what they take on a back end.
    pub fn bytes(self, weights: usize) -> usize {
        let (block_weights, block_bytes) = self.block();
        weights.div_ceil(block_weights) * block_bytes
    }

    fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::Bf16 => (1, 2),
            Self::Q8_0 => (BLOCK, 34),
            Self::Q4_0 | Self::Iq4Nl => (BLOCK, 18),
            Self::Q4_1 => (BLOCK, 20),
            Self::Q5_0 => (BLOCK, 22),
            Self::Q5_1 => (BLOCK, 24),
            Self::Q2K => (8 * BLOCK, 84),
            Self::Q3K => (8 * BLOCK, 110),
            Self::Q4K => (8 * BLOCK, 144),
            Self::Q5K => (8 * BLOCK, 176),
            Self::Q6K => (8 * BLOCK, 210),
            Self::Iq4Xs => (8 * BLOCK, 136),
        }
    }

    /// The groups in some whole blocks of a quantized format.
    pub fn groups(self, bytes: &[u8]) -> impl Iterator<Item = Group> {
        let (block_weights, block_bytes) = self.block();
        let indices = 0..block_weights / BLOCK;
        bytes
            .chunks_exact(block_bytes)
            .flat_map(move |block| indices.clone().map(move |at| ggml::group(self, block, at)))
    }

    /// `bytes` are as in a file, and hold as many numbers as `out`.
    #[inline(always)]
    pub fn decode<T>(self, bytes: &[u8], out: &mut [T], convert: impl Fn(f32) -> T) {
        assert_eq!(bytes.len(), self.bytes(out.len()));
        let (halves, wholes) = (bytes.as_chunks().0, bytes.as_chunks().0);
        let out = out.iter_mut();
        match self {
            Self::F32 => out
                .zip(wholes)
                .for_each(|(out, &raw)| *out = convert(f32::from_le_bytes(raw))),
            Self::F16 => out
                .zip(halves)
                .for_each(|(out, &raw)| *out = convert(f16::from_le_bytes(raw).to_f32())),
            Self::Bf16 => out
                .zip(halves)
                .for_each(|(out, &raw)| *out = convert(bf16::from_le_bytes(raw).to_f32())),
            _ => out
                .zip(self.groups(bytes).flat_map(|group| group.to_f32()))
                .for_each(|(out, x)| *out = convert(x)),
        }
    }

    pub fn all_finite(self, bytes: &[u8]) -> bool {
        // An infinity or a NaN has every bit of its exponent set, and those are all in the top two bytes.
        let exponent: u16 = if matches!(self, Self::F32 | Self::Bf16) {
            0x7f80
        } else {
            0x7c00
        };
        let is_finite = |top| u16::from_le_bytes(top) & exponent != exponent;
        match self {
            Self::F32 => bytes
                .as_chunks()
                .0
                .iter()
                .fold(true, |all, &[_, _, c, d]| all & is_finite([c, d])),
            Self::F16 | Self::Bf16 => bytes
                .as_chunks()
                .0
                .iter()
                .fold(true, |all, &top| all & is_finite(top)),
            _ => bytes
                .chunks_exact(self.block().1)
                .flat_map(|block| ggml::units(self, block))
                .all(f16::is_finite),
        }
    }

    /// The nearest value that a float format holds.
    #[inline]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F16 => to_finite_f16(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            _ => value,
        }
    }
}

/// Saturates instead of overflowing, and maps NaN to a number too.
#[inline]
pub fn to_finite_f16(value: f32) -> f16 {
    let limit = f16::MAX.to_f32_const();
    f16::from_f32(if value.abs() <= limit {
        value
    } else {
        limit.copysign(value)
    })
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::WeightFormat::{Bf16, F16, F32, Q6K};

    #[test]
    fn every_number_is_finite_just_if_half_says_so() {
        for bits in 0..=u16::MAX {
            let [low, high] = bits.to_le_bytes();
            assert_eq!(
                F16.all_finite(&[0, 0, low, high]),
                f16::from_bits(bits).is_finite()
            );
            assert_eq!(
                Bf16.all_finite(&[low, high, 0, 0]),
                bf16::from_bits(bits).is_finite()
            );
            assert_eq!(
                F32.all_finite(&[255, 255, low, high]),
                bf16::from_bits(bits).is_finite()
            );
            assert_eq!(
                Q6K.all_finite(&[&[255; 208][..], &[low, high]].concat()),
                f16::from_bits(bits).is_finite()
            );
        }
    }
}
