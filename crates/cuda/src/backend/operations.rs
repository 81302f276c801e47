//! `Backend` for one GPU. Operations only queue commands, and nothing runs until a result is asked
//! for.
//!
//! The residual stream, unrotated queries and keys, logits, recurrent states and all sums are f32.
//! Keys, values, rotated queries and attention weights are f16, clamped to its range, and so are
//! an index's keys. The factors of the chunked delta rule are f16 too, unclamped. Other activations
//! are bf16.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use half::bf16;
use reflexd_compute::{
    Activation, AdaptedRows, Backend, Batch, ComputeError, Convolution, DeltaNetBuffers,
    DeltaNetShape, DeltaNetWeights, DraftCheck, Draw, Drawn, ExpertBuffers, ExpertSources,
    ExpertWeights, HeadNorms, Heads, HostRows, IndexWeights, KvFormat, LayerChanges, Norm, Part,
    Precision, Rope, Router, SharedExpert, SlotCopier, TableShape, Values, WeightFormat,
};

use super::Cuda;
use crate::adapter::{Adapter, StagedTiles};
use crate::attention::{self, KvPool};
use crate::buffer::{Buffer, number_bytes, stride};
use crate::delta_net::{self, States};
use crate::driver::{Address, failure};
use crate::mapped_tables::MappedTables;
use crate::matrix::{self, Matrix};
use crate::padding::padded_rows;
use crate::queue::arguments;
use crate::routes::Routes;
use crate::{elementwise, routing, sample, streams};

/// Raise it with any change to what a model computes, to the layout of pages or states, or to a
/// kernel's rounding beyond the stated tolerance.
const NUMERICS: u32 = 1;

impl Backend for Cuda {
    type Matrix = Matrix;
    type Vector = Buffer;
    type Buffer = Buffer;
    type KvPool = KvPool;
    type States = States;
    type Routes = Routes;
    type Adapter = Adapter;

    fn stored_bytes(&self, format: WeightFormat, weights: usize) -> usize {
        matrix::stored_bytes(format, weights)
    }

    fn stored_width(&self, columns: usize) -> usize {
        stride(columns)
    }

    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Matrix, ComputeError> {
        let bytes = parts.iter().map(Matrix::bytes).sum();
        let address = self.allocate(bytes)?.address;
        Matrix::load(&self.queue, &mut self.uploader, parts, address)
    }

