//! The plainest possible back end, summing in 64 bits. It defines what the tuned ones must compute.

mod recurrence;

use std::collections::HashMap;
use std::f64::consts::FRAC_2_PI;
use std::sync::Arc;

use self::recurrence::States;
use crate::routes::Routes;
use crate::{
    Activation, Backend, Batch, ComputeError, DeltaRule, Draw, HeadNorms, Heads, HostRows,
    KvFormat, Norm, PAGE_TOKENS, Part, Porter, Precision, Recurrence, RecurrenceRows, Rotation,
    Router, Sampler, Values,
};
use reflexd_quant::to_finite_f16;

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
    drawn: Vec<Option<u32>>,
    kv_format: KvFormat,
}

pub struct ReferencePool {
    layers: Vec<Heads>,
    /// For each page, the keys and then the values at each (layer, slot).
    pages: Vec<HashMap<(usize, usize), Vec<f32>>>,
}

fn no_porter() -> ComputeError {
    ComputeError::Device("the reference keeps its pools in no order of bytes".into())
}

/// Each head as it would come back from integers.
fn rounded(numbers: &[f32], head_size: usize, format: KvFormat) -> Vec<f32> {
    let heads = numbers.chunks(head_size).map(|head| format.quantize(head));
    heads
        .flat_map(|(range, levels)| {
            levels.map(move |level| f32::from(level) * range.to_f32() / format.levels())
        })
        .collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

fn normalize(x: &mut [f32], norm: &Norm<Vec<f32>>) {
    let root_mean_square = (dot(x, x) / x.len() as f64 + f64::from(norm.epsilon)).sqrt();
    for (x, gain) in x.iter_mut().zip(&norm.gain) {
        *x = (f64::from(*x) / root_mean_square) as f32 * gain;
    }
}

/// Normalizes each group that is as wide as the norm.
fn normalized(x: &[f32], norm: Option<&Norm<Vec<f32>>>) -> Vec<f32> {
    let mut x = x.to_vec();
    if let Some(norm) = norm {
        x.chunks_mut(norm.gain.len())
            .for_each(|group| normalize(group, norm));
    }
    x
}

fn rotate(heads: &mut [f32], rotation: &[f32]) {
    let half = rotation.len() / 2;
    for head in heads.chunks_mut(rotation.len()) {
        for i in 0..half {
            let (x, y, cos, sin) = (head[i], head[half + i], rotation[i], rotation[half + i]);
            (head[i], head[half + i]) = (x * cos - y * sin, y * cos + x * sin);
        }
    }
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => {
            x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh())
        }
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
    }
}

fn attend_one_head(query: &[f32], keys_and_values: &[(&[f32], &[f32])]) -> Vec<f32> {
    let scale = (query.len() as f64).sqrt().recip();
    let scores: Vec<f64> = keys_and_values
        .iter()
        .map(|(key, _)| dot(query, key) * scale)
        .collect();
    let highest = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - highest).exp()).collect();
    let total: f64 = weights.iter().sum();
    let mix = |i: usize| {
        keys_and_values
            .iter()
            .zip(&weights)
            .map(move |((_, value), w)| f64::from(value[i]) * w)
    };
    (0..query.len())
        .map(|i| (mix(i).sum::<f64>() / total) as f32)
        .collect()
}

