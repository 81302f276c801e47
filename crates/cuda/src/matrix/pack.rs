//! Lays weights out as the kernels read them, one band of 16 rows at a time. `kernels/quantized_tiles.cuh` has the layout.

use std::array::from_fn;
use std::io;

use half::bf16;
use half::slice::HalfFloatSliceExt;
use reflexd_compute::{BLOCK, MatrixSource, Quantized, WeightFormat};

use crate::buffer::stride;

pub(super) const BAND_ROWS: usize = 16;
pub(super) const TILE_COLUMNS: usize = 2 * BLOCK;

/// For each row of a tile, its two blocks.
type Tile = [[Quantized; 2]; BAND_ROWS];

pub(super) fn band_bytes(format: WeightFormat, columns: usize) -> usize {
    format.bytes(BAND_ROWS * stride(columns))
}

/// Rows and columns beyond the source's are zeros.
pub(super) fn pack_band(
    source: &dyn MatrixSource,
    format: WeightFormat,
    band: usize,
    out: &mut [u8],
) -> io::Result<()> {
    let (columns, first_row) = (source.columns(), band * BAND_ROWS);
    let mut values = vec![0.0; BAND_ROWS.min(source.rows().saturating_sub(first_row)) * columns];
    if !values.is_empty() {
        source.read(first_row, &mut values)?;
    }
    let quantize = match format {
        WeightFormat::Q8_0 => Quantized::q8_0,
        WeightFormat::Q4_0 => Quantized::q4_0,
        _ => {
            out.fill(0);
            let rows = bytemuck::cast_slice_mut::<u8, bf16>(out).chunks_mut(stride(columns));
            rows.zip(values.chunks(columns)).for_each(|(out, row)| out[..columns].convert_from_f32_slice(row));
            return Ok(());
        }
    };
    let block = |row: usize, first: usize| {
        let present = values.chunks(columns).nth(row).and_then(|row| row.get(first..)).unwrap_or_default();
        quantize(&from_fn(|column| present.get(column).copied().unwrap_or(0.0)))
    };
    for (index, out) in out.chunks_mut(format.bytes(BAND_ROWS * TILE_COLUMNS)).enumerate() {
        let tile: Tile = from_fn(|row| from_fn(|half| block(row, index * TILE_COLUMNS + half * BLOCK)));
        let (levels, scales) = out.split_at_mut(out.len() - BAND_ROWS * 2 * size_of::<u16>());
        for (at, scale) in scales.as_chunks_mut().0.iter_mut().enumerate() {
            *scale = tile[at / 4 + at % 2 * 8][at / 2 % 2].scale.to_le_bytes();
        }
        if format == WeightFormat::Q8_0 { write_bytes(&tile, levels) } else { write_nibbles(&tile, levels) }
    }
    Ok(())
}

/// A lane's eight columns of one block, in its upper or its lower row.
fn share(tile: &Tile, block: usize, lane: usize, lower: usize) -> &[i8] {
    &tile[lane / 4 + lower * 8][block].levels[lane % 4 * 8..][..8]
}

fn write_bytes(tile: &Tile, out: &mut [u8]) {
    for (at, bytes) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let levels = share(tile, at / 64, at / 2 % 32, at % 2);
        *bytes = from_fn(|column| levels[column].cast_unsigned().wrapping_add(128));
    }
}

fn write_nibbles(tile: &Tile, out: &mut [u8]) {
    for (at, word) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let levels = share(tile, at / 2 % 2, at / 4, at % 2).iter().enumerate();
        let nibbles = levels.map(|(column, level)| ((level + 8) as u32) << (4 * (column / 2 + column % 2 * 4)));
        *word = nibbles.sum::<u32>().to_le_bytes();
    }
}
