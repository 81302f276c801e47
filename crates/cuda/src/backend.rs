//! `Backend` for one GPU. Operations only queue commands, and nothing runs until a result is asked
//! for.
//!
//! The residual stream, unrotated queries and keys, logits, recurrent states and all sums are f32.
//! Keys, values, rotated queries and attention weights are f16, clamped to its range. Other
//! activations are bf16.

use std::sync::Arc;

use bytemuck::cast_slice;
use half::bf16;
use reflexd_compute::{
    Activation, Backend, Batch, ComputeError, DeltaNetBuffers, DeltaNetShape, DeltaNetWeights,
    Draw, HeadNorms, Heads, HostRows, KvFormat, Norm, Part, Precision, Rope, Router, SlotCopier,
    Values, WeightFormat,
};

use crate::attention::{self, KvPool, StagedBatch};
use crate::buffer::{Buffer, number_bytes, stride};
use crate::copier::{Stripe, StripeCopier};
use crate::cublas::{Cublas, WORKSPACE_BYTES};
use crate::delta_net::{self, States};
use crate::driver::{Address, DeviceMemory, MemoryInfo, Stream, failure};
use crate::experts::Routes;
use crate::matrix::{self, Matrix};
use crate::module::{Module, Rows};
use crate::padding::padded_rows;
use crate::pinned::Pinned;
use crate::probe::{Gpu, GpuUnavailable};
use crate::queue::{Argument, Queue, arguments};
use crate::{sample, self_test};

/// This is enough to draw 64 tokens at once from a vocabulary of 128,000.
const SCRATCH_BYTES: usize = 64 << 20;

/// Weights are sent in pieces of this size.
const UPLOAD_BYTES: usize = 32 << 20;

/// Raise it with any change to what a model computes, to the layout of pages or states, or to a
/// kernel's rounding beyond the stated tolerance.
const NUMERICS: u32 = 1;

pub struct Cuda {
    kv_format: KvFormat,
    queue: Queue,
    batch: Option<StagedBatch>,
    drawn: Vec<u32>,
    /// Weights pass through this on their way in, and rows on their way out.
    transfer: Pinned,
    /// The last row of bf16 that was read, as floats.
    row: Vec<f32>,
    /// One operation at a time uses this, for partial attention, expanded weights, or candidate
    /// tokens.
    scratch: DeviceMemory,
    /// Queued commands and graphs hold bare addresses, so nothing is freed before the back end is.
    allocations: Vec<Arc<DeviceMemory>>,
    multiprocessors: usize,
    stream: Arc<Stream>,
}

impl Cuda {
    pub fn new(gpu: &Gpu) -> Result<Self, GpuUnavailable> {
        let mut cuda = Self::with_scratch(gpu, SCRATCH_BYTES)?;
        if let Err(error) = self_test::run(&mut cuda) {
            let problem = format!(
                "a trial product with cuBLAS {} failed: {error}",
                cuda.cublas()
            );
            return Err(GpuUnavailable::new(problem, "update cuBLAS and the driver"));
        }
        Ok(cuda)
    }

    /// Starts without the trial product. Tests ask for little scratch memory, which makes small
    /// shapes take the paths of large ones.
    pub fn with_scratch(gpu: &Gpu, bytes: usize) -> Result<Self, GpuUnavailable> {
        let too_full = |error| match error {
            ComputeError::OutOfDeviceMemory { .. } => GpuUnavailable::full(),
            other => GpuUnavailable::new(other, "check that nvidia-smi works"),
        };
        let stream = Stream::open(gpu.device)?;
        let workspace = DeviceMemory::new(&stream, WORKSPACE_BYTES).map_err(too_full)?;
        let cublas = Cublas::find(gpu.driver, &stream, &workspace)?;
        Ok(Self {
            queue: Queue::new(&stream, Module::load(&stream)?, cublas).map_err(too_full)?,
            kv_format: KvFormat::default(),
            batch: None,
            drawn: Vec::new(),
            transfer: Pinned::new(&stream, 1 << 16).map_err(too_full)?,
            row: Vec::new(),
            scratch: DeviceMemory::new(&stream, bytes).map_err(too_full)?,
            allocations: vec![Arc::new(workspace)],
            multiprocessors: gpu.multiprocessors,
            stream,
        })
    }

