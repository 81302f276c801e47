//! Rounding to `f16` that never gives an infinity or a NaN.

use half::f16;

/// Rounds to `f16`. A value that is too large saturates, and so does a NaN.
#[inline]
pub fn to_finite_f16(value: f32) -> f16 {
    let limit = f16::MAX.to_f32_const();
    let clamped = if value.abs() <= limit {
        value
    } else {
        limit.copysign(value)
    };
    f16::from_f32(clamped)
}
