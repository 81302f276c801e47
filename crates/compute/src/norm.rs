//! The weights of an RMSNorm.

/// Root-mean-square normalization: `x / sqrt(mean(x²) + epsilon) * gain`.
pub struct Norm<V> {
    pub gain: V,
    pub epsilon: f32,
}
