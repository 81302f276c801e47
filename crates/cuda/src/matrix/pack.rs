//! Lays weights out as the kernels read them, one band of 16 rows at a time.
//! `kernels/quantized_tiles.cuh` has the layout.

use std::array::from_fn;
use std::io;

use bytemuck::cast_slice;
use half::bf16;
use half::slice::HalfFloatSliceExt;
use reflexd_compute::WeightFormat::{self, Bf16, F16, F32, Q3K, Q4_0, Q4K, Q5K, Q6K, Q8_0};
use reflexd_compute::{GROUP_WEIGHTS, Group, Part};

use crate::buffer::stride;

pub(super) const BAND_ROWS: usize = 16;
pub(super) const TILE_COLUMNS: usize = 2 * GROUP_WEIGHTS;

/// This many tiles of a K format share their units.
const K_TILES: usize = 4;

/// The number of threads in a warp.
const LANES: usize = 32;

/// 16 rows by 64 columns of weights, as two groups for each row.
struct Tile([[Group; 2]; BAND_ROWS]);

/// The format in which the device keeps `format`. cuBLAS needs floats of the activations' type. A
/// quantized format without kernels is kept in a wider one.
pub(crate) fn stored_format(format: WeightFormat) -> WeightFormat {
    match format {
        F32 | F16 | Bf16 => Bf16,
        Q4_0 | Q4K | Q5K | Q6K => format,
        Q3K => Q6K,
        _ => Q8_0,
    }
}

/// The size of one band. `format` must be a stored format.
pub(super) fn band_bytes(format: WeightFormat, columns: usize) -> usize {
    // The kernels give each scale and offset a whole byte, and each block two units.
    let extra_bytes = match format {
        Q4K | Q5K => 4,
        Q6K => 2,
        _ => 0,
    };
    BAND_ROWS * (format.bytes(stride(columns)) + columns / format.block_weights() * extra_bytes)
}

/// Packs one band into `out`. Rows and columns beyond the source's are zeros.
pub(super) fn pack_band(part: Part<'_>, band: usize, out: &mut [u8]) -> io::Result<()> {
    let format = stored_format(part.format);
    let columns = part.source.columns();
    let rows = band * BAND_ROWS..(band + 1) * BAND_ROWS;
    if format == Bf16 {
        out.fill(0);
        let out = bytemuck::cast_slice_mut::<u8, bf16>(out).chunks_mut(stride(columns));
        for (out, row) in out.zip(part.floats(rows)?.chunks(columns)) {
            out[..columns].convert_from_f32_slice(row);
        }
        return Ok(());
    }

    let mut groups = part.groups(rows)?;
    if format == Q8_0 && part.format != Q8_0 {
        for group in &mut groups {
            *group = to_q8_0(group);
        }
    }

    let mut words = Vec::with_capacity(out.len() / size_of::<u32>());
    for index in 0..stride(columns) / TILE_COLUMNS {
        let tile = Tile::new(&groups, columns.div_ceil(GROUP_WEIGHTS), index);
        match format {
            Q8_0 => words.extend(tile.bytes().chain(tile.units())),
            Q4_0 => words.extend(tile.nibbles(8).chain(tile.units())),
            _ => tile.append_as_k(format, index % K_TILES == 0, &mut words),
        }
    }
    out.copy_from_slice(cast_slice(&words));
    Ok(())
}

/// Keeps the levels if one scale serves them all, and otherwise quantizes the weights again.
fn to_q8_0(group: &Group) -> Group {
    match (group.scales, group.offsets) {
        ([first, second], [0, 0]) if first == second => {
            Group::plain(group.unit.to_f32() * f32::from(first), group.levels)
        }
        _ => Group::q8_0(&group.to_f32()),
    }
}

fn word_of(halves: [half::f16; 2]) -> u32 {
    bytemuck::cast(halves)
}

