//! The tuned CPU back end. A token's results have the same bits whatever the batch, the chunking or
//! the thread count.
//!
//! This file only hands each operation to its kernel:
//!
//! - Products go from `matmul`, which shares them out, through `tiles` to the inner loops in
//!   `blocks`.
//! - `adapter` adds a LoRA to a product.
//! - `attention` reads the pages that `kv_pool` lays out.
//! - `delta_net` has Gated DeltaNet, and `convolution` the other use of recurrent states.
//! - `elementwise` and `streams` have all that works on one row at a time.
//!
//! Kernels are written against the traits in `simd`, and run on the threads of `workers`.

mod adapter;
mod attention;
mod blocks;
mod buffer;
mod ceilings;
mod convolution;
mod delta_net;
mod disjoint;
mod elementwise;
mod experts;
mod kv_pool;
mod matmul;
mod matrix;
mod memory;
mod simd;
mod slots;
mod streams;
mod tiles;
mod workers;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use reflexd_quant::Part;

use self::adapter::Adaptation;
use self::buffer::Buffer;
use self::delta_net::States;
use self::disjoint::Disjoint;
use self::elementwise::{
    AddNorm, Gate, NormAdd, PrepareHeads, SoftCap, add_weighted, write_rope_row,
};
use self::kv_pool::{KvPool, Reader, Writer};
use self::matmul::{Product, Products};
use self::matrix::Matrix;
use self::memory::Arena;
pub use self::simd::InstructionSet;
use self::streams::{MixStreams, NormStreams, Spread};
pub use self::workers::Workers;
use crate::activation::Activation;
use crate::adapter::{AdaptedRows, LayerChanges};
use crate::attention::{HeadNorms, Heads, PAGE_TOKENS, Rope, Values};
use crate::backend::{Backend, Precision};
use crate::batch::Batch;
use crate::convolution::Convolution;
use crate::copier::SlotCopier;
use crate::delta_net::{DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, sigmoid};
use crate::draw::{Draw, Drawn};
use crate::error::ComputeError;
use crate::experts::{ExpertBuffers, ExpertKind, ExpertWeights, SharedExpert};
use crate::host_rows::HostRows;
use crate::index::IndexWeights;
use crate::kv_format::KvFormat;
use crate::norm::Norm;
use crate::routes::{Router, Routes};
use crate::sampler::Sampler;

/// Raise it with any change to a kernel's rounding, to what a model computes, or to the layout of
/// pages or states.
const NUMERICS: u32 = 1;

pub struct Cpu {
    isa: InstructionSet,
    kv_format: KvFormat,
    workers: Workers,
    arena: Arena,
    products: Products,
    attention: attention::Scratch,
    /// Each thread has its own sampler.
    samplers: Vec<Sampler>,
    drawn: Vec<Option<Drawn>>,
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

    /// Sets a buffer's number of rows, and calls `write(index, row)` for each.
    pub fn write(
        &mut self,
        buffer: &mut Buffer,
        rows: usize,
        write: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        buffer.fill(&mut self.workers, rows, write);
    }

