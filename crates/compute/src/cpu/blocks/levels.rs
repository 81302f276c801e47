//! The integer levels of 16 outputs by 32 columns. They are loaded two columns at a time, side by
//! side for each output.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use reflexd_quant::{GROUP_WEIGHTS, IQ4_LEVELS};

use crate::cpu::simd::{PANEL, Panels};

pub(super) const PAIRS: usize = GROUP_WEIGHTS / 2;

/// A loop that is spelt out, since each pair's shifts must be constants and the compiler will not
/// unroll this much.
macro_rules! for_pairs {
    ($pair:ident in $($number:literal)* $body:block) => {$({
        let $pair = $number;
        $body
    })*};
}
pub(super) use for_pairs;

/// Levels that can be loaded a pair of columns at a time.
///
/// An implementing type must have an even size and align to at most two bytes, so that a
/// `QuantizedBlock` of it has no padding.
pub(in crate::cpu) trait Pairs: Pod + Send + Sync {
    /// Whether the levels have been multiplied by their scales.
    const IS_SCALED: bool = false;

    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts;
}

/// Levels in a packed form, which can be read and written one output at a time.
pub(in crate::cpu) trait Levels: Pairs {
    fn row(&self, row: usize) -> [i8; GROUP_WEIGHTS];

    fn set_row(&mut self, row: usize, levels: &[i8; GROUP_WEIGHTS]);
}

/// Levels of eight bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::cpu) struct Bytes([[i8; 2 * PANEL]; PAIRS]);

impl Levels for Bytes {
    fn row(&self, row: usize) -> [i8; GROUP_WEIGHTS] {
        from_fn(|column| self.0[column / 2][2 * row + column % 2])
    }

    fn set_row(&mut self, row: usize, levels: &[i8; GROUP_WEIGHTS]) {
        for (pairs, pair) in self.0.iter_mut().zip(levels.chunks(2)) {
            pairs[2 * row..][..2].copy_from_slice(pair);
        }
    }
}

impl Pairs for Bytes {
    #[inline(always)]
    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        simd.load_bytes(&self.0[pair])
    }
}

/// Levels that have been widened to 16 bits and scaled, so that nothing is left to unpack.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::cpu) struct Words([[u16; 2 * PANEL]; PAIRS]);

impl Words {
    /// Unpacks and scales `levels`. `scales` has one entry for the whole group, one for each half
    /// of it, or none.
    #[inline(always)]
    pub(super) fn widen<P: Panels>(
        &mut self,
        simd: P,
        levels: &impl Pairs,
        scales: &[[i8; PANEL]],
    ) {
        for_pairs!(pair in 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 {
            self.0[pair] = cast(levels.load(simd, pair));
        });

        let runs = self.0.chunks_exact_mut(PAIRS / scales.len().max(1));
        for (run, scales) in runs.zip(scales) {
            let factors: [u16; 2 * PANEL] = cast(scales.map(|scale| [i16::from(scale); 2]));
            for words in run {
                for (word, factor) in words.iter_mut().zip(factors) {
                    *word = word.wrapping_mul(factor);
                }
            }
        }
    }
}

impl Pairs for Words {
    const IS_SCALED: bool = true;

    #[inline(always)]
    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        simd.load_words(&self.0[pair])
    }
}

/// A bit plane, which holds `BITS` bits of each level. A word has the bits of consecutive pairs,
/// starting at its low end.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Plane<const BITS: usize>([[u16; 2 * PANEL]; BITS]);

impl<const BITS: usize> Plane<BITS> {
    const MASK: u16 = (1 << BITS) - 1;

    fn get(&self, row: usize, column: usize) -> i8 {
        let bit = column / 2 * BITS;
        // A plane of zero bits has no words.
        let Some(words) = self.0.get(bit / 16) else {
            return 0;
        };
        (words[2 * row + column % 2] >> (bit % 16) & Self::MASK) as i8
    }

