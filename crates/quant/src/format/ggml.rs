//! Where each of GGML's quantized types keeps its bits.

use std::array::from_fn;

use half::f16;

use super::WeightFormat::{
    self, Iq4Nl, Iq4Xs, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
};
use crate::group::{GROUP_WEIGHTS, Group};

/// The levels that the four bits of IQ4_NL and IQ4_XS select. GGML calls them `kvalues_iq4nl`.
pub const IQ4_LEVELS: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

/// One bit field for each weight of a group.
type Fields = [i8; GROUP_WEIGHTS];

/// A block's `Group::unit` and `Group::offset_unit`.
pub(super) fn units(format: WeightFormat, block: &[u8]) -> [f16; 2] {
    let at = |byte: usize| f16::from_le_bytes([block[byte], block[byte + 1]]);
    match format {
        Q4_1 | Q5_1 => [at(0), at(2)],
        Q4K | Q5K => [at(0), -at(2)],
        Q2K => [at(80), -at(82)],
        Q3K | Q6K => [at(block.len() - 2), f16::ZERO],
        _ => [at(0), f16::ZERO],
    }
}

/// Unpacks group number `index` of a block.
pub(super) fn group(format: WeightFormat, block: &[u8], index: usize) -> Group {
    let [unit, offset_unit] = units(format, block);
    Group {
        unit,
        offset_unit,
        scales: scales(format, block, index),
        offsets: offsets(format, block, index),
        levels: levels(format, block, index),
    }
}

fn scales(format: WeightFormat, block: &[u8], index: usize) -> [i8; 2] {
    match format {
        Iq4Xs => {
            let low = packed(&block[4..], index, 4);
            let high = packed(&block[2..], index, 2);
            [(low | high << 4).cast_signed() - 32; 2]
        }
        Q2K => for_both_halves(index, |at| block[at] & 15),
        Q3K => {
            let biased = for_both_halves(index, |at| {
                let low = block[96 + at % 8] >> (at / 8 * 4) & 15;
                let high = block[104 + at % 4] >> (at / 4 * 2) & 3;
                low | high << 4
            });
            biased.map(|scale| scale - 32)
        }
        Q4K | Q5K => [six_bits(&block[4..], SixBits::Scale, index); 2],
        Q6K => for_both_halves(index, |at| block[192 + at]),
        _ => [1; 2],
    }
}

fn offsets(format: WeightFormat, block: &[u8], index: usize) -> [i8; 2] {
    match format {
        Q4_1 | Q5_1 => [1; 2],
        Q2K => for_both_halves(index, |at| block[at] >> 4),
        Q4K | Q5K => [six_bits(&block[4..], SixBits::Offset, index); 2],
        _ => [0; 2],
    }
}

fn levels(format: WeightFormat, block: &[u8], index: usize) -> Fields {
    match format {
        Q8_0 => fields(&block[2..], 0, 8),
        Q4_0 => nibbles(&block[2..]).map(|level| level - 8),
        Q4_1 => nibbles(&block[4..]),
        Q5_0 => join(nibbles(&block[6..]), single_bits(&block[2..]), 4, 16),
        Q5_1 => join(nibbles(&block[8..]), single_bits(&block[4..]), 4, 0),
        Iq4Nl => iq4_levels(&block[2..]),
        Iq4Xs => iq4_levels(&block[8 + 16 * index..]),
        Q2K => fields(&block[16..], index, 2),
        Q3K => {
            let low = fields(&block[32..], index, 2);
            let high = fields(block, index, 1);
            join(low, high, 2, 4)
        }
        Q4K => fields(&block[16..], index, 4),
        Q5K => {
            let low = fields(&block[48..], index, 4);
            let high = fields(&block[16..], index, 1);
            join(low, high, 4, 0)
        }
        Q6K => {
            // In this type the two nibbles of a byte are two groups apart.
            let low = fields(block, index & 4 | (index & 1) << 1 | index >> 1 & 1, 4);
            let high = fields(&block[128..], index, 2);
            join(low, high, 4, 32)
        }
        WeightFormat::F32 | WeightFormat::F16 | WeightFormat::Bf16 => {
            unreachable!("floats have no groups")
        }
    }
}

/// Reads a field for each half of a group. `field` takes the half's index within the block.
fn for_both_halves(group: usize, field: impl Fn(usize) -> u8) -> [i8; 2] {
    [0, 1].map(|half| field(2 * group + half).cast_signed())
}

/// Reads a group's fields where each run of 32 bytes holds one field for every weight of as many
/// groups as fit.
fn fields(bytes: &[u8], group: usize, bits: usize) -> Fields {
    let run = &bytes[group * bits / 8 * GROUP_WEIGHTS..][..GROUP_WEIGHTS];
    let shift = group * bits % 8;
    from_fn(|at| (run[at] >> shift & u8::MAX >> (8 - bits)).cast_signed())
}

/// Reads sixteen bytes, whose low nibbles come before their high ones.
fn nibbles(bytes: &[u8]) -> Fields {
    let bytes = &bytes[..GROUP_WEIGHTS / 2];
    from_fn(|at| (bytes[at % 16] >> (at / 16 * 4) & 15).cast_signed())
}

fn iq4_levels(bytes: &[u8]) -> Fields {
    nibbles(bytes).map(|index| IQ4_LEVELS[index as usize])
}

fn single_bits(bytes: &[u8]) -> Fields {
    from_fn(|at| packed(bytes, at, 1).cast_signed())
}

/// Reads field number `index` where fields of `bits` bits simply follow one another.
fn packed(bytes: &[u8], index: usize, bits: usize) -> u8 {
    bytes[index * bits / 8] >> (index * bits % 8) & u8::MAX >> (8 - bits)
}

/// Puts the high bits above the low ones, and subtracts the value that stands for zero.
fn join(low: Fields, high: Fields, low_bits: usize, zero: i8) -> Fields {
    from_fn(|at| (low[at] | high[at] << low_bits) - zero)
}

/// The two kinds of 6-bit number that Q4_K and Q5_K have for each group.
#[derive(Clone, Copy)]
enum SixBits {
    Scale = 0,
    Offset = 1,
}

/// The first four groups each have a byte for their number. The last four each have a nibble, and
/// take their top two bits from those bytes.
fn six_bits(bytes: &[u8], kind: SixBits, group: usize) -> i8 {
    let kind = kind as usize;
    let byte = bytes[4 * kind + group % 4];
    if group < 4 {
        return (byte & 63).cast_signed();
    }
    let low = bytes[4 + group] >> (4 * kind) & 15;
    let high = byte >> 6;
    (low | high << 4).cast_signed()
}
