//! The form that every quantized format comes down to, and the rounding into it that every back end
//! shares.

use std::array::from_fn;

use half::f16;

use crate::float::to_finite_f16;

/// The number of consecutive weights in a [`Group`].
pub const GROUP_WEIGHTS: usize = 32;

/// 32 consecutive weights of a row. Each is `unit * scale * level + offset_unit * offset`, with the
/// scale and the offset of its half of the group.
///
/// In GGML's terms `unit` is `d`, `offset_unit` is `m` or `-dmin`, and the levels are the `qs`. In
/// the formats whose blocks have several groups, those groups share their units.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group {
    pub unit: f16,
    pub offset_unit: f16,
    pub scales: [i8; 2],
    pub offsets: [i8; 2],
    pub levels: [i8; GROUP_WEIGHTS],
}

impl Group {
    /// Quantizes to levels from -127 to 127.
    pub fn q8_0(block: &[f32; GROUP_WEIGHTS]) -> Self {
        let unit = extreme(block).abs() / 127.0;
        let inverse = reciprocal(unit);
        Self::plain(unit, block.map(|value| (value * inverse).round() as i8))
    }

    /// Quantizes to levels from -8 to 7. The unit's sign puts the largest magnitude on -8, the
    /// level that has no opposite.
    pub(crate) fn q4_0(block: &[f32; GROUP_WEIGHTS]) -> Self {
        let unit = extreme(block) / -8.0;
        let inverse = reciprocal(unit);
        let levels = block.map(|value| ((value * inverse + 8.5) as i8).min(15) - 8);
        Self::plain(unit, levels)
    }

    /// A group whose weights are simply `unit * level`.
    pub fn plain(unit: f32, levels: [i8; GROUP_WEIGHTS]) -> Self {
        Self {
            unit: to_finite_f16(unit),
            scales: [1; 2],
            levels,
            ..Self::default()
        }
    }

    pub fn to_f32(&self) -> [f32; GROUP_WEIGHTS] {
        let unit = self.unit.to_f32();
        let offset_unit = self.offset_unit.to_f32();
        let scales = self.scales.map(|scale| unit * f32::from(scale));
        let offsets = self.offsets.map(|offset| offset_unit * f32::from(offset));
        from_fn(|column| {
            let half = 2 * column / GROUP_WEIGHTS;
            scales[half] * f32::from(self.levels[column]) + offsets[half]
        })
    }
}

/// The first value of the largest magnitude.
fn extreme(block: &[f32; GROUP_WEIGHTS]) -> f32 {
    let mut best = 0.0_f32;
    for &value in block {
        if value.abs() > best.abs() {
            best = value;
        }
    }
    best
}

fn reciprocal(unit: f32) -> f32 {
    if unit.is_normal() { unit.recip() } else { 0.0 }
}