    fn set_row(&mut self, row: usize, fields: [i8; GROUP_WEIGHTS]) {
        for (index, words) in self.0.iter_mut().enumerate() {
            for side in 0..2 {
                let field = |bit: usize| {
                    (fields[(16 * index + bit) / BITS * 2 + side] as u16 & Self::MASK) << bit
                };
                words[2 * row + side] = (0..16).step_by(BITS).map(field).sum();
            }
        }
    }

    /// Loads a pair's fields into the lowest bits, with zeros above them.
    #[inline(always)]
    fn at_bottom<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        let words = simd.load_words(&self.0[pair * BITS / 16]);
        simd.and(simd.shift_down(words, pair * BITS % 16), Self::MASK)
    }

    /// Loads a pair's fields into the bits from `first` on, and extends them as signed or unsigned.
    /// The bits below `first` are left arbitrary.
    #[inline(always)]
    fn starting_at_bit<P: Panels>(
        &self,
        simd: P,
        pair: usize,
        first: usize,
        is_signed: bool,
    ) -> P::Shorts {
        let words = simd.load_words(&self.0[pair * BITS / 16]);
        let top = simd.shift_up(words, 16 - BITS - pair * BITS % 16);
        if is_signed {
            simd.shift_down_signed(top, 16 - BITS - first)
        } else {
            simd.shift_down(top, 16 - BITS - first)
        }
    }
}

/// Levels of `LOW + HIGH` bits. Each of those is a power of two, or `HIGH` is zero.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(in crate::cpu) struct Planes<const LOW: usize, const HIGH: usize, const SIGNED: bool> {
    low: Plane<LOW>,
    high: Plane<HIGH>,
}

// SAFETY: both fields are arrays of `u16`, so there is no padding.
unsafe impl<const LOW: usize, const HIGH: usize, const SIGNED: bool> Pod
    for Planes<LOW, HIGH, SIGNED>
{
}

impl<const LOW: usize, const HIGH: usize, const SIGNED: bool> Levels for Planes<LOW, HIGH, SIGNED> {
    fn row(&self, row: usize) -> [i8; GROUP_WEIGHTS] {
        // Shifting the spare bits out and back in extends the sign.
        let spare_bits = if SIGNED { 8 - LOW - HIGH } else { 0 };
        from_fn(|column| {
            let bits = self.low.get(row, column) | self.high.get(row, column) << LOW;
            bits << spare_bits >> spare_bits
        })
    }

    fn set_row(&mut self, row: usize, levels: &[i8; GROUP_WEIGHTS]) {
        self.low.set_row(row, *levels);
        self.high.set_row(row, levels.map(|level| level >> LOW));
    }
}

impl<const LOW: usize, const HIGH: usize, const SIGNED: bool> Pairs for Planes<LOW, HIGH, SIGNED> {
    #[inline(always)]
    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        match (HIGH, SIGNED) {
            (0, true) => self.low.starting_at_bit(simd, pair, 0, true),
            (0, false) => self.low.at_bottom(simd, pair),
            _ => {
                let high = self.high.starting_at_bit(simd, pair, LOW, SIGNED);
                let high = simd.and(high, !Plane::<LOW>::MASK);
                simd.or(self.low.at_bottom(simd, pair), high)
            }
        }
    }
}

/// Levels that are kept as 4-bit indices into `IQ4_LEVELS`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::cpu) struct Iq4Indices(Plane<4>);

impl Levels for Iq4Indices {
    fn row(&self, row: usize) -> [i8; GROUP_WEIGHTS] {
        from_fn(|column| IQ4_LEVELS[self.0.get(row, column) as usize])
    }

    fn set_row(&mut self, row: usize, levels: &[i8; GROUP_WEIGHTS]) {
        // The table is sorted, so a level's index is the number of entries below it.
        let index_of = |level: i8| {
            IQ4_LEVELS
                .iter()
                .map(|&other| i8::from(other < level))
                .sum()
        };
        self.0.set_row(row, levels.map(index_of));
    }
}

impl Pairs for Iq4Indices {
    #[inline(always)]
    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        simd.look_up(&IQ4_LEVELS, self.0.at_bottom(simd, pair))
    }
}
