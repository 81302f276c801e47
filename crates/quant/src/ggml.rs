//! Where each of GGML's quantized types keeps its bits.

use std::array::from_fn;

use half::f16;

use super::WeightFormat::{
    self, Iq4Nl, Iq4Xs, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
};
use super::{BLOCK, Group};

/// What the four bits of IQ4_NL and IQ4_XS stand for.
pub const UNEVEN_LEVELS: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];

type Fields = [i8; BLOCK];

/// A block's unit, and the unit of its offsets.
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

/// One of the groups in a block.
pub(super) fn group(format: WeightFormat, block: &[u8], index: usize) -> Group {
    let halves =
        |field: &dyn Fn(usize) -> u8| [0, 1].map(|half| field(2 * index + half).cast_signed());
    let (scales, offsets, levels) = match format {
        Q8_0 => ([1; 2], [0; 2], fields(&block[2..], 0, 8)),
        Q4_0 => ([1; 2], [0; 2], nibbles(&block[2..]).map(|level| level - 8)),
        Q4_1 => ([1; 2], [1; 2], nibbles(&block[4..])),
        Q5_0 => (
            [1; 2],
            [0; 2],
            join(nibbles(&block[6..]), flags(&block[2..]), 4, 16),
        ),
        Q5_1 => (
            [1; 2],
            [1; 2],
            join(nibbles(&block[8..]), flags(&block[4..]), 4, 0),
        ),
        Iq4Nl => ([1; 2], [0; 2], uneven(&block[2..])),
        Iq4Xs => {
            let scale = packed(&block[4..], index, 4) | packed(&block[2..], index, 2) << 4;
            (
                [scale.cast_signed() - 32; 2],
                [0; 2],
                uneven(&block[8 + 16 * index..]),
            )
        }
        Q2K => (
            halves(&|at| block[at] & 15),
            halves(&|at| block[at] >> 4),
            fields(&block[16..], index, 2),
        ),
        Q3K => {
            let scale = |at: usize| {
                block[96 + at % 8] >> (at / 8 * 4) & 15
                    | (block[104 + at % 4] >> (at / 4 * 2) & 3) << 4
            };
            let levels = join(
                fields(&block[32..], index, 2),
                fields(block, index, 1),
                2,
                4,
            );
            (halves(&scale).map(|scale| scale - 32), [0; 2], levels)
        }
        Q4K | Q5K => {
            let [scale, offset] =
                [0, 1].map(|kind| six_bits(&block[4..], kind, index).cast_signed());
            let low = fields(&block[block.len() - 128..], index, 4);
            let levels = if format == Q5K {
                join(low, fields(&block[16..], index, 1), 4, 0)
            } else {
                low
            };
            ([scale; 2], [offset; 2], levels)
        }
        Q6K => {
            // Here the two nibbles of a byte are two groups apart.
            let low = fields(block, index & 4 | (index & 1) << 1 | index >> 1 & 1, 4);
            (
                halves(&|at| block[192 + at]),
                [0; 2],
                join(low, fields(&block[128..], index, 2), 4, 32),
            )
        }
        WeightFormat::F32 | WeightFormat::F16 | WeightFormat::Bf16 => {
            unreachable!("floats have no groups")
        }
    };
    let [unit, offset_unit] = units(format, block);
    Group {
        unit,
        offset_unit,
        scales,
        offsets,
        levels,
    }
}

/// Each run of 32 bytes holds one field for every weight of as many groups as fit.
fn fields(bytes: &[u8], group: usize, bits: usize) -> Fields {
    let (run, shift) = (
        &bytes[group * bits / 8 * BLOCK..][..BLOCK],
        group * bits % 8,
    );
    from_fn(|at| (run[at] >> shift & u8::MAX >> (8 - bits)).cast_signed())
}

/// Sixteen bytes, whose low nibbles come before their high ones.
fn nibbles(bytes: &[u8]) -> Fields {
    let bytes = &bytes[..BLOCK / 2];
    from_fn(|at| (bytes[at % 16] >> (at / 16 * 4) & 15).cast_signed())
}

fn uneven(bytes: &[u8]) -> Fields {
    nibbles(bytes).map(|index| UNEVEN_LEVELS[index as usize])
}

fn flags(bytes: &[u8]) -> Fields {
    from_fn(|at| packed(bytes, at, 1).cast_signed())
}

/// One of some fields that simply follow one another.
fn packed(bytes: &[u8], index: usize, bits: usize) -> u8 {
    bytes[index * bits / 8] >> (index * bits % 8) & u8::MAX >> (8 - bits)
}

fn join(low: Fields, high: Fields, low_bits: usize, zero: i8) -> Fields {
    from_fn(|at| (low[at] | high[at] << low_bits) - zero)
}

/// The scale (kind 0) or the offset of a group. The first four of each have a byte, whose top bits the last four use.
fn six_bits(bytes: &[u8], kind: usize, group: usize) -> u8 {
    let own = bytes[4 * kind + group % 4];
    if group < 4 {
        own & 63
    } else {
        bytes[4 + group] >> (4 * kind) & 15 | own >> 6 << 4
    }
}
