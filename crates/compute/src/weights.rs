//! Weight formats, and the rounding that every back end shares.

use std::io;

use half::{bf16, f16};

/// The number of consecutive weights that share a scale.
pub const BLOCK: usize = 32;

/// A matrix that can be read a few rows at a time, so that loading needs little more memory than its result.
pub trait MatrixSource: Sync {
    fn rows(&self) -> usize;

    fn columns(&self) -> usize;

    /// Fills `out` with whole rows, from `first_row` on. Every value is finite.
    fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()>;
}

/// How a back end keeps a matrix. The quantized formats round as GGML's types of the same names do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    F32,
    F16,
    Bf16,
    Q8_0,
    Q4_0,
}

impl WeightFormat {
    /// The memory that this many weights take.
    pub fn bytes(self, weights: usize) -> usize {
        let block_bytes = match self {
            Self::F32 => 4 * BLOCK,
            Self::F16 | Self::Bf16 => 2 * BLOCK,
            Self::Q8_0 => 2 + BLOCK,
            Self::Q4_0 => 2 + BLOCK / 2,
        };
        weights.div_ceil(BLOCK) * block_bytes
    }

    /// The nearest values that this format holds.
    pub(crate) fn round(self, block: &[f32; BLOCK]) -> [f32; BLOCK] {
        match self {
            Self::F32 => *block,
            Self::F16 => block.map(|value| to_finite_f16(value).to_f32()),
            Self::Bf16 => block.map(|value| bf16::from_f32(value).to_f32()),
            Self::Q8_0 => Quantized::q8_0(block).to_f32(),
            Self::Q4_0 => Quantized::q4_0(block).to_f32(),
        }
    }
}

/// One block of weights as small integers and their scale.
pub struct Quantized {
    pub scale: f16,
    pub levels: [i8; BLOCK],
}

impl Quantized {
    /// Levels from -127 to 127.
    pub fn q8_0(block: &[f32; BLOCK]) -> Self {
        let scale = extreme(block).abs() / 127.0;
        let inverse = reciprocal(scale);
        Self { scale: to_finite_f16(scale), levels: block.map(|value| (value * inverse).round() as i8) }
    }

    /// Levels from -8 to 7. The scale's sign puts the largest magnitude on -8, the level that has no opposite.
    pub fn q4_0(block: &[f32; BLOCK]) -> Self {
        let scale = extreme(block) / -8.0;
        let inverse = reciprocal(scale);
        Self { scale: to_finite_f16(scale), levels: block.map(|value| ((value * inverse + 8.5) as i8).min(15) - 8) }
    }

    pub(crate) fn to_f32(&self) -> [f32; BLOCK] {
        let scale = self.scale.to_f32();
        self.levels.map(|level| f32::from(level) * scale)
    }
}

/// The first value of the largest magnitude.
fn extreme(block: &[f32; BLOCK]) -> f32 {
    block.iter().fold(0.0, |best, &value| if value.abs() > best.abs() { value } else { best })
}

fn reciprocal(scale: f32) -> f32 {
    if scale.is_normal() { scale.recip() } else { 0.0 }
}

/// Saturates instead of overflowing, and maps NaN to a number too.
pub(crate) fn to_finite_f16(value: f32) -> f16 {
    let limit = f16::MAX.to_f32_const();
    f16::from_f32(if value.abs() <= limit { value } else { limit.copysign(value) })
}
