//! The plainest possible back end, summing in 64 bits. It defines what the tuned ones must compute.

use std::collections::HashMap;
use std::f64::consts::FRAC_2_PI;
use std::sync::Arc;

use crate::key_format::{KEY_LEVELS, quantize_key};
use crate::weights::{BLOCK, to_finite_f16};
use crate::{
    Activation, Backend, Batch, ComputeError, Draw, HeadNorms, Heads, HostRows, MatrixSource, Norm, PAGE_TOKENS,
    Precision, Sampler, Values, WeightFormat,
};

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
}

pub struct ReferencePool {
    layers: Vec<Heads>,
    /// For each page, the keys and then the values at each (layer, slot).
    pages: Vec<HashMap<(usize, usize), Vec<f32>>>,
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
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
        x.chunks_mut(norm.gain.len()).for_each(|group| normalize(group, norm));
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
        Activation::Gelu => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
    }
}

fn attend_one_head(query: &[f32], keys_and_values: &[(&[f32], &[f32])]) -> Vec<f32> {
    let scale = (query.len() as f64).sqrt().recip();
    let scores: Vec<f64> = keys_and_values.iter().map(|(key, _)| dot(query, key) * scale).collect();
    let highest = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<f64> = scores.iter().map(|score| (score - highest).exp()).collect();
    let total: f64 = weights.iter().sum();
    let mix = |i: usize| keys_and_values.iter().zip(&weights).map(move |((_, value), w)| f64::from(value[i]) * w);
    (0..query.len()).map(|i| (mix(i).sum::<f64>() / total) as f32).collect()
}

impl Backend for Reference {
    type Matrix = Rows;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type KvPool = ReferencePool;

    fn load_matrix(&mut self, source: &dyn MatrixSource, format: WeightFormat) -> Result<Rows, ComputeError> {
        let columns = source.columns();
        let load_row = |index| {
            let mut row = vec![0.0; columns.next_multiple_of(BLOCK)];
            source.read(index, &mut row[..columns]).map_err(ComputeError::Source)?;
            Ok(row.as_chunks().0.iter().flat_map(|block| format.round(block)).take(columns).collect())
        };
        (0..source.rows()).map(load_row).collect()
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, ComputeError> {
        Ok(values.to_vec())
    }

    fn buffer(&mut self, _max_rows: usize, width: usize, _precision: Precision) -> Result<Buffer, ComputeError> {
        Ok(Buffer { rows: Rows::new(), width })
    }

    fn page_bytes(&self, layers: &[Heads]) -> usize {
        layers.iter().map(|heads| 2 * heads.kv_width() * PAGE_TOKENS * size_of::<f32>()).sum()
    }

    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<ReferencePool, ComputeError> {
        Ok(ReferencePool { layers: layers.to_vec(), pages: vec![HashMap::new(); pages] })
    }

    fn copy_page(&mut self, pool: &mut ReferencePool, from: u32, to: u32) {
        pool.pages[to as usize] = pool.pages[from as usize].clone();
    }

    fn embed(&mut self, table: &Rows, rows: &[u32], out: &mut Buffer) {
        out.rows = rows.iter().map(|&row| table[row as usize].clone()).collect();
    }

    fn embed_from_host(&mut self, rows: &Arc<dyn HostRows>, table: usize, order: &[u32], out: &mut Buffer) {
        let (float, rows) = rows.wait(table);
        out.rows = vec![vec![0.0; out.width]; order.len()];
        out.rows.iter_mut().zip(order).for_each(|(out, &row)| float.decode(rows[row as usize], out, |x| x));
    }

    fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer) {
        self.embed(&x.rows, rows, out);
    }

    fn add_norm(&mut self, residual: &mut Buffer, delta: Option<&Buffer>, norm: &Norm<Vec<f32>>, out: &mut Buffer) {
        for (sum, delta) in residual.numbers().zip(delta.into_iter().flat_map(|delta| &delta.rows).flatten()) {
            *sum += delta;
        }
        out.rows = residual.rows.iter().map(|row| normalized(row, Some(norm))).collect();
    }