impl Tile {
    /// Takes tile number `index` out of a band that has `row_groups` groups in each row.
    fn new(band: &[Group], row_groups: usize, index: usize) -> Self {
        Self(from_fn(|row| {
            let groups = band.chunks(row_groups).nth(row).unwrap_or_default();
            from_fn(|half| groups.get(2 * index + half).copied().unwrap_or_default())
        }))
    }

    /// The group that a lane's share lies in. A lane has four shares: in each block, one of its
    /// upper row and one of its lower.
    fn group(&self, lane: usize, share: usize) -> &Group {
        &self.0[lane / 4 + share % 2 * 8][share / 2]
    }

    /// The eight levels of a lane's share, each plus `zero` so that it is not negative.
    fn levels(&self, lane: usize, share: usize, zero: u8) -> [u8; 8] {
        let levels = &self.group(lane, share).levels[lane % 4 * 8..];
        from_fn(|column| levels[column].cast_unsigned().wrapping_add(zero))
    }

    /// The levels of a `Q8Tile`.
    fn bytes(&self) -> impl Iterator<Item = u32> {
        let levels = |at: usize| self.levels(at / 2 % LANES, at / (2 * LANES) * 2 + at % 2, 128);
        (0..4 * LANES).flat_map(move |at| bytemuck::cast::<_, [u32; 2]>(levels(at)))
    }

    /// `bits` bits of a share's levels, with even columns in a word's low half and odd ones in its
    /// high half.
    fn fields(&self, lane: usize, share: usize, zero: u8, first_bit: usize, bits: usize) -> u32 {
        let mut word = 0;
        for (column, level) in self.levels(lane, share, zero).into_iter().enumerate() {
            let field = u32::from(level >> first_bit) % (1 << bits);
            word |= field << (column / 2 * bits + column % 2 * 16);
        }
        word
    }

    /// The low four bits of every level.
    fn nibbles(&self, zero: u8) -> impl Iterator<Item = u32> {
        (0..4 * LANES).map(move |at| self.fields(at / 4, at % 4, zero, 0, 4))
    }

    /// The scales of a `Q8Tile` or a `Q4Tile`.
    fn units(&self) -> impl Iterator<Item = u32> {
        (0..BAND_ROWS).map(|at| word_of([0, 8].map(|lower| self.0[at / 2 + lower][at % 2].unit)))
    }

    /// Appends the tile in the layout of Q4_K, Q5_K or Q6_K. The first of four also gives their
    /// units.
    fn append_as_k(&self, format: WeightFormat, is_first: bool, words: &mut Vec<u32>) {
        if is_first {
            let groups = (0..BAND_ROWS).map(|at| self.group(at / 2 * 4, at % 2));
            words.extend(groups.map(|group| word_of([group.unit, group.offset_unit])));
        }

        let (high_bits, zero) = match format {
            Q4K => (0, 0),
            Q5K => (1, 0),
            _ => (2, 32),
        };
        words.extend(self.nibbles(zero));
        for word in 0..high_bits {
            let shares = word * 4 / high_bits..(word + 1) * 4 / high_bits;
            for lane in 0..LANES {
                let mut bits = 0;
                for (at, share) in shares.clone().enumerate() {
                    bits |= self.fields(lane, share, zero, 4, high_bits) << (4 * high_bits * at);
                }
                words.push(bits);
            }
        }

        // Each pair of rows has two words of factors: the scales and the offsets, or in Q6_K the
        // scales of each half.
        for lane in (0..LANES).step_by(4) {
            let groups: [&Group; 4] = from_fn(|share| self.group(lane, share));
            let first = groups.map(|group| group.scales[0]);
            let second = match format {
                Q6K => groups.map(|group| group.scales[1]),
                _ => groups.map(|group| group.offsets[0]),
            };
            words.push(u32::from_le_bytes(first.map(i8::cast_unsigned)));
            words.push(u32::from_le_bytes(second.map(i8::cast_unsigned)));
        }
    }
}