    /// Multiplies by each route's expert. `x` has a row for each token, or a row for each route.
    fn matmul_routed(&mut self, x: &Buffer, experts: &Matrix, routes: &Routes, out: &mut Buffer) {
        let product = Product {
            x,
            weights: experts,
            bias: None,
            out,
        };
        self.products
            .routed(self.isa, &mut self.workers, routes, product);
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type KvPool = KvPool;
    type States = States;
    type Routes = Routes;
    type Adapter = LayerChanges;

    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Matrix, ComputeError> {
        Matrix::load(parts, &mut self.arena, &mut self.workers)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, ComputeError> {
        Ok(values.to_vec())
    }

    fn load_adapter(&mut self, changes: LayerChanges) -> Result<LayerChanges, ComputeError> {
        Ok(changes)
    }

    fn buffer(
        &mut self,
        max_rows: usize,
        width: usize,
        _precision: Precision,
    ) -> Result<Buffer, ComputeError> {
        Buffer::new(&mut self.arena, max_rows, width)
    }

    fn numerics(&self) -> String {
        // AVX-512 gives the same bits as AVX2, so the two share a name.
        let isa = self.isa.narrow();
        let architecture = std::env::consts::ARCH;
        format!("cpu {NUMERICS} {architecture} {isa} {:?}", self.kv_format)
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

    fn page_copier(&self, pool: &KvPool) -> Result<Box<dyn SlotCopier>, ComputeError> {
        Ok(Box::new(pool.pages.clone()))
    }

    fn state_bytes(&self, shape: DeltaNetShape) -> usize {
        delta_net::layer_len(shape) * size_of::<f32>()
    }

    fn states(
        &mut self,
        shape: DeltaNetShape,
        layers: usize,
        carried_width: usize,
        slots: usize,
    ) -> Result<States, ComputeError> {
        States::new(&mut self.arena, shape, layers, carried_width, slots)
    }

    fn state_copier(&self, states: &States) -> Result<Box<dyn SlotCopier>, ComputeError> {
        Ok(Box::new(states.numbers.clone()))
    }

    fn routes(
        &mut self,
        _max_rows: usize,
        _experts: usize,
        top_k: usize,
    ) -> Result<Routes, ComputeError> {
        Ok(Routes::new(top_k))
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
        let had_arrived = rows.has_arrived(table);
        let start = Instant::now();
        let (format, bytes) = rows.wait(table);
        let stall = if had_arrived {
            Duration::ZERO
        } else {
            start.elapsed()
        };
        rows.note_stall(stall);

        out.fill(&mut self.workers, order.len(), |index, out| {
            format.decode(bytes[order[index] as usize], out, |x| x)
        });
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        out.fill(&mut self.workers, rows.len(), |index, out| {
            out.copy_from_slice(x.row(rows[index] as usize))
        });
    }

    fn gather_columns(&mut self, x: &Buffer, columns: &Vec<f32>, out: &mut Buffer) {
        out.fill(&mut self.workers, x.rows(), |index, out| {
            let row = x.row(index);
            for (out, &column) in out.iter_mut().zip(columns) {
                *out = row[column as usize];
            }
        });
    }

    fn concat_rows(&mut self, left: &Buffer, right: &Buffer, out: &mut Buffer) {
        out.fill(&mut self.workers, left.rows(), |row, out| {
            let (first, second) = out.split_at_mut(left.width());
            first.copy_from_slice(left.row(row));
            second.copy_from_slice(right.row(row));
        });
    }

    fn join_rows(&mut self, batch: &Batch, x: &Buffer, out: &mut Buffer) {
        let group = out.width() / x.width();
        out.fill(&mut self.workers, batch.rows(), |row, out| {
            for (part, out) in out.chunks_mut(x.width()).enumerate() {
                out.copy_from_slice(x.row(row * group + part));
            }
        });
    }

    fn convolve(
        &mut self,
        batch: &Batch,
        x: &Buffer,
        convolution: &Convolution<Vec<f32>>,
        states: &mut States,
        out: &mut Buffer,
    ) {
        convolution::convolve(&mut self.workers, batch, x, convolution, states, out);
    }

    fn add(&mut self, x: &mut Buffer, delta: &Buffer) {
        x.fill(&mut self.workers, delta.rows(), |row, x| {
            add_weighted(x, delta.row(row), 1.0);
        });
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Vec<f32>>,
        out: &mut Buffer,
    ) {
        let rows = residual.rows();
        let width = residual.width();
        let stride = residual.stride();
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

    fn norm_streams(
        &mut self,
        x: &Buffer,
        streams: usize,
        norm: &Norm<Vec<f32>>,
        out: &mut Buffer,
    ) {
        out.fill(&mut self.workers, x.rows(), |row, out| {
            self.isa.run(NormStreams {
                x: x.row(row),
                streams,
                norm,
                out,
            });
        });
    }

    fn mix_streams(&mut self, logits: &Buffer, x: &Buffer, out: &mut Buffer) {
        out.fill(&mut self.workers, x.rows(), |row, out| {
            self.isa.run(MixStreams {
                logits: logits.row(row),
                x: x.row(row),
                out,
            });
        });
    }

    fn inject(&mut self, streams: &mut Buffer, delta: &Buffer, logits: &Buffer) {
        streams.fill(&mut self.workers, delta.rows(), |row, streams| {
            streams::inject(streams, delta.row(row), logits.row(row));
        });
    }

    fn spread(&mut self, keys: &Buffer, queries: &Buffer, value: &Buffer, out: &mut Buffer) {
        out.fill(&mut self.workers, value.rows(), |row, out| {
            self.isa.run(Spread {
                keys: keys.row(row),
                queries: queries.row(row),
                value: value.row(row),
                out,
            });
        });
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        x.fill(&mut self.workers, x.rows(), |_, row| {
            for x in row {
                *x *= factor;
            }
        });
    }

    fn soft_cap(&mut self, x: &mut Buffer, cap: f32) {
        x.fill(&mut self.workers, x.rows(), |_, x| {
            self.isa.run(SoftCap { x, cap })
        });
    }

    fn matmul(&mut self, x: &Buffer, weights: &Matrix, bias: Option<&Vec<f32>>, out: &mut Buffer) {
        let product = Product {
            x,
            weights,
            bias: bias.map(Vec::as_slice),
            out,
        };
        self.products.dense(self.isa, &mut self.workers, product);
    }

    fn matmul_gated(
        &mut self,
        x: &Buffer,
        weights: &Matrix,
        bias: Option<&Vec<f32>>,
        activation: Activation,
        gate_up: &mut Buffer,
        out: &mut Buffer,
    ) {
        self.matmul(x, weights, bias, gate_up);
        self.gate(activation, gate_up, gate_up, out.width(), out);
    }

    fn adapt(
        &mut self,
        adapted: &[AdaptedRows<'_, LayerChanges>],
        layer: usize,
        x: &Buffer,
        out: &mut Buffer,
    ) {
        for AdaptedRows { rows, adapter } in adapted {
            if let Some(change) = &adapter[layer] {
                let rows = rows.clone();
                Adaptation { change, rows, x }.add_to(self.isa, &mut self.workers, out);
            }
        }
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

    fn run_experts(
        &mut self,
        x: &Buffer,
        experts: &ExpertWeights<Matrix, Vec<f32>>,
        routes: &Routes,
        mut rows: ExpertBuffers<'_, Buffer>,
    ) {
        self.matmul_routed(x, &experts.gate, routes, rows.gate);
        self.matmul_routed(x, &experts.up, routes, rows.up);
        match &experts.kind {
            ExpertKind::Plain(activation) => {
                self.gate(*activation, rows.gate, rows.up, 0, rows.gated);
                self.matmul_routed(rows.gated, &experts.down, routes, rows.out);
            }
            ExpertKind::Clamped(clamped) => {
                experts::gate_clamped(self.isa, &mut self.workers, clamped, routes, &mut rows);
                self.matmul_routed(rows.gated, &experts.down, routes, rows.out);
                experts::add_biases(&mut self.workers, &clamped.down_bias, routes, rows.out);
            }
        }
    }

    fn combine(
        &mut self,
        routed: &Buffer,
        routes: &Routes,
        shared: Option<SharedExpert<'_, Buffer>>,
        out: &mut Buffer,
    ) {
        let tokens = routed.rows() / routes.top_k;
        out.fill(&mut self.workers, tokens, |token, out| {
            out.fill(0.0);
            for (index, route) in routes.of(token) {
                add_weighted(out, routed.row(index), route.weight);
            }
            if let Some(SharedExpert { output, logits }) = shared {
                let logit = logits.row(token)[logits.width() - 1];
                add_weighted(out, output.row(token), sigmoid(logit));
            }
        });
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
            let gates = &gates.row(row)[..out.len()];
            let values = &values.row(row)[first_value..][..out.len()];
            self.isa.run(Gate {
                activation,
                gates,
                values,
                out,
            });
        });
    }

    fn rope_table(&mut self, batch: &Batch, rope: &Rope<Vec<f32>>, out: &mut Buffer) {
        out.fill(&mut self.workers, batch.rows(), |row, out| {
            write_rope_row(rope, batch.position(row), out);
        });
    }

    fn rope_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Buffer,
        values: Values<&mut Buffer>,
        norms: &HeadNorms<Vec<f32>>,
        rope_table: &Buffer,
        (pool, layer): (&mut KvPool, usize),
    ) {
        let mut bytes = pool.pages.lock();
        let pages = Writer {
            layout: pool.layers[layer],
            bytes: Disjoint::new(&mut bytes),
        };
        let heads = pages.layout.heads;
        assert!(qkv.width() == values.row_width(heads) && rope_table.width() == heads.size);

        let mut memory_stride = 0;
        let mut memory = None;
        if let Values::FromTable(buffer) = values {
            memory_stride = buffer.stride();
            memory = Some(Disjoint::new(buffer.padded_mut(batch.rows())));
        }

        qkv.fill(&mut self.workers, batch.rows(), |row, qkv| {
            let (queries, rest) = qkv.split_at_mut(heads.query_width());
            let (keys, projected) = rest.split_at_mut(heads.kv_width().min(rest.len()));
            let values = match &memory {
                Some(memory) => {
                    let start = row * memory_stride;
                    // SAFETY: `fill` visits each row once.
                    let memory = unsafe { memory.slice(start..start + memory_stride) };
                    &mut memory[..keys.len()]
                }
                None => projected,
            };
            self.isa.run(PrepareHeads {
                queries,
                keys,
                values,
                adds_keys: memory.is_some(),
                norms,
                rope: rope_table.row(row),
                position: batch.position(row),
            });

            let page = batch.page(row, heads);
            let slot = batch.position(row) % PAGE_TOKENS;
            // SAFETY: `fill` visits each row once, and a `Batch` never puts two rows in one slot.
            unsafe { pages.store(page, slot, keys, values) };
        });
    }

    fn attend(
        &mut self,
        batch: &Batch,
        qkv: &Buffer,
        pool: &KvPool,
        layer: usize,
        sinks: Option<&Vec<f32>>,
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
            (pages, sinks.map(Vec::as_slice)),
            out,
        );
    }

    fn store_index(
        &mut self,
        batch: &Batch,
        queries: &mut Buffer,
        keys: &Buffer,
        weights: &IndexWeights<Vec<f32>>,
        (pool, layer): (&mut KvPool, usize),
    ) {
        let rows = (queries, keys);
        attention::store_index(
            self.isa,
            &mut self.workers,
            batch,
            rows,
            weights,
            (pool, layer),
        );
    }

    fn attend_indexed(
        &mut self,
        batch: &Batch,
        qkv: &Buffer,
        index_queries: &Buffer,
        (pool, layer): (&KvPool, usize),
        out: &mut Buffer,
    ) {
        let pages = Reader {
            layout: pool.layers[layer],
            bytes: &pool.pages.lock(),
        };
        let queries = (qkv, index_queries);
        attention::attend_indexed(self.isa, &mut self.workers, batch, queries, &pages, out);
    }

    fn gated_delta_net(
        &mut self,
        batch: &Batch,
        weights: &DeltaNetWeights<Vec<f32>>,
        (states, layer): (&mut States, usize),
        rows: DeltaNetBuffers<'_, Buffer>,
    ) {
        delta_net::gated_delta_net(
            self.isa,
            &mut self.workers,
            batch,
            weights,
            states,
            layer,
            rows,
        );
    }

    fn sample(&mut self, logits: &Buffer, hidden: &Buffer, draws: &[Draw]) {
        let first = self.drawn.len();
        self.drawn.resize(first + draws.len(), None);
        let samplers = Disjoint::new(&mut self.samplers);
        let drawn = Disjoint::new(&mut self.drawn[first..]);
        self.workers.run(draws.len(), |task, worker| {
            // SAFETY: each task comes once, so no other thread writes this result.
            let drawn = unsafe { &mut drawn.slice(task..task + 1)[0] };
            // SAFETY: a worker runs one task at a time, so no other thread uses its sampler.
            let sampler = unsafe { &mut samplers.slice(worker..worker + 1)[0] };
            let draw = &draws[task];
            *drawn = sampler.pick(logits.row(draw.row), hidden.row(draw.row), draw);
        });
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        Ok(buffer.row(row))
    }

    fn upload(&mut self, numbers: &[f32], buffer: &mut Buffer) -> Result<(), ComputeError> {
        let width = buffer.width();
        self.write(buffer, numbers.len() / width, |row, out| {
            out.copy_from_slice(&numbers[row * width..][..width])
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Option<Drawn>>, ComputeError> {
        Ok(std::mem::take(&mut self.drawn))
    }
}