    fn load_experts(
        &mut self,
        sources: &ExpertSources<'_>,
    ) -> Result<ExpertWeights<Matrix, Buffer>, ComputeError> {
        let Some(host_experts) = &mut self.host_experts else {
            return sources.load_first(sources.count(), self);
        };
        let [gate, up, down] = host_experts.load(sources)?;
        let mut on_gpu = |parts: &[Part<'_>], address| {
            Matrix::without_weights(&self.queue, &mut self.uploader, &parts[..1], address)
        };
        Ok(ExpertWeights {
            gate: on_gpu(&sources.weights.gate, gate)?,
            up: on_gpu(&sources.weights.up, up)?,
            down: on_gpu(&sources.weights.down, down)?,
            kind: sources.weights.kind.load(self)?,
        })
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

    fn load_adapter(&mut self, changes: LayerChanges) -> Result<Adapter, ComputeError> {
        Adapter::load(&self.stream, &changes)
    }

    fn buffer(
        &mut self,
        max_rows: usize,
        width: usize,
        precision: Precision,
    ) -> Result<Buffer, ComputeError> {
        if sample::scratch_bytes(&self.queue, width) > self.queue.scratch.bytes() {
            return Err(ComputeError::Device(format!(
                "rows of {width} numbers are too wide for the GPU; use --device cpu"
            )));
        }
        self.sampler.reserve(&self.stream, max_rows)?;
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
        KvPool::new(&self.queue, layers, self.kv_format, pages, address)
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
        carried_width: usize,
        slots: usize,
    ) -> Result<States, ComputeError> {
        States::new(shape, layers, carried_width, slots, |bytes| {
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
        let indices = self.sampler.stage_tokens(&mut self.queue, rows);
        table.look_up(&mut self.queue, indices, padded_rows(rows.len()), out);
    }

    fn map_tables<E: From<ComputeError>>(
        &mut self,
        shapes: &[TableShape],
        max_rows: usize,
        read: impl FnMut(usize, Range<usize>) -> Result<Vec<u8>, E>,
    ) -> Result<bool, E> {
        assert!(self.mapped_tables.is_none());
        self.mapped_tables = MappedTables::load(&self.stream, shapes, max_rows, read)?;
        Ok(self.mapped_tables.is_some())
    }

    fn embed_mapped(&mut self, table: usize, rows: &[u32], out: &mut Buffer) {
        let tables = self.mapped_tables.as_mut().expect("tables are mapped");
        tables.look_up(&mut self.queue, &mut self.sampler, (table, rows), out);
    }

    fn prepare_for_host_rows(
        &mut self,
        shapes: &[TableShape],
        max_keys: usize,
    ) -> Result<(), ComputeError> {
        self.queue
            .prepare_for_host_rows(shapes, max_keys, &mut self.uploader.codebooks)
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
        if self.queue.is_rehearsing() {
            let out_rows = out.reshape(padded_rows(order.len()), out.width);
            let arguments = arguments![out_rows, out.width];
            return self.queue.launch("make_up_rows", [out.rows, 1], arguments);
        }
        self.queue.embed_from_host(rows, table, order, out);
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        assert_eq!(x.width, out.width);
        let count = padded_rows(rows.len());
        let indices = self.sampler.stage_rows(&mut self.queue, rows);
        let arguments = arguments![x.view(), indices, out.reshape(count, out.width), out.width];
        self.queue
            .launch_rows("gather_rows", out.chunks(), count, arguments);
    }

    fn gather_columns(&mut self, x: &Buffer, columns: &Buffer, out: &mut Buffer) {
        elementwise::gather_columns(&mut self.queue, x, columns, out);
    }

    fn concat_rows(&mut self, left: &Buffer, right: &Buffer, out: &mut Buffer) {
        assert_eq!(left.rows, right.rows);
        let joined = out.reshape(left.rows, left.width + right.width);
        let arguments = arguments![left.view(), right.view(), left.width, out.width, joined];
        self.queue
            .launch_rows("concat_rows", out.width, out.rows, arguments);
    }

    fn join_rows(&mut self, batch: &Batch, x: &Buffer, out: &mut Buffer) {
        let joined = out.reshape(padded_rows(batch.rows()), out.width);
        let arguments = arguments![x.view(), x.rows, x.width, out.width, joined];
        self.queue
            .launch_rows("join_rows", out.width, out.rows, arguments);
    }

    fn convolve(
        &mut self,
        batch: &Batch,
        x: &Buffer,
        convolution: &Convolution<Buffer>,
        states: &mut States,
        out: &mut Buffer,
    ) {
        let (staged, queue) = self.stage(batch);
        let runs = staged.runs(queue, batch);
        states.convolve(queue, runs, x, convolution, out);
    }

    fn add(&mut self, x: &mut Buffer, delta: &Buffer) {
        elementwise::add(&mut self.queue, x, delta);
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Buffer>,
        out: &mut Buffer,
    ) {
        elementwise::add_norm(&mut self.queue, residual, delta, norm, out);
    }

    fn norm_add(
        &mut self,
        residual: &mut Buffer,
        delta: &Buffer,
        norm: &Norm<Buffer>,
        factor: f32,
    ) {
        elementwise::norm_add(&mut self.queue, residual, delta, norm, factor);
    }

    fn norm_streams(&mut self, x: &Buffer, streams: usize, norm: &Norm<Buffer>, out: &mut Buffer) {
        streams::norm(&mut self.queue, x, streams, norm, out);
    }

    fn mix_streams(&mut self, logits: &Buffer, x: &Buffer, out: &mut Buffer) {
        streams::mix(&mut self.queue, logits, x, out);
    }

    fn inject(&mut self, streams: &mut Buffer, delta: &Buffer, logits: &Buffer) {
        streams::inject(&mut self.queue, streams, delta, logits);
    }

    fn spread(&mut self, keys: &Buffer, queries: &Buffer, value: &Buffer, out: &mut Buffer) {
        streams::spread(&mut self.queue, keys, queries, value, out);
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        elementwise::scale(&mut self.queue, x, factor);
    }

    fn soft_cap(&mut self, x: &mut Buffer, cap: f32) {
        elementwise::soft_cap(&mut self.queue, x, cap);
    }

    fn matmul(&mut self, x: &Buffer, weights: &Matrix, bias: Option<&Buffer>, out: &mut Buffer) {
        weights.multiply(&mut self.queue, x, bias, out);
    }

    fn matmul_gated(
        &mut self,
        x: &Buffer,
        weights: &Matrix,
        bias: Option<&Buffer>,
        activation: Activation,
        gate_up: &mut Buffer,
        out: &mut Buffer,
    ) {
        weights.multiply_gated(&mut self.queue, x, bias, activation, gate_up, out);
    }

    fn adapt(
        &mut self,
        adapted: &[AdaptedRows<'_, Adapter>],
        layer: usize,
        x: &Buffer,
        out: &mut Buffer,
    ) {
        let queue = &mut self.queue;
        let tiles = self
            .adapted_tiles
            .get_or_insert_with(|| StagedTiles::new(queue, adapted));
        tiles.adapt(queue, adapted, layer, x, out);
    }

    fn route(&mut self, batch: &Batch, logits: &Buffer, router: &Router<Buffer>, out: &mut Routes) {
        let (staged, queue) = self.stage(batch);
        routing::route(queue, staged.slots(), logits, router, out);
    }

    fn matmul_and_route(
        &mut self,
        batch: &Batch,
        x: &Buffer,
        weights: (&Matrix, Option<&Buffer>),
        router: &Router<Buffer>,
        logits: &mut Buffer,
        out: &mut Routes,
    ) {
        let (staged, queue) = self.stage(batch);
        routing::multiply_and_route(queue, staged.slots(), x, weights, router, logits, out);
    }

    fn run_experts(
        &mut self,
        x: &Buffer,
        experts: &ExpertWeights<Matrix, Buffer>,
        routes: &Routes,
        mut rows: ExpertBuffers<'_, Buffer>,
    ) {
        let queue = &mut self.queue;
        if let Some(host_experts) = &mut self.host_experts {
            return host_experts.run_experts(queue, x, experts, routes, rows);
        }
        let weights = ([&experts.gate, &experts.up, &experts.down], &experts.kind);
        matrix::multiply_experts(queue, x, weights, (routes, routes.experts), &mut rows);
        matrix::add_expert_biases(queue, &experts.kind, routes, rows.out);
    }

    fn combine(
        &mut self,
        routed: &Buffer,
        routes: &Routes,
        shared: Option<SharedExpert<'_, Buffer>>,
        out: &mut Buffer,
    ) {
        routing::combine(&mut self.queue, routed, routes, shared, out);
    }

    fn gate(
        &mut self,
        activation: Activation,
        gates: &Buffer,
        values: &Buffer,
        first_value: usize,
        out: &mut Buffer,
    ) {
        elementwise::gate(&mut self.queue, activation, gates, values, first_value, out);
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
        sinks: Option<&Buffer>,
        out: &mut Buffer,
    ) {
        let (staged, queue) = self.stage(batch);
        staged.attend(queue, batch, qkv, (pool, layer), sinks, out);
    }

    fn store_index(
        &mut self,
        batch: &Batch,
        queries: &mut Buffer,
        keys: &Buffer,
        weights: &IndexWeights<Buffer>,
        (pool, layer): (&mut KvPool, usize),
    ) {
        let (staged, queue) = self.stage(batch);
        let pages = staged.pages(queue, batch, pool.heads(layer));
        pages.store_index(queue, queries, keys, weights, (pool, layer));
    }

    fn attend_indexed(
        &mut self,
        batch: &Batch,
        qkv: &Buffer,
        index_queries: &Buffer,
        (pool, layer): (&KvPool, usize),
        out: &mut Buffer,
    ) {
        let (staged, queue) = self.stage(batch);
        staged.attend_indexed(queue, batch, (qkv, index_queries), (pool, layer), out);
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

    fn sample(&mut self, logits: &Buffer, hidden: &Buffer, draws: &[Draw]) {
        self.sampler.sample(&mut self.queue, logits, hidden, draws);
    }

    fn begin_batch(&mut self) {
        self.batch = None;
        self.adapted_tiles = None;
    }

    fn check_drafts(&mut self, checks: &[DraftCheck]) {
        self.sampler.check_drafts(&mut self.queue, checks);
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        assert!(row < buffer.rows);
        let size = number_bytes(buffer.precision);
        let from = buffer.address + (row * stride(buffer.width) * size) as Address;
        let bytes = buffer.width * size;
        self.finish_into_transfer(from, bytes)?;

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

    fn download(&mut self, buffer: &Buffer, rows: usize) -> Result<Vec<f32>, ComputeError> {
        assert!(rows <= buffer.rows && buffer.precision == Precision::Full);
        let stride = stride(buffer.width);
        let bytes = rows * stride * size_of::<f32>();
        self.finish_into_transfer(buffer.address, bytes)?;

        let padded: &[f32] = cast_slice(&self.transfer.bytes().map_err(failure)?[..bytes]);
        let mut numbers = Vec::with_capacity(rows * buffer.width);
        for row in padded.chunks(stride) {
            numbers.extend_from_slice(&row[..buffer.width]);
        }
        Ok(numbers)
    }

    fn upload(&mut self, numbers: &[f32], buffer: &mut Buffer) -> Result<(), ComputeError> {
        assert_eq!(buffer.precision, Precision::Full);
        let width = buffer.width;
        buffer.reshape(numbers.len() / width, width);
        let bytes = buffer.rows * stride(width) * size_of::<f32>();
        self.grow_transfer(bytes)?;

        let padded: &mut [f32] =
            cast_slice_mut(&mut self.transfer.bytes().map_err(failure)?[..bytes]);
        for (row, out) in numbers.chunks(width).zip(padded.chunks_mut(stride(width))) {
            out[..width].copy_from_slice(row);
            out[width..].fill(0.0);
        }
        self.transfer
            .start_upload(0..bytes, buffer.address)
            .map_err(failure)
    }

    fn finish(&mut self) -> Result<Vec<Option<Drawn>>, ComputeError> {
        self.submit()?;
        self.collect()
    }

    /// A step with experts in host memory keeps the host busy until it nearly ends.
    fn runs_ahead(&self) -> bool {
        self.host_experts.is_none()
    }

    fn submit(&mut self) -> Result<(), ComputeError> {
        self.end_operations();
        self.sampler.end_step();
        let submitted = self.queue.submit(self.host_experts.as_mut());
        if submitted.is_err() {
            if let Some(experts) = &mut self.host_experts {
                experts.abandon();
            }
            self.sampler.abandon();
        }
        submitted
    }

    fn collect(&mut self) -> Result<Vec<Option<Drawn>>, ComputeError> {
        let mut drawn = std::mem::take(&mut self.drawn);
        match self.queue.collect() {
            Ok(results) => drawn.extend(self.sampler.read(&results)),
            Err(error) => {
                self.sampler.abandon();
                return Err(error);
            }
        }
        if let Some(experts) = &mut self.host_experts {
            experts.follow_traffic()?;
        }
        Ok(drawn)
    }
}