    pub fn memory(&self) -> Result<MemoryInfo, ComputeError> {
        self.stream.memory().map_err(failure)
    }

    /// The version and the file of the cuBLAS in use.
    pub fn cublas(&self) -> &str {
        &self.queue.cublas.description
    }

    fn allocate(&mut self, bytes: usize) -> Result<&DeviceMemory, ComputeError> {
        let memory = DeviceMemory::new(&self.stream, bytes)?;
        Ok(self.allocations.push_mut(Arc::new(memory)))
    }

    fn copier(
        &self,
        stripes: Vec<Stripe>,
        slots: usize,
    ) -> Result<Box<dyn SlotCopier>, ComputeError> {
        let stream = self.stream.sibling().map_err(failure)?;
        Ok(Box::new(StripeCopier {
            stripes,
            slots,
            stream,
            _memory: self.allocations.clone(),
        }))
    }

    fn grow_transfer(&mut self, bytes: usize) -> Result<(), ComputeError> {
        if self.transfer.len() < bytes {
            self.transfer = Pinned::new(&self.stream, bytes.next_power_of_two())?;
        }
        Ok(())
    }

    /// Returns the staged row numbers and their padded count.
    fn stage_indices(&mut self, rows: &[u32]) -> (Argument, usize) {
        let count = padded_rows(rows.len());
        (self.queue.staging.records(rows, count, 0), count)
    }

    fn gather_rows(&mut self, from: Rows, rows: &[u32], out: &mut Buffer) {
        let (indices, count) = self.stage_indices(rows);
        let arguments = arguments![from, indices, out.reshape(count, out.width), out.width];
        self.queue
            .launch_rows("gather_rows", out.chunks(), count, arguments);
    }

    /// Stages the batch, unless an earlier operation of the step has done so.
    fn stage(&mut self, batch: &Batch) -> (&mut StagedBatch, &mut Queue) {
        let staged = self
            .batch
            .get_or_insert_with(|| StagedBatch::new(&mut self.queue, batch));
        (staged, &mut self.queue)
    }
}

impl Backend for Cuda {
    type Matrix = Matrix;
    type Vector = Buffer;
    type Buffer = Buffer;
    type KvPool = KvPool;
    type States = States;
    type Routes = Routes;