    fn norm_add(&mut self, residual: &mut Buffer, delta: &Buffer, norm: &Norm<Vec<f32>>, factor: f32) {
        let delta = delta.rows.iter().flat_map(|row| normalized(row, Some(norm)));
        residual.numbers().zip(delta).for_each(|(sum, delta)| *sum = (*sum + delta) * factor);
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        x.numbers().for_each(|x| *x *= factor);
    }

    fn soft_cap(&mut self, x: &mut Buffer, cap: f32) {
        x.numbers().for_each(|x| *x = cap * (*x / cap).tanh());
    }

    fn matmul(&mut self, x: &Buffer, weights: &Rows, bias: Option<&Vec<f32>>, out: &mut Buffer) {
        let output = |x: &[f32], i: usize| dot(x, &weights[i]) as f32 + bias.map_or(0.0, |bias| bias[i]);
        out.rows = x.rows.iter().map(|x| (0..weights.len()).map(|i| output(x, i)).collect()).collect();
    }

    fn gate(&mut self, activation: Activation, gates: &Buffer, values: &Buffer, first_value: usize, out: &mut Buffer) {
        let gated = |row: usize, i: usize| {
            activate(activation, gates.rows[row][i].into()) as f32 * values.rows[row][first_value + i]
        };
        out.rows = (0..gates.rows.len()).map(|row| (0..out.width).map(|i| gated(row, i)).collect()).collect();
    }

    fn rotations(&mut self, batch: &Batch, frequencies: &Vec<f32>, out: &mut Buffer) {
        let angles = |row| frequencies.iter().map(move |frequency| batch.position(row) as f32 * frequency);
        out.rows =
            (0..batch.rows()).map(|row| angles(row).map(f32::cos).chain(angles(row).map(f32::sin)).collect()).collect();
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
                Values::Remembered(memory) => {
                    normalized(&memory.rows[row], norms.value.as_ref()).iter().zip(&*rest).map(|(m, k)| m + k).collect()
                }
            };
            let mut keys = normalized(&rest[..heads.kv_width()], norms.key.as_ref());
            rotate(&mut keys, rotation);
            let keys = keys.chunks(heads.size).map(quantize_key);
            let keys = keys
                .flat_map(|(range, levels)| levels.map(move |level| f32::from(level) * range.to_f32() / KEY_LEVELS));
            let stored = keys.chain(values.iter().map(|&value| to_finite_f16(value).to_f32())).collect();
            pool.pages[batch.page(row) as usize].insert((layer, batch.position(row) % PAGE_TOKENS), stored);
        }
    }

    fn attend(&mut self, batch: &Batch, qkv: &Buffer, pool: &ReferencePool, layer: usize, out: &mut Buffer) {
        let heads = pool.layers[layer];
        out.rows.clear();
        for sequence in batch.sequences() {
            let table = batch.page_table(sequence);
            let stored = |at: usize| &pool.pages[table[at / PAGE_TOKENS] as usize][&(layer, at % PAGE_TOKENS)];
            for row in sequence.rows.clone() {
                let queries = qkv.rows[row].chunks(heads.size).take(heads.query).enumerate();
                let mixed = queries.flat_map(|(index, query)| {
                    let key = index / heads.group() * heads.size;
                    let value = key + heads.kv_width();
                    let past = heads.visible(batch.position(row)).map(stored);
                    let past: Vec<_> = past.map(|kv| (&kv[key..][..heads.size], &kv[value..][..heads.size])).collect();
                    attend_one_head(query, &past)
                });
                out.rows.push(mixed.collect());
            }
        }
    }

    fn draw(&mut self, logits: &mut Buffer, draws: &[Draw]) {
        self.drawn.extend(draws.iter().map(|draw| Sampler::default().draw(&logits.rows[draw.row], draw)));
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Result<&'a [f32], ComputeError> {
        Ok(&buffer.rows[row])
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, ComputeError> {
        Ok(std::mem::take(&mut self.drawn))
    }
}
