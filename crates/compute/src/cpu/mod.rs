//! The tuned CPU back end. A token's results have the same bits whatever the batch, the chunking or the thread count.

mod attention;
mod blocks;
mod buffer;
mod ceilings;
mod elementwise;
mod kv_pool;
mod matmul;
mod matrix;
mod memory;
mod recurrence;
mod simd;
mod slots;
mod tiles;
mod workers;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Instant;

use self::buffer::Buffer;
use self::elementwise::{AddNorm, Gate, NormAdd, PrepareHeads, SoftCap};
use self::kv_pool::{KvPool, Reader, Writer};
use self::matmul::{Product, Products};
use self::matrix::Matrix;
use self::memory::Arena;
use self::recurrence::States;
pub use self::simd::InstructionSet;
use self::workers::Disjoint;
pub use self::workers::Workers;
use crate::recurrence::sigmoid;
use crate::routes::Routes;
use crate::{
    Activation, Backend, Batch, ComputeError, DeltaRule, Draw, HeadNorms, Heads, HostRows,
    KvFormat, Norm, PAGE_TOKENS, Part, Porter, Precision, Recurrence, RecurrenceRows, Rotation,
    Router, Sampler, Values,
};

/// Raise it with any change to a kernel's rounding, to what a model computes, or to the layout of pages or states.
const NUMERICS: u32 = 1;

pub struct Cpu {
    isa: InstructionSet,
    kv_format: KvFormat,
    workers: Workers,
    arena: Arena,
    products: Products,
    attention: attention::Scratch,
    /// One for each thread.
    samplers: Vec<Sampler>,
    drawn: Vec<Option<u32>>,
}

impl Cpu {
    pub fn new(threads: NonZeroUsize, isa: InstructionSet) -> Result<Self, ComputeError> {
        Ok(Self {
            isa,
            kv_format: KvFormat::default(),
            workers: Workers::new(threads.get()).map_err(ComputeError::Thread)?,
            arena: Arena::default(),
            products: Products::default(),
            attention: attention::Scratch::default(),
            samplers: (0..threads.get()).map(|_| Sampler::default()).collect(),
            drawn: Vec::new(),
        })
    }

