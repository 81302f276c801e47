//! The form that every quantized format comes down to, and the rounding into it that every back end shares.

use std::array::from_fn;

use half::f16;

use super::{BLOCK, to_finite_f16};

/// A weight is `unit * scale * level + offset_unit * offset`, with the scale and the offset of its half of the group.
/// In the formats whose blocks have several groups, those share their units.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group {
    pub unit: f16,
    pub offset_unit: f16,
    pub scales: [i8; 2],
    pub offsets: [i8; 2],
    pub levels: [i8; BLOCK],
}

impl Group {
    /// Levels from -127 to 127.
    pub fn q8_0(block: &[f32; BLOCK]) -> Self {
        let unit = extreme(block).abs() / 127.0;
        let inverse = reciprocal(unit);
        Self::plain(unit, block.map(|value| (value * inverse).round() as i8))
    }

    /// Levels from -8 to 7. The unit's sign puts the largest magnitude on -8, the level that has no opposite.
    pub(super) fn q4_0(block: &[f32; BLOCK]) -> Self {
        let unit = extreme(block) / -8.0;
        let inverse = reciprocal(unit);
        Self::plain(
            unit,
            block.map(|value| ((value * inverse + 8.5) as i8).min(15) - 8),
        )
    }

    pub fn plain(unit: f32, levels: [i8; BLOCK]) -> Self {
        Self {
            unit: to_finite_f16(unit),
            scales: [1; 2],
            levels,
            ..Self::default()
        }
    }

    pub fn to_f32(&self) -> [f32; BLOCK] {
        let scales = self
            .scales
            .map(|scale| self.unit.to_f32() * f32::from(scale));
        let offsets = self
            .offsets
            .map(|offset| self.offset_unit.to_f32() * f32::from(offset));
        from_fn(|at| scales[2 * at / BLOCK] * f32::from(self.levels[at]) + offsets[2 * at / BLOCK])
    }
}

/// The first value of the largest magnitude.
fn extreme(block: &[f32; BLOCK]) -> f32 {
    block.iter().fold(0.0, |best, &value| {
        if value.abs() > best.abs() {
            value
        } else {
            best
        }
    })
}

fn reciprocal(unit: f32) -> f32 {
    if unit.is_normal() { unit.recip() } else { 0.0 }
}