impl Backend for Reference {
    type Matrix = Vec<Rows>;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type KvPool = ReferencePool;
    type States = States;
    type Routes = Routes;

    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Vec<Rows>, ComputeError> {
        let load_row = |part: &Part<'_>, row: usize| -> std::io::Result<Vec<f32>> {
            Ok(match part.format.is_quantized() {
                true => part
                    .groups(row..row + 1)?
                    .iter()
                    .flat_map(|group| group.to_f32())
                    .take(part.source.columns())
                    .collect(),
                false => part
                    .floats(row..row + 1)?
                    .into_iter()
                    .map(|value| part.format.round(value))
                    .collect(),
            })
        };
        let load = |part: &Part<'_>| {
            (0..part.source.rows())
                .map(|row| load_row(part, row))
                .collect()
        };
        parts
            .iter()
            .map(load)
            .collect::<Result<_, _>>()
            .map_err(ComputeError::Source)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, ComputeError> {
        Ok(values.to_vec())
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

    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<ReferencePool, ComputeError> {
        Ok(ReferencePool {
            layers: layers.to_vec(),
            pages: vec![HashMap::new(); pages],
        })
    }

    fn copy_page(&mut self, pool: &mut ReferencePool, from: u32, to: u32) {
        pool.pages[to as usize] = pool.pages[from as usize].clone();
    }

    fn page_porter(&self, _pool: &ReferencePool) -> Result<Box<dyn Porter>, ComputeError> {
        Err(no_porter())
    }

    fn state_porter(&self, _states: &States) -> Result<Box<dyn Porter>, ComputeError> {
        Err(no_porter())
    }

    fn state_bytes(&self, shape: Recurrence) -> usize {
        (shape.taps * shape.channels() + shape.key_size * shape.value_width()) * size_of::<f32>()
    }

    fn states(
        &mut self,
        shape: Recurrence,
        _layers: usize,
        _slots: usize,
    ) -> Result<States, ComputeError> {
        Ok(States {
            shape,
            all: HashMap::new(),
        })
    }

    fn routes(
        &mut self,
        _max_rows: usize,
        _experts: usize,
        chosen: usize,
    ) -> Result<Routes, ComputeError> {
        Ok(Routes::new(chosen))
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
        out.rows
            .iter_mut()
            .zip(order)
            .for_each(|(out, &row)| format.decode(rows[row as usize], out, |x| x));
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        out.rows = rows
            .iter()
            .map(|&row| x.rows[row as usize].clone())
            .collect();
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Vec<f32>>,
        out: &mut Buffer,
    ) {
        for (sum, delta) in residual
            .numbers()
            .zip(delta.into_iter().flat_map(|delta| &delta.rows).flatten())
        {
            *sum += delta;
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
        residual
            .numbers()
            .zip(delta)
            .for_each(|(sum, delta)| *sum = (*sum + delta) * factor);
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        x.numbers().for_each(|x| *x *= factor);
    }

    fn soft_cap(&mut self, x: &mut Buffer, cap: f32) {
        x.numbers().for_each(|x| *x = cap * (*x / cap).tanh());
    }

    fn matmul(
        &mut self,
        x: &Buffer,
        weights: &Vec<Rows>,
        bias: Option<&Vec<f32>>,
        out: &mut Buffer,
    ) {
        let output = |x: &[f32], (i, row): (usize, &Vec<f32>)| {
            dot(x, row) as f32 + bias.map_or(0.0, |bias| bias[i])
        };
        let outputs = |x: &Vec<f32>| {
            weights
                .iter()
                .flatten()
                .enumerate()
                .map(|row| output(x, row))
                .collect()
        };
        out.rows = x.rows.iter().map(outputs).collect();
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

    fn matmul_routed(
        &mut self,
        x: &Buffer,
        experts: &Vec<Rows>,
        routes: &Routes,
        out: &mut Buffer,
    ) {
        let inputs = x
            .rows
            .iter()
            .flat_map(|row| std::iter::repeat_n(row, routes.all.len() / x.rows.len()));
        let outputs = |x, expert: usize| {
            experts[expert]
                .iter()
                .map(|row| dot(x, row) as f32)
                .collect()
        };
        out.rows = inputs
            .zip(&routes.all)
            .map(|(x, route)| outputs(x, route.expert))
            .collect();
    }

    fn combine(
        &mut self,
        routed: &Buffer,
        routes: &Routes,
        shared: Option<[&Buffer; 2]>,
        out: &mut Buffer,
    ) {
        let sum = |token: usize, i: usize| {
            let weighted = |[values, logits]: [&Buffer; 2]| {
                values.rows[token][i]
                    * activate(Activation::Sigmoid, logits.rows[token][0].into()) as f32
            };
            routes
                .of(token)
                .map(|(row, route)| routed.rows[row][i] * route.weight)
                .chain(shared.map(weighted))
                .sum()
        };
        let tokens = 0..routes.all.len() / routes.chosen;
        out.rows = tokens
            .map(|token| (0..out.width).map(|i| sum(token, i)).collect())
            .collect();
    }

    fn gate(
        &mut self,
        activation: Activation,
        gates: &Buffer,
        values: &Buffer,
        first_value: usize,
        out: &mut Buffer,
    ) {
        let gated = |row: usize, i: usize| {
            activate(activation, gates.rows[row][i].into()) as f32
                * values.rows[row][first_value + i]
        };
        out.rows = (0..gates.rows.len())
            .map(|row| (0..out.width).map(|i| gated(row, i)).collect())
            .collect();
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
        let all = |row, function: fn(f32) -> f32| {
            let scale = |frequency: f32| if frequency == 0.0 { 1.0 } else { *magnitude };
            frequencies.iter().map(move |&frequency| {
                function(batch.position(row) as f32 * frequency) * scale(frequency)
            })
        };
        out.rows = (0..batch.rows())
            .map(|row| all(row, f32::cos).chain(all(row, f32::sin)).collect())
            .collect();
    }

    fn rotate_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Buffer,
        values: Values<&mut Buffer>,
        norms: &HeadNorms<Vec<f32>>,
        rotations: &Buffer,
        (pool, layer): (&mut ReferencePool, usize),
    ) {
        let heads = pool.layers[layer];
        for (row, (qkv, rotation)) in qkv.rows.iter_mut().zip(&rotations.rows).enumerate() {
            let (queries, rest) = qkv.split_at_mut(heads.query_width());
            queries.copy_from_slice(&normalized(queries, norms.query.as_ref()));
            rotate(queries, rotation);
            let values: Vec<f32> = match &values {
                Values::Shared => continue,
                Values::Projected => normalized(&rest[heads.kv_width()..], norms.value.as_ref()),
                Values::Remembered(memory) => normalized(&memory.rows[row], norms.value.as_ref())
                    .iter()
                    .zip(&*rest)
                    .map(|(m, k)| m + k)
                    .collect(),
            };
            let mut keys = normalized(&rest[..heads.kv_width()], norms.key.as_ref());
            rotate(&mut keys, rotation);
            let values = match self.kv_format {
                KvFormat::Bits16 => values
                    .iter()
                    .map(|&value| to_finite_f16(value).to_f32())
                    .collect(),
                KvFormat::Bits8 => rounded(&values, heads.size, KvFormat::Bits8),
            };
            let stored = [rounded(&keys, heads.size, self.kv_format), values].concat();
            pool.pages[batch.page(row, heads) as usize]
                .insert((layer, batch.position(row) % PAGE_TOKENS), stored);
        }
    }

    fn attend(
        &mut self,
        batch: &Batch,
        qkv: &Buffer,
        pool: &ReferencePool,
        layer: usize,
        out: &mut Buffer,
    ) {
        let heads = pool.layers[layer];
        out.rows.clear();
        for sequence in batch.sequences() {
            let table = batch.page_table(sequence, heads);
            let stored = |at: usize| {
                &pool.pages[table[at / PAGE_TOKENS] as usize][&(layer, at % PAGE_TOKENS)]
            };
            for row in sequence.rows.clone() {
                let queries = qkv.rows[row]
                    .chunks(heads.size)
                    .take(heads.query)
                    .enumerate();
                let mixed = queries.flat_map(|(index, query)| {
                    let key = index / heads.group() * heads.size;
                    let value = key + heads.kv_width();
                    let past = heads.visible(batch.position(row)).map(stored);
                    let past: Vec<_> = past
                        .map(|kv| (&kv[key..][..heads.size], &kv[value..][..heads.size]))
                        .collect();
                    attend_one_head(query, &past)
                });
                out.rows.push(mixed.collect());
            }
        }
    }

    fn recur(
        &mut self,
        batch: &Batch,
        weights: &DeltaRule<Vec<f32>>,
        (states, layer): (&mut States, usize),
        rows: RecurrenceRows<'_, Buffer>,
    ) {
        states.recur(batch, weights, layer, rows);
    }

    fn draw(&mut self, logits: &mut Buffer, draws: &[Draw]) {
        self.drawn.extend(
            draws
                .iter()
                .map(|draw| Sampler::default().draw(&logits.rows[draw.row], draw)),
        );
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        Ok(&buffer.rows[row])
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, ComputeError> {
        Ok(std::mem::take(&mut self.drawn))
    }
}