    /// Gives a buffer so many rows, and calls `write(index, row)` for each.
    pub fn write(
        &mut self,
        buffer: &mut Buffer,
        rows: usize,
        write: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        buffer.fill(&mut self.workers, rows, write);
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type KvPool = KvPool;
    type States = States;
    type Routes = Routes;

    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Matrix, ComputeError> {
        Matrix::load(parts, &mut self.arena, &mut self.workers)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, ComputeError> {
        Ok(values.to_vec())
    }

    fn buffer(
        &mut self,
        max_rows: usize,
        width: usize,
        _precision: Precision,
    ) -> Result<Buffer, ComputeError> {
        Buffer::new(&mut self.arena, max_rows, width)
    }

    /// AVX-512 gives the same bits as AVX2.
    fn numerics(&self) -> String {
        format!(
            "cpu {NUMERICS} {} {} {:?}",
            std::env::consts::ARCH,
            self.isa.narrow(),
            self.kv_format
        )
    }

    fn set_kv_format(&mut self, format: KvFormat) {
        self.kv_format = format;
    }

    fn page_bytes(&self, layers: &[Heads]) -> usize {
        kv_pool::page_bytes(layers, self.kv_format)
    }

    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<KvPool, ComputeError> {
        KvPool::new(&mut self.arena, layers, self.kv_format, pages)
    }

    fn copy_page(&mut self, pool: &mut KvPool, from: u32, to: u32) {
        pool.copy_page(from, to);
    }

    fn page_porter(&self, pool: &KvPool) -> Result<Box<dyn Porter>, ComputeError> {
        Ok(Box::new(pool.pages.clone()))
    }

    fn state_bytes(&self, shape: Recurrence) -> usize {
        recurrence::layer_len(shape) * size_of::<f32>()
    }

    fn states(
        &mut self,
        shape: Recurrence,
        layers: usize,
        slots: usize,
    ) -> Result<States, ComputeError> {
        States::new(&mut self.arena, shape, layers, slots)
    }

    fn state_porter(&self, states: &States) -> Result<Box<dyn Porter>, ComputeError> {
        Ok(Box::new(states.numbers.clone()))
    }

    fn routes(
        &mut self,
        _max_rows: usize,
        _experts: usize,
        chosen: usize,
    ) -> Result<Routes, ComputeError> {
        Ok(Routes::new(chosen))
    }

    fn embed(&mut self, table: &Matrix, rows: &[u32], out: &mut Buffer) {
        out.fill(&mut self.workers, rows.len(), |index, out| {
            table.unpack_row(rows[index] as usize, out)
        });
    }

    fn embed_from_host(
        &mut self,
        rows: &Arc<dyn HostRows>,
        table: usize,
        order: &[u32],
        out: &mut Buffer,
    ) {
        let late_since = (!rows.has_arrived(table)).then(Instant::now);
        let (format, bytes) = rows.wait(table);
        rows.note_stall(late_since.map(|since| since.elapsed()).unwrap_or_default());
        out.fill(&mut self.workers, order.len(), |index, out| {
            format.decode(bytes[order[index] as usize], out, |x| x)
        });
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        out.fill(&mut self.workers, rows.len(), |index, out| {
            out.copy_from_slice(x.row(rows[index] as usize))
        });
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Vec<f32>>,
        out: &mut Buffer,
    ) {
        let (rows, width, stride) = (residual.rows(), residual.width(), residual.stride());
        let residual = Disjoint::new(residual.padded_mut(rows));
        out.fill(&mut self.workers, rows, |row, out| {
            // SAFETY: `fill` visits each row once.
            let residual = unsafe { residual.slice(row * stride..row * stride + width) };
            self.isa.run(AddNorm {
                residual,
                delta: delta.map(|delta| delta.row(row)),
                norm,
                out,
            });
        });
    }

    fn norm_add(
        &mut self,
        residual: &mut Buffer,
        delta: &Buffer,
        norm: &Norm<Vec<f32>>,
        factor: f32,
    ) {
        residual.fill(&mut self.workers, delta.rows(), |row, residual| {
            self.isa.run(NormAdd {
                residual,
                delta: delta.row(row),
                norm,
                factor,
            });
        });
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        x.fill(&mut self.workers, x.rows(), |_, row| {
            row.iter_mut().for_each(|x| *x *= factor)
        });
    }

    fn soft_cap(&mut self, x: &mut Buffer, cap: f32) {
        x.fill(&mut self.workers, x.rows(), |_, x| {
            self.isa.run(SoftCap { x, cap })
        });
    }

    fn matmul(&mut self, x: &Buffer, weights: &Matrix, bias: Option<&Vec<f32>>, out: &mut Buffer) {
        self.products.dense(
            self.isa,
            &mut self.workers,
            Product {
                x,
                weights,
                bias: bias.map(Vec::as_slice),
                out,
            },
        );
    }

    fn route(
        &mut self,
        batch: &Batch,
        logits: &Buffer,
        router: &Router<Vec<f32>>,
        out: &mut Routes,
    ) {
        out.choose((0..batch.rows()).map(|row| logits.row(row)), router);
    }

    fn matmul_routed(&mut self, x: &Buffer, experts: &Matrix, routes: &Routes, out: &mut Buffer) {
        self.products.routed(
            self.isa,
            &mut self.workers,
            routes,
            Product {
                x,
                weights: experts,
                bias: None,
                out,
            },
        );
    }

    fn combine(
        &mut self,
        routed: &Buffer,
        routes: &Routes,
        shared: Option<[&Buffer; 2]>,
        out: &mut Buffer,
    ) {
        out.fill(
            &mut self.workers,
            routed.rows() / routes.chosen,
            |token, out| {
                out.fill(0.0);
                let shared = shared
                    .map(|[values, logits]| (values.row(token), sigmoid(logits.row(token)[0])));
                for (row, weight) in routes
                    .of(token)
                    .map(|(row, route)| (routed.row(row), route.weight))
                    .chain(shared)
                {
                    out.iter_mut()
                        .zip(row)
                        .for_each(|(out, x)| *out += x * weight);
                }
            },
        );
    }

    fn gate(
        &mut self,
        activation: Activation,
        gates: &Buffer,
        values: &Buffer,
        first_value: usize,
        out: &mut Buffer,
    ) {
        out.fill(&mut self.workers, gates.rows(), |row, out| {
            let (gates, values) = (
                &gates.row(row)[..out.len()],
                &values.row(row)[first_value..][..out.len()],
            );
            self.isa.run(Gate {
                activation,
                gates,
                values,
                out,
            });
        });
    }

    fn rotations(
        &mut self,
        batch: &Batch,
        Rotation {
            frequencies,
            magnitude,
        }: &Rotation<Vec<f32>>,
        out: &mut Buffer,
    ) {
        out.fill(&mut self.workers, batch.rows(), |row, out| {
            let (cosines, sines) = out.split_at_mut(frequencies.len());
            for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                let (sine, cosine) = (batch.position(row) as f32 * frequency).sin_cos();
                let scale = if *frequency == 0.0 { 1.0 } else { *magnitude };
                (*sin, *cos) = (sine * scale, cosine * scale);
            }
        });
    }

    fn rotate_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Buffer,
        values: Values<&mut Buffer>,
        norms: &HeadNorms<Vec<f32>>,
        rotations: &Buffer,
        (pool, layer): (&mut KvPool, usize),
    ) {
        let mut bytes = pool.pages.lock();
        let pages = Writer {
            layout: pool.layers[layer],
            bytes: Disjoint::new(&mut bytes),
        };
        let heads = pages.layout.heads;
        assert!(qkv.width() == values.row_width(heads) && rotations.width() == heads.size);
        let memory = match values {
            Values::Remembered(memory) => Some((
                memory.stride(),
                Disjoint::new(memory.padded_mut(batch.rows())),
            )),
            Values::Projected | Values::Shared => None,
        };
        qkv.fill(&mut self.workers, batch.rows(), |row, qkv| {
            let (queries, rest) = qkv.split_at_mut(heads.query_width());
            let (keys, projected) = rest.split_at_mut(heads.kv_width().min(rest.len()));
            let values = match &memory {
                // SAFETY: `fill` visits each row once.
                Some((stride, memory)) => unsafe {
                    &mut memory.slice(row * stride..(row + 1) * stride)[..keys.len()]
                },
                None => projected,
            };
            let (adds_keys, rotation) = (memory.is_some(), rotations.row(row));
            self.isa.run(PrepareHeads {
                queries,
                keys,
                values,
                adds_keys,
                norms,
                rotation,
            });
            // SAFETY: `fill` visits each row once, and a `Batch` never puts two rows in one slot.
            unsafe {
                pages.store(
                    batch.page(row, heads),
                    batch.position(row) % PAGE_TOKENS,
                    keys,
                    values,
                )
            };
        });
    }