    fn stored_format(&self, format: WeightFormat) -> WeightFormat {
        matrix::stored_format(format)
    }

    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Matrix, ComputeError> {
        let bytes = parts.iter().map(Matrix::bytes).sum();
        let columns = parts[0].source.columns();
        let working_bytes = Matrix::working_bytes(columns);
        let is_quantized = parts.iter().any(|part| part.format.is_quantized());
        if is_quantized && working_bytes > self.scratch.bytes {
            return Err(ComputeError::Device(format!(
                "a matrix of {columns} columns is too wide to quantize"
            )));
        }

        let address = self.allocate(bytes)?.address;
        self.grow_transfer(bytes.min(UPLOAD_BYTES).max(working_bytes))?;
        Matrix::upload(parts, &mut self.transfer, address)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Buffer, ComputeError> {
        let vector = self.buffer(1, values.len(), Precision::Full)?;
        let bytes = size_of_val(values);
        self.grow_transfer(bytes)?;
        self.transfer.bytes().map_err(failure)?[..bytes].copy_from_slice(cast_slice(values));
        self.transfer
            .start_upload(0..bytes, vector.address)
            .map_err(failure)?;
        Ok(vector)
    }

    fn buffer(
        &mut self,
        max_rows: usize,
        width: usize,
        precision: Precision,
    ) -> Result<Buffer, ComputeError> {
        if sample::scratch_bytes(&self.queue, width) > self.scratch.bytes {
            return Err(ComputeError::Device(format!(
                "rows of {width} numbers are too wide for the GPU; use --device cpu"
            )));
        }
        let memory = self.allocate(Buffer::bytes(max_rows, width, precision))?;
        memory.start_zeroing().map_err(failure)?;
        Ok(Buffer::new(memory.address, max_rows, width, precision))
    }

    fn numerics(&self) -> String {
        format!("cuda {NUMERICS} {:?}", self.kv_format)
    }

    fn set_kv_format(&mut self, format: KvFormat) {
        self.kv_format = format;
    }

    fn page_bytes(&self, layers: &[Heads]) -> usize {
        attention::page_bytes(layers, self.kv_format)
    }

    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<KvPool, ComputeError> {
        let address = self.allocate(pages * self.page_bytes(layers))?.address;
        KvPool::new(
            &self.queue,
            self.multiprocessors,
            &self.scratch,
            layers,
            self.kv_format,
            pages,
            address,
        )
    }

    fn copy_page(&mut self, pool: &mut KvPool, from: u32, to: u32) {
        pool.copy_page(&mut self.queue, from as usize, to as usize);
    }

    fn page_copier(&self, pool: &KvPool) -> Result<Box<dyn SlotCopier>, ComputeError> {
        self.copier(pool.stripes(), pool.pages)
    }

    fn state_bytes(&self, shape: DeltaNetShape) -> usize {
        delta_net::state_bytes(shape)
    }

    fn states(
        &mut self,
        shape: DeltaNetShape,
        layers: usize,
        slots: usize,
    ) -> Result<States, ComputeError> {
        States::new(shape, layers, slots, |bytes| {
            Ok(self.allocate(bytes)?.address)
        })
    }

    fn state_copier(&self, states: &States) -> Result<Box<dyn SlotCopier>, ComputeError> {
        self.copier(states.stripes(), states.slots)
    }

    fn routes(
        &mut self,
        max_rows: usize,
        experts: usize,
        top_k: usize,
    ) -> Result<Routes, ComputeError> {
        Routes::new(max_rows, experts, top_k, |bytes| {
            Ok(self.allocate(bytes)?.address)
        })
    }

    fn embed(&mut self, table: &Matrix, rows: &[u32], out: &mut Buffer) {
        let (indices, count) = self.stage_indices(rows);
        table.look_up(&mut self.queue, indices, count, out);
    }

    fn prepare_for_host_rows(
        &mut self,
        widths: &[usize],
        max_rows: usize,
    ) -> Result<(), ComputeError> {
        self.queue.prepare_for_host_rows(widths, max_rows)
    }

    fn expect_host_rows(&mut self, rows: &Arc<dyn HostRows>) -> Result<(), ComputeError> {
        self.queue.expect_host_rows(rows)
    }

    fn embed_from_host(
        &mut self,
        rows: &Arc<dyn HostRows>,
        table: usize,
        order: &[u32],
        out: &mut Buffer,
    ) {
        let from = self.queue.await_host_rows(rows, table);
        self.gather_rows(from, order, out);
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        assert_eq!(x.width, out.width);
        self.gather_rows(x.view(), rows, out);
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Buffer>,
        out: &mut Buffer,
    ) {
        let rows = residual.rows;
        let width = residual.width;
        assert_eq!(norm.gain.width, width);
        assert!(delta.is_none_or(|delta| delta.rows == rows && delta.width == width));

        let delta = delta.map_or(Rows::default(), Buffer::view);
        let out = out.reshape(rows, width);
        let gain = norm.gain.view();
        let arguments = arguments![residual.view(), delta, gain, norm.epsilon, out, width];
        self.queue.launch("add_norm", [rows, 1], arguments);
    }

    fn norm_add(
        &mut self,
        residual: &mut Buffer,
        delta: &Buffer,
        norm: &Norm<Buffer>,
        factor: f32,
    ) {
        let rows = residual.rows;
        let width = norm.gain.width;
        assert_eq!(delta.rows, rows);
        assert_eq!(delta.width, residual.width);
        assert!(residual.width.is_multiple_of(width));

        let arguments = arguments![
            residual.view(),
            delta.view(),
            norm.gain.view(),
            norm.epsilon,
            factor,
            width
        ];
        self.queue
            .launch("norm_add", [rows, residual.width / width], arguments);
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        let arguments = arguments![x.view(), factor, x.width];
        self.queue
            .launch_rows("scale_rows", x.chunks(), x.rows, arguments);
    }

    fn soft_cap(&mut self, x: &mut Buffer, cap: f32) {
        let arguments = arguments![x.view(), cap, x.width];
        self.queue
            .launch_rows("soft_cap", x.chunks(), x.rows, arguments);
    }

    fn matmul(&mut self, x: &Buffer, weights: &Matrix, bias: Option<&Buffer>, out: &mut Buffer) {
        weights.multiply(&mut self.queue, &self.scratch, x, out);
        if let Some(bias) = bias {
            assert_eq!(bias.width, out.width);
            let arguments = arguments![out.view(), bias.view(), out.width];
            self.queue
                .launch_rows("add_bias", out.chunks(), out.rows, arguments);
        }
    }

    fn route(&mut self, batch: &Batch, logits: &Buffer, router: &Router<Buffer>, out: &mut Routes) {
        let (staged, queue) = self.stage(batch);
        out.choose(queue, staged.slots(), logits, router);
    }

    fn matmul_routed(&mut self, x: &Buffer, experts: &Matrix, routes: &Routes, out: &mut Buffer) {
        experts.multiply_routed(&mut self.queue, x, routes, out);
    }

    fn combine(
        &mut self,
        routed: &Buffer,
        routes: &Routes,
        shared: Option<[&Buffer; 2]>,
        out: &mut Buffer,
    ) {
        routes.combine(&mut self.queue, routed, shared, out);
    }

    fn gate(
        &mut self,
        activation: Activation,
        gates: &Buffer,
        values: &Buffer,
        first_value: usize,
        out: &mut Buffer,
    ) {
        assert_eq!(gates.rows, values.rows);
        assert!(out.width <= gates.width);
        assert!(first_value + out.width <= values.width);

        let kernel = match activation {
            Activation::Silu => "gated_silu",
            Activation::Gelu => "gated_gelu",
            Activation::Sigmoid => "gated_sigmoid",
        };
        let arguments = arguments![
            gates.view(),
            values.view(),
            first_value,
            out.reshape(gates.rows, out.width),
            out.width
        ];
        self.queue
            .launch_rows(kernel, out.chunks(), out.rows, arguments);
    }

    fn rope_table(&mut self, batch: &Batch, rope: &Rope<Buffer>, out: &mut Buffer) {
        let (staged, queue) = self.stage(batch);
        staged.rope_table(queue, rope, out);
    }

    fn rope_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Buffer,
        values: Values<&mut Buffer>,
        norms: &HeadNorms<Buffer>,
        rope_table: &Buffer,
        (pool, layer): (&mut KvPool, usize),
    ) {
        let (staged, queue) = self.stage(batch);
        let pages = staged.pages(queue, batch, pool.heads(layer));
        pages.rope_and_store(queue, qkv, values, norms, rope_table, (pool, layer));
    }

