//! The integer levels of 16 outputs by 32 columns. They are loaded two columns at a time, side by side for each output.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};

use crate::BLOCK;
use crate::cpu::simd::{PANEL, Panels};
use reflexd_quant::UNEVEN_LEVELS;

pub(super) const PAIRS: usize = BLOCK / 2;

/// A loop that is spelt out, since each pair's shifts must be constants and the compiler will not unroll this much.
macro_rules! for_pairs {
    ($pair:ident in $($number:literal)* $body:block) => {$({
        let $pair = $number;
        $body
    })*};
}
pub(super) use for_pairs;

/// Its size is even, and it aligns to at most two bytes.
pub(in crate::cpu) trait Pairs: Pod + Send + Sync {
    /// Whether the levels have been multiplied by their scales.
    const IS_SCALED: bool = false;

    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts;
}

pub(in crate::cpu) trait Levels: Pairs {
    fn row(&self, row: usize) -> [i8; BLOCK];

    fn set_row(&mut self, row: usize, levels: &[i8; BLOCK]);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::cpu) struct Bytes([[i8; 2 * PANEL]; PAIRS]);

impl Levels for Bytes {
    fn row(&self, row: usize) -> [i8; BLOCK] {
        from_fn(|column| self.0[column / 2][2 * row + column % 2])
    }

    fn set_row(&mut self, row: usize, levels: &[i8; BLOCK]) {
        self.0
            .iter_mut()
            .zip(levels.chunks(2))
            .for_each(|(pairs, pair)| pairs[2 * row..][..2].copy_from_slice(pair));
    }
}

impl Pairs for Bytes {
    #[inline(always)]
    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        simd.load_bytes(&self.0[pair])
    }
}

/// With nothing left to unpack.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::cpu) struct Words([[u16; 2 * PANEL]; PAIRS]);

impl Words {
    /// `scales` are for the whole group, for each half of it, or absent.
    #[inline(always)]
    pub(super) fn widen<P: Panels>(
        &mut self,
        simd: P,
        levels: &impl Pairs,
        scales: &[[i8; PANEL]],
    ) {
        for_pairs!(pair in 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 { self.0[pair] = cast(levels.load(simd, pair)) });
        for (run, scales) in self
            .0
            .chunks_exact_mut(PAIRS / scales.len().max(1))
            .zip(scales)
        {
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

/// `BITS` bits of each level. A word has those of consecutive pairs, from its low end.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Plane<const BITS: usize>([[u16; 2 * PANEL]; BITS]);

impl<const BITS: usize> Plane<BITS> {
    const MASK: u16 = (1 << BITS) - 1;

    fn get(&self, row: usize, column: usize) -> i8 {
        let bit = column / 2 * BITS;
        self.0.get(bit / 16).map_or(0, |words| {
            (words[2 * row + column % 2] >> (bit % 16) & Self::MASK) as i8
        })
    }

    fn set_row(&mut self, row: usize, fields: [i8; BLOCK]) {
        for (index, words) in self.0.iter_mut().enumerate() {
            for side in 0..2 {
                let field = |bit: usize| {
                    (fields[(16 * index + bit) / BITS * 2 + side] as u16 & Self::MASK) << bit
                };
                words[2 * row + side] = (0..16).step_by(BITS).map(field).sum();
            }
        }
    }

    /// A pair's fields, with zeros above them.
    #[inline(always)]
    fn at_bottom<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        simd.and(
            simd.shift_down(simd.load_words(&self.0[pair * BITS / 16]), pair * BITS % 16),
            Self::MASK,
        )
    }

    /// A pair's fields from bit `first` on, extended as signed or unsigned, with rubbish below them.
    #[inline(always)]
    fn starting_at_bit<P: Panels>(
        &self,
        simd: P,
        pair: usize,
        first: usize,
        is_signed: bool,
    ) -> P::Shorts {
        let top = simd.shift_up(
            simd.load_words(&self.0[pair * BITS / 16]),
            16 - BITS - pair * BITS % 16,
        );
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
    fn row(&self, row: usize) -> [i8; BLOCK] {
        let above = if SIGNED { 8 - LOW - HIGH } else { 0 };
        from_fn(|column| {
            (self.low.get(row, column) | self.high.get(row, column) << LOW) << above >> above
        })
    }

    fn set_row(&mut self, row: usize, levels: &[i8; BLOCK]) {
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
                let high = simd.and(
                    self.high.starting_at_bit(simd, pair, LOW, SIGNED),
                    !Plane::<LOW>::MASK,
                );
                simd.or(self.low.at_bottom(simd, pair), high)
            }
        }
    }
}

/// Indices into `UNEVEN_LEVELS`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::cpu) struct Uneven(Plane<4>);

impl Levels for Uneven {
    fn row(&self, row: usize) -> [i8; BLOCK] {
        from_fn(|column| UNEVEN_LEVELS[self.0.get(row, column) as usize])
    }

    fn set_row(&mut self, row: usize, levels: &[i8; BLOCK]) {
        self.0.set_row(
            row,
            levels.map(|level| {
                UNEVEN_LEVELS
                    .iter()
                    .map(|&other| i8::from(other < level))
                    .sum()
            }),
        );
    }
}

impl Pairs for Uneven {
    #[inline(always)]
    fn load<P: Panels>(&self, simd: P, pair: usize) -> P::Shorts {
        simd.look_up(&UNEVEN_LEVELS, self.0.at_bottom(simd, pair))
    }
}