    fn attend(
        &mut self,
        batch: &Batch,
        qkv: &Buffer,
        pool: &KvPool,
        layer: usize,
        out: &mut Buffer,
    ) {
        let pages = Reader {
            layout: pool.layers[layer],
            bytes: &pool.pages.lock(),
        };
        attention::attend(
            self.isa,
            &mut self.workers,
            &mut self.attention,
            batch,
            qkv,
            pages,
            out,
        );
    }

    fn recur(
        &mut self,
        batch: &Batch,
        weights: &DeltaRule<Vec<f32>>,
        states: (&mut States, usize),
        rows: RecurrenceRows<'_, Buffer>,
    ) {
        recurrence::recur(self.isa, &mut self.workers, batch, weights, states, rows);
    }

    fn draw(&mut self, logits: &mut Buffer, draws: &[Draw]) {
        let first = self.drawn.len();
        self.drawn.resize(first + draws.len(), None);
        let samplers = Disjoint::new(&mut self.samplers);
        let drawn = Disjoint::new(&mut self.drawn[first..]);
        self.workers.run(draws.len(), |task, worker| {
            // SAFETY: each task comes once, and a worker runs one at a time.
            let (drawn, sampler) = unsafe {
                (
                    &mut drawn.slice(task..task + 1)[0],
                    &mut samplers.slice(worker..worker + 1)[0],
                )
            };
            *drawn = sampler.draw(logits.row(draws[task].row), &draws[task]);
        });
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        Ok(buffer.row(row))
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, ComputeError> {
        Ok(std::mem::take(&mut self.drawn))
    }
}
