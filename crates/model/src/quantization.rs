//! Which format each matrix is kept in.

use reflexd_compute::WeightFormat;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quantization {
    /// Keep the checkpoint's own type.
    #[default]
    None,
    Q8_0,
    Q4_0,
}

/// How much rounding a matrix can bear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tolerance {
    FourBits,
    /// The embeddings suffer most from four bits.
    EightBits,
    /// A small matrix that chooses experts or sets a decay. Rounding it would save little and cost
    /// much.
    Exact,
}

impl Quantization {
    /// The format in which to keep a matrix that its file has as `in_file`.
    pub(crate) fn format(self, in_file: WeightFormat, tolerance: Tolerance) -> WeightFormat {
        if in_file.is_quantized() {
            return in_file;
        }
        match (self, tolerance) {
            (Self::None, _) | (_, Tolerance::Exact) => in_file,
            (Self::Q4_0, Tolerance::FourBits) => WeightFormat::Q4_0,
            (Self::Q4_0 | Self::Q8_0, _) => WeightFormat::Q8_0,
        }
    }
}
