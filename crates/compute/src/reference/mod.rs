//! The plainest possible back end, summing in 64 bits. It defines what the tuned ones must compute.

mod attention;
mod delta_net;
mod math;
mod streams;

use std::io;
use std::sync::Arc;

use reflexd_quant::{Coding, Part};

use self::attention::{Entry, KvPool, rope_row, rotate};
use self::delta_net::States;
use self::math::{activate, dot, normalized};
use crate::activation::Activation;
use crate::adapter::{AdaptedRows, LayerChanges};
use crate::attention::{HeadNorms, Heads, PAGE_TOKENS, Rope, Values};
use crate::backend::{Backend, Precision};
use crate::batch::Batch;
use crate::convolution::Convolution;
use crate::copier::SlotCopier;
use crate::delta_net::{DeltaNetBuffers, DeltaNetShape, DeltaNetWeights};
use crate::draw::{Draw, Drawn};
use crate::error::ComputeError;
use crate::experts::{ClampedExperts, ExpertBuffers, ExpertKind, ExpertWeights, SharedExpert};
use crate::host_rows::HostRows;
use crate::index::IndexWeights;
use crate::kv_format::KvFormat;
use crate::norm::Norm;
use crate::routes::{Router, Routes};
use crate::sampler::Sampler;

type Rows = Vec<Vec<f32>>;

pub struct Buffer {
    rows: Rows,
    width: usize,
}

impl Buffer {
    fn numbers(&mut self) -> impl Iterator<Item = &mut f32> {
        self.rows.iter_mut().flatten()
    }
}

#[derive(Default)]
pub struct Reference {
    drawn: Vec<Option<Drawn>>,
    kv_format: KvFormat,
}

fn no_copier() -> ComputeError {
    ComputeError::Device("the reference keeps its pools in no order of bytes".into())
}

/// Reads a part's rows, rounded to its format.
fn load_part(part: &Part<'_>) -> io::Result<Rows> {
    let mut rows = Rows::new();
    for row in 0..part.source.rows() {
        if part.format.coding() == Coding::Integers {
            let groups = part.groups(row..row + 1)?;
            let values = groups.iter().flat_map(|group| group.to_f32());
            rows.push(values.take(part.source.columns()).collect());
        } else {
            let values = part.floats(row..row + 1)?.into_iter();
            rows.push(values.map(|value| part.format.round(value)).collect());
        }
    }
    Ok(rows)
}

/// Multiplies by each route's expert. `x` has a row for each token, or a row for each route.
fn matmul_routed(x: &Buffer, experts: &[Rows], routes: &Routes, out: &mut Buffer) {
    out.rows.clear();
    for (index, route) in routes.all.iter().enumerate() {
        let routes_per_row = routes.all.len() / x.rows.len();
        let x = &x.rows[index / routes_per_row];
        let outputs = experts[route.expert].iter().map(|row| dot(x, row) as f32);
        out.rows.push(outputs.collect());
    }
}

fn add_routed_biases(biases: &[f32], routes: &Routes, x: &mut Buffer) {
    for (route, row) in x.rows.iter_mut().enumerate() {
        let bias = routes.bias(route, biases, row.len());
        for (x, bias) in row.iter_mut().zip(bias) {
            *x += bias;
        }
    }
}

fn gate_clamped(
    experts: &ClampedExperts<Vec<f32>>,
    gates: &Buffer,
    ups: &Buffer,
    out: &mut Buffer,
) {
    let swiglu = |(gate, up): (&f32, &f32)| {
        let gate = gate.clamp(f32::NEG_INFINITY, experts.limit);
        let up = up.clamp(-experts.limit, experts.limit);
        gate / (1.0 + (-experts.alpha * gate).exp()) * (up + 1.0)
    };
    out.rows.clear();
    for (gates, ups) in gates.rows.iter().zip(&ups.rows) {
        out.rows.push(gates.iter().zip(ups).map(swiglu).collect());
    }
}

