//! The tuned CPU back end. A token's results have the same bits whatever the batch, the chunking or the thread count.

mod attention;
mod blocks;
mod buffer;
mod elementwise;
mod kv_pool;
mod matmul;
mod matrix;
mod memory;
mod simd;
mod workers;

use std::num::NonZeroUsize;

use self::buffer::Buffer;
use self::elementwise::{AddNorm, GatedSilu, Rotate};
use self::kv_pool::KvPool;
use self::matrix::Matrix;
use self::memory::Arena;
pub use self::simd::InstructionSet;
use self::workers::{Disjoint, Workers};
use crate::{
    Backend, Batch, ComputeError, Draw, HeadNorms, Heads, MatrixSource, Norm, PAGE_TOKENS, Precision, Sampler,
    WeightFormat,
};

pub struct Cpu {
    isa: InstructionSet,
    workers: Workers,
    arena: Arena,
    matmul: matmul::Scratch,
    attention: attention::Scratch,
    sampler: Sampler,
    drawn: Vec<Option<u32>>,
}

impl Cpu {
    pub fn new(threads: NonZeroUsize, isa: InstructionSet) -> Result<Self, ComputeError> {
        Ok(Self {
            isa,
            workers: Workers::new(threads.get()).map_err(ComputeError::Thread)?,
            arena: Arena::default(),
            matmul: matmul::Scratch::default(),
            attention: attention::Scratch::default(),
            sampler: Sampler::default(),
            drawn: Vec::new(),
        })
    }

    /// Gives a buffer so many rows, and calls `write(index, row)` for each.
    pub fn write(&mut self, buffer: &mut Buffer, rows: usize, write: impl Fn(usize, &mut [f32]) + Sync) {
        buffer.fill(&mut self.workers, rows, write);
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type KvPool = KvPool;

    fn load_matrix(&mut self, source: &dyn MatrixSource, format: WeightFormat) -> Result<Matrix, ComputeError> {
        Matrix::load(source, format, &mut self.arena, &mut self.workers)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, ComputeError> {
        Ok(values.to_vec())
    }

    fn buffer(&mut self, max_rows: usize, width: usize, _precision: Precision) -> Result<Buffer, ComputeError> {
        Buffer::new(&mut self.arena, max_rows, width)
    }

    fn page_bytes(&self, layers: &[Heads]) -> usize {
        kv_pool::page_lines(layers) * size_of::<kv_pool::Line>()
    }

    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<KvPool, ComputeError> {
        KvPool::new(&mut self.arena, layers, pages)
    }

    fn copy_page(&mut self, pool: &mut KvPool, from: u32, to: u32) {
        pool.copy_page(from, to);
    }

    fn embed(&mut self, table: &Matrix, rows: &[u32], out: &mut Buffer) {
        out.fill(&mut self.workers, rows.len(), |index, out| table.unpack_row(rows[index] as usize, out));
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        out.fill(&mut self.workers, rows.len(), |index, out| out.copy_from_slice(x.row(rows[index] as usize)));
    }

    fn add_norm(&mut self, residual: &mut Buffer, delta: Option<&Buffer>, norm: &Norm<Vec<f32>>, out: &mut Buffer) {
        let (rows, width, stride) = (residual.rows(), residual.width(), residual.stride());
        let residual = Disjoint::new(residual.padded_mut(rows));
        out.fill(&mut self.workers, rows, |row, out| {
            // SAFETY: `fill` visits each row once.
            let residual = unsafe { residual.slice(row * stride..row * stride + width) };
            self.isa.run(AddNorm { residual, delta: delta.map(|delta| delta.row(row)), norm, out });
        });
    }

    fn matmul(&mut self, x: &Buffer, weights: &Matrix, bias: Option<&Vec<f32>>, out: &mut Buffer) {
        matmul::matmul(self.isa, &mut self.workers, &mut self.matmul, x, weights, bias.map(Vec::as_slice), out);
    }

    fn gated_silu(&mut self, gate_up: &Buffer, out: &mut Buffer) {
        out.fill(&mut self.workers, gate_up.rows(), |row, out| {
            self.isa.run(GatedSilu { gate_up: gate_up.row(row), out })
        });
    }

    fn rotations(&mut self, batch: &Batch, frequencies: &Vec<f32>, out: &mut Buffer) {
        out.fill(&mut self.workers, batch.rows(), |row, out| {
            let (cosines, sines) = out.split_at_mut(frequencies.len());
            for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                (*sin, *cos) = (batch.position(row) as f32 * frequency).sin_cos();
            }
        });
    }

    fn rotate_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Buffer,
        norms: Option<&HeadNorms<Vec<f32>>>,
        rotations: &Buffer,
        pool: &mut KvPool,
        layer: usize,
    ) {
        let pages = pool.writer(layer);
        let heads = pages.layout.heads;
        qkv.fill(&mut self.workers, batch.rows(), |row, qkv| {
            self.isa.run(Rotate { qkv, heads, norms, rotation: rotations.row(row) });
            // SAFETY: `fill` visits each row once, and a `Batch` never puts two rows in one slot.
            unsafe { pages.store(batch.page(row), batch.position(row) % PAGE_TOKENS, &qkv[heads.query_width()..]) };
        });
    }

    fn attend(&mut self, batch: &Batch, qkv: &Buffer, pool: &KvPool, layer: usize, out: &mut Buffer) {
        attention::attend(self.isa, &mut self.workers, &mut self.attention, batch, qkv, pool.reader(layer), out);
    }

    fn draw(&mut self, logits: &mut Buffer, draws: &[Draw]) {
        self.drawn.extend(draws.iter().map(|draw| self.sampler.draw(logits.row(draw.row), draw)));
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        Ok(buffer.row(row))
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, ComputeError> {
        Ok(std::mem::take(&mut self.drawn))
    }
}
