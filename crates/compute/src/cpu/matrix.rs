//! Weight matrices, repacked into panels of blocks as they are loaded.

use std::array::from_fn;
use std::sync::OnceLock;

use half::{bf16, f16};

use super::blocks::{Block, Bytes, FloatBlock, Nibbles, PANEL, QuantizedBlock};
use super::memory::{Arena, Slab};
use super::workers::Workers;
use crate::weights::BLOCK;
use crate::{ComputeError, MatrixSource, WeightFormat};

pub struct Matrix {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) blocks: Blocks,
}

/// Panel after panel, each with its blocks in column order. Rows and columns are padded with zeros.
pub(super) enum Blocks {
    F32(Slab<FloatBlock<f32>>),
    F16(Slab<FloatBlock<f16>>),
    Bf16(Slab<FloatBlock<bf16>>),
    Q8_0(Slab<QuantizedBlock<Bytes>>),
    Q4_0(Slab<QuantizedBlock<Nibbles>>),
}

impl Matrix {
    pub(super) fn load(
        source: &dyn MatrixSource,
        format: WeightFormat,
        arena: &mut Arena,
        workers: &mut Workers,
    ) -> Result<Self, ComputeError> {
        let blocks = match format {
            WeightFormat::F32 => Blocks::F32(pack(source, arena, workers)?),
            WeightFormat::F16 => Blocks::F16(pack(source, arena, workers)?),
            WeightFormat::Bf16 => Blocks::Bf16(pack(source, arena, workers)?),
            WeightFormat::Q8_0 => Blocks::Q8_0(pack(source, arena, workers)?),
            WeightFormat::Q4_0 => Blocks::Q4_0(pack(source, arena, workers)?),
        };
        Ok(Self { rows: source.rows(), columns: source.columns(), blocks })
    }

    pub(super) fn unpack_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.columns);
        match &self.blocks {
            Blocks::F32(blocks) => unpack(blocks, row, out),
            Blocks::F16(blocks) => unpack(blocks, row, out),
            Blocks::Bf16(blocks) => unpack(blocks, row, out),
            Blocks::Q8_0(blocks) => unpack(blocks, row, out),
            Blocks::Q4_0(blocks) => unpack(blocks, row, out),
        }
    }
}

fn pack<B: Block>(
    source: &dyn MatrixSource,
    arena: &mut Arena,
    workers: &mut Workers,
) -> Result<Slab<B>, ComputeError> {
    let (rows, columns) = (source.rows(), source.columns());
    let panel_blocks = columns.div_ceil(BLOCK);
    let mut blocks = arena.allocate(rows.div_ceil(PANEL) * panel_blocks)?;
    let failure = OnceLock::new();
    workers.for_chunks(&mut blocks, panel_blocks, |index, panel| {
        let mut values = vec![0.0; PANEL * columns];
        if let Err(error) = source.read(index * PANEL, &mut values[..PANEL.min(rows - index * PANEL) * columns]) {
            failure.get_or_init(|| error);
            return;
        }
        for (block, start) in panel.iter_mut().zip((0..).step_by(BLOCK)) {
            let len = BLOCK.min(columns - start);
            *block = B::pack(&from_fn(|row| {
                let mut padded = [0.0; BLOCK];
                padded[..len].copy_from_slice(&values[row * columns + start..][..len]);
                padded
            }));
        }
    });
    failure.into_inner().map_or(Ok(blocks), |error| Err(ComputeError::Source(error)))
}

fn unpack<B: Block>(blocks: &[B], row: usize, out: &mut [f32]) {
    let panel = &blocks[row / PANEL * out.len().div_ceil(BLOCK)..];
    for (block, out) in panel.iter().zip(out.chunks_mut(BLOCK)) {
        out.copy_from_slice(&block.unpack(row % PANEL)[..out.len()]);
    }
}