impl Backend for Reference {
    type Matrix = Vec<Rows>;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type KvPool = KvPool;
    type States = States;
    type Routes = Routes;
    type Adapter = LayerChanges;

    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Vec<Rows>, ComputeError> {
        parts
            .iter()
            .map(load_part)
            .collect::<Result<_, _>>()
            .map_err(ComputeError::Source)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, ComputeError> {
        Ok(values.to_vec())
    }

    fn load_adapter(&mut self, changes: LayerChanges) -> Result<LayerChanges, ComputeError> {
        Ok(changes)
    }

    fn buffer(
        &mut self,
        _max_rows: usize,
        width: usize,
        _precision: Precision,
    ) -> Result<Buffer, ComputeError> {
        Ok(Buffer {
            rows: Rows::new(),
            width,
        })
    }

    fn numerics(&self) -> String {
        format!("reference {:?}", self.kv_format)
    }

    fn set_kv_format(&mut self, format: KvFormat) {
        self.kv_format = format;
    }

    fn page_bytes(&self, layers: &[Heads]) -> usize {
        layers
            .iter()
            .map(|heads| 2 * heads.kv_width() * PAGE_TOKENS * size_of::<f32>())
            .sum()
    }

    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<KvPool, ComputeError> {
        Ok(KvPool::new(layers, pages))
    }

    fn copy_page(&mut self, pool: &mut KvPool, from: u32, to: u32) {
        pool.copy_page(from, to);
    }

    fn page_copier(&self, _pool: &KvPool) -> Result<Box<dyn SlotCopier>, ComputeError> {
        Err(no_copier())
    }

    fn state_copier(&self, _states: &States) -> Result<Box<dyn SlotCopier>, ComputeError> {
        Err(no_copier())
    }

    fn state_bytes(&self, shape: DeltaNetShape) -> usize {
        (shape.conv_kernel * shape.channels() + shape.key_size * shape.value_width())
            * size_of::<f32>()
    }

    fn states(
        &mut self,
        shape: DeltaNetShape,
        _layers: usize,
        _carried_width: usize,
        _slots: usize,
    ) -> Result<States, ComputeError> {
        Ok(States::new(shape))
    }

    fn routes(
        &mut self,
        _max_rows: usize,
        _experts: usize,
        top_k: usize,
    ) -> Result<Routes, ComputeError> {
        Ok(Routes::new(top_k))
    }

    fn embed(&mut self, table: &Vec<Rows>, rows: &[u32], out: &mut Buffer) {
        out.rows = rows
            .iter()
            .map(|&row| table[0][row as usize].clone())
            .collect();
    }

    fn embed_from_host(
        &mut self,
        rows: &Arc<dyn HostRows>,
        table: usize,
        order: &[u32],
        out: &mut Buffer,
    ) {
        let (format, rows) = rows.wait(table);
        out.rows = vec![vec![0.0; out.width]; order.len()];
        for (out, &row) in out.rows.iter_mut().zip(order) {
            format.decode(rows[row as usize], out, |x| x);
        }
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        out.rows = rows
            .iter()
            .map(|&row| x.rows[row as usize].clone())
            .collect();
    }

    fn gather_columns(&mut self, x: &Buffer, columns: &Vec<f32>, out: &mut Buffer) {
        let gather = |row: &Vec<f32>| columns.iter().map(|&at| row[at as usize]).collect();
        out.rows = x.rows.iter().map(gather).collect();
    }

    fn concat_rows(&mut self, left: &Buffer, right: &Buffer, out: &mut Buffer) {
        let pairs = left.rows.iter().zip(&right.rows);
        out.rows = pairs
            .map(|(left, right)| [&left[..], right].concat())
            .collect();
    }

    fn join_rows(&mut self, batch: &Batch, x: &Buffer, out: &mut Buffer) {
        let groups = x.rows.chunks(out.width / x.width).take(batch.rows());
        out.rows = groups.map(<[_]>::concat).collect();
    }

    fn convolve(
        &mut self,
        batch: &Batch,
        x: &Buffer,
        convolution: &Convolution<Vec<f32>>,
        states: &mut States,
        out: &mut Buffer,
    ) {
        states.convolve(batch, x, convolution, out);
    }

    fn add(&mut self, x: &mut Buffer, delta: &Buffer) {
        for (sum, delta) in x.numbers().zip(delta.rows.iter().flatten()) {
            *sum += delta;
        }
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Vec<f32>>,
        out: &mut Buffer,
    ) {
        if let Some(delta) = delta {
            self.add(residual, delta);
        }
        out.rows = residual
            .rows
            .iter()
            .map(|row| normalized(row, Some(norm)))
            .collect();
    }

    fn norm_add(
        &mut self,
        residual: &mut Buffer,
        delta: &Buffer,
        norm: &Norm<Vec<f32>>,
        factor: f32,
    ) {
        let delta = delta
            .rows
            .iter()
            .flat_map(|row| normalized(row, Some(norm)));
        for (sum, delta) in residual.numbers().zip(delta) {
            *sum = (*sum + delta) * factor;
        }
    }

    fn norm_streams(
        &mut self,
        x: &Buffer,
        streams: usize,
        norm: &Norm<Vec<f32>>,
        out: &mut Buffer,
    ) {
        streams::norm(x, streams, norm, out);
    }

    fn mix_streams(&mut self, logits: &Buffer, x: &Buffer, out: &mut Buffer) {
        streams::mix(logits, x, out);
    }

    fn inject(&mut self, streams: &mut Buffer, delta: &Buffer, logits: &Buffer) {
        streams::inject(streams, delta, logits);
    }

    fn spread(&mut self, keys: &Buffer, queries: &Buffer, value: &Buffer, out: &mut Buffer) {
        streams::spread(keys, queries, value, out);
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        for x in x.numbers() {
            *x *= factor;
        }
    }

    fn soft_cap(&mut self, x: &mut Buffer, cap: f32) {
        for x in x.numbers() {
            *x = cap * (*x / cap).tanh();
        }
    }

    fn matmul(
        &mut self,
        x: &Buffer,
        weights: &Vec<Rows>,
        bias: Option<&Vec<f32>>,
        out: &mut Buffer,
    ) {
        out.rows.clear();
        for x in &x.rows {
            let mut outputs = Vec::new();
            for (i, weights) in weights.iter().flatten().enumerate() {
                let bias = bias.map_or(0.0, |bias| bias[i]);
                outputs.push(dot(x, weights) as f32 + bias);
            }
            out.rows.push(outputs);
        }
    }

    fn matmul_gated(
        &mut self,
        x: &Buffer,
        weights: &Vec<Rows>,
        bias: Option<&Vec<f32>>,
        activation: Activation,
        gate_up: &mut Buffer,
        out: &mut Buffer,
    ) {
        self.matmul(x, weights, bias, gate_up);
        self.gate(activation, gate_up, gate_up, out.width, out);
    }

    fn adapt(
        &mut self,
        adapted: &[AdaptedRows<'_, LayerChanges>],
        layer: usize,
        x: &Buffer,
        out: &mut Buffer,
    ) {
        for AdaptedRows { rows, adapter } in adapted {
            let Some(change) = &adapter[layer] else {
                continue;
            };
            for row in rows.clone() {
                for (down, up) in change.down.chunks(x.width).zip(change.up.chunks(out.width)) {
                    let coefficient = dot(&x.rows[row], down) as f32;
                    for (output, weight) in out.rows[row].iter_mut().zip(up) {
                        *output += coefficient * weight;
                    }
                }
            }
        }
    }

    fn route(
        &mut self,
        _batch: &Batch,
        logits: &Buffer,
        router: &Router<Vec<f32>>,
        out: &mut Routes,
    ) {
        out.choose(logits.rows.iter().map(Vec::as_slice), router);
    }

    fn run_experts(
        &mut self,
        x: &Buffer,
        experts: &ExpertWeights<Vec<Rows>, Vec<f32>>,
        routes: &Routes,
        rows: ExpertBuffers<'_, Buffer>,
    ) {
        matmul_routed(x, &experts.gate, routes, rows.gate);
        matmul_routed(x, &experts.up, routes, rows.up);
        match &experts.kind {
            ExpertKind::Plain(activation) => {
                self.gate(*activation, rows.gate, rows.up, 0, rows.gated);
                matmul_routed(rows.gated, &experts.down, routes, rows.out);
            }
            ExpertKind::Clamped(clamped) => {
                add_routed_biases(&clamped.gate_bias, routes, rows.gate);
                add_routed_biases(&clamped.up_bias, routes, rows.up);
                gate_clamped(clamped, rows.gate, rows.up, rows.gated);
                matmul_routed(rows.gated, &experts.down, routes, rows.out);
                add_routed_biases(&clamped.down_bias, routes, rows.out);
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
        out.rows.clear();
        for token in 0..routes.all.len() / routes.top_k {
            let mut weighted_rows: Vec<(&[f32], f32)> = Vec::new();
            for (index, route) in routes.of(token) {
                weighted_rows.push((&routed.rows[index], route.weight));
            }
            if let Some(SharedExpert { output, logits }) = shared {
                let logit = logits.rows[token][logits.width - 1];
                let weight = activate(Activation::Sigmoid, logit.into());
                weighted_rows.push((&output.rows[token], weight as f32));
            }

            let sum = |i: usize| {
                weighted_rows
                    .iter()
                    .map(|(row, weight)| row[i] * weight)
                    .sum()
            };
            out.rows.push((0..out.width).map(sum).collect());
        }
    }

    fn gate(
        &mut self,
        activation: Activation,
        gates: &Buffer,
        values: &Buffer,
        first_value: usize,
        out: &mut Buffer,
    ) {
        out.rows.clear();
        for (row, gates) in gates.rows.iter().enumerate() {
            let values = &values.rows[row][first_value..];
            let gated = |i: usize| activate(activation, gates[i].into()) as f32 * values[i];
            out.rows.push((0..out.width).map(gated).collect());
        }
    }

    fn rope_table(&mut self, batch: &Batch, rope: &Rope<Vec<f32>>, out: &mut Buffer) {
        let positions = (0..batch.rows()).map(|row| batch.position(row));
        out.rows = positions.map(|position| rope_row(rope, position)).collect();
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
        let heads = pool.layers[layer];
        for (row, (qkv, rope)) in qkv.rows.iter_mut().zip(&rope_table.rows).enumerate() {
            let (queries, rest) = qkv.split_at_mut(heads.query_width());
            queries.copy_from_slice(&normalized(queries, norms.query.as_ref()));
            rotate(queries, rope);
            if let Some(growth) = norms.query_growth {
                for x in queries {
                    *x *= growth.factor(batch.position(row));
                }
            }

            let values: Vec<f32> = match &values {
                Values::Shared => continue,
                Values::Projected => normalized(&rest[heads.kv_width()..], norms.value.as_ref()),
                Values::FromTable(memory) => {
                    let memory = normalized(&memory.rows[row], norms.value.as_ref());
                    memory.iter().zip(&*rest).map(|(x, key)| x + key).collect()
                }
            };
            let mut keys = normalized(&rest[..heads.kv_width()], norms.key.as_ref());
            rotate(&mut keys, rope);

            let entry = Entry::rounded(&keys, &values, heads, self.kv_format);
            pool.store(batch, row, layer, entry);
        }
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
        out.rows.clear();
        for (row, qkv) in qkv.rows.iter().enumerate() {
            let positions = pool.layers[layer].visible(batch.position(row));
            out.rows
                .push(pool.attend(batch, row, layer, positions, qkv, sinks));
        }
    }

    fn store_index(
        &mut self,
        batch: &Batch,
        queries: &mut Buffer,
        keys: &Buffer,
        weights: &IndexWeights<Vec<f32>>,
        (pool, layer): (&mut KvPool, usize),
    ) {
        for (row, queries) in queries.rows.iter_mut().enumerate() {
            pool.store_index(batch, row, layer, queries, &keys.rows[row], weights);
        }
    }

    fn attend_indexed(
        &mut self,
        batch: &Batch,
        qkv: &Buffer,
        index_queries: &Buffer,
        (pool, layer): (&KvPool, usize),
        out: &mut Buffer,
    ) {
        out.rows.clear();
        for (row, qkv) in qkv.rows.iter().enumerate() {
            let positions = pool.choose(batch, row, layer, &index_queries.rows[row]);
            out.rows
                .push(pool.attend(batch, row, layer, positions, qkv, None));
        }
    }

    fn gated_delta_net(
        &mut self,
        batch: &Batch,
        weights: &DeltaNetWeights<Vec<f32>>,
        (states, layer): (&mut States, usize),
        rows: DeltaNetBuffers<'_, Buffer>,
    ) {
        states.gated_delta_net(batch, weights, layer, rows);
    }

    fn sample(&mut self, logits: &Buffer, hidden: &Buffer, draws: &[Draw]) {
        for draw in draws {
            let row = draw.row;
            let drawn = Sampler::default().pick(&logits.rows[row], &hidden.rows[row], draw);
            self.drawn.push(drawn);
        }
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        Ok(&buffer.rows[row])
    }

    fn upload(&mut self, numbers: &[f32], buffer: &mut Buffer) -> Result<(), ComputeError> {
        buffer.rows = numbers.chunks(buffer.width).map(<[f32]>::to_vec).collect();
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Option<Drawn>>, ComputeError> {
        Ok(std::mem::take(&mut self.drawn))
    }
}