    fn attend(
        &mut self,
        batch: &Batch,
        qkv: &Buffer,
        pool: &KvPool,
        layer: usize,
        out: &mut Buffer,
    ) {
        let scratch = self.scratch.address;
        let (staged, queue) = self.stage(batch);
        staged.attend(queue, batch, qkv, (pool, layer), scratch, out);
    }

    fn gated_delta_net(
        &mut self,
        batch: &Batch,
        weights: &DeltaNetWeights<Buffer>,
        (states, layer): (&mut States, usize),
        rows: DeltaNetBuffers<'_, Buffer>,
    ) {
        let (staged, queue) = self.stage(batch);
        let runs = staged.runs(queue, batch);
        states.gated_delta_net(queue, runs, weights, layer, rows);
    }

    fn sample(&mut self, logits: &mut Buffer, draws: &[Draw]) {
        sample::sample(&mut self.queue, &self.scratch, logits, draws);
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        assert!(row < buffer.rows);
        let size = number_bytes(buffer.precision);
        let from = buffer.address + (row * stride(buffer.width) * size) as Address;
        let bytes = buffer.width * size;
        self.grow_transfer(bytes)?;

        self.batch = None;
        let download = || {
            self.transfer
                .start_download(from, 0..bytes)
                .map_err(failure)
        };
        self.queue.run(download, &mut self.drawn)?;

        let numbers = &self.transfer.bytes().map_err(failure)?[..bytes];
        if buffer.precision == Precision::Full {
            return Ok(cast_slice(numbers));
        }
        self.row = cast_slice::<u8, bf16>(numbers)
            .iter()
            .map(|number| number.to_f32())
            .collect();
        Ok(&self.row)
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, ComputeError> {
        self.batch = None;
        self.queue.run(|| Ok(()), &mut self.drawn)?;
        let tokens = self.drawn.drain(..).map(|token| match token {
            sample::NO_TOKEN => None,
            token => Some(token),
        });
        Ok(tokens.collect())
    }
}
