//! The plainest possible back end, summing in 64 bits. It defines what the tuned ones must compute.

use std::collections::HashMap;

use crate::key_format::{KEY_LEVELS, quantize_key};
use crate::weights::{BLOCK, to_finite_f16};
use crate::{
    Backend, Batch, ComputeError, Draw, HeadNorms, Heads, MatrixSource, Norm, PAGE_TOKENS, Precision, Sampler,
    WeightFormat,
};

type Rows = Vec<Vec<f32>>;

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
    type Buffer = Rows;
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

    fn buffer(&mut self, _max_rows: usize, _width: usize, _precision: Precision) -> Result<Rows, ComputeError> {
        Ok(Rows::new())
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

    fn embed(&mut self, table: &Rows, rows: &[u32], out: &mut Rows) {
        self.gather(table, rows, out);
    }

    fn gather(&mut self, x: &Rows, rows: &[u32], out: &mut Rows) {
        *out = rows.iter().map(|&row| x[row as usize].clone()).collect();
    }

    fn add_norm(&mut self, residual: &mut Rows, delta: Option<&Rows>, norm: &Norm<Vec<f32>>, out: &mut Rows) {
        for (sum, delta) in residual.iter_mut().flatten().zip(delta.into_iter().flatten().flatten()) {
            *sum += delta;
        }
        out.clone_from(residual);
        out.iter_mut().for_each(|row| normalize(row, norm));
    }

    fn matmul(&mut self, x: &Rows, weights: &Rows, bias: Option<&Vec<f32>>, out: &mut Rows) {
        let output = |x: &[f32], i: usize| dot(x, &weights[i]) as f32 + bias.map_or(0.0, |bias| bias[i]);
        *out = x.iter().map(|x| (0..weights.len()).map(|i| output(x, i)).collect()).collect();
    }

    fn gated_silu(&mut self, gate_up: &Rows, out: &mut Rows) {
        let silu = |x: f64| (x / (1.0 + (-x).exp())) as f32;
        let halves = gate_up.iter().map(|row| row.split_at(row.len() / 2));
        *out = halves.map(|(gate, up)| gate.iter().zip(up).map(|(&g, u)| silu(g.into()) * u).collect()).collect();
    }

    fn rotations(&mut self, batch: &Batch, frequencies: &Vec<f32>, out: &mut Rows) {
        let angles = |row| frequencies.iter().map(move |frequency| batch.position(row) as f32 * frequency);
        *out =
            (0..batch.rows()).map(|row| angles(row).map(f32::cos).chain(angles(row).map(f32::sin)).collect()).collect();
    }

    fn rotate_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Rows,
        norms: Option<&HeadNorms<Vec<f32>>>,
        rotations: &Rows,
        pool: &mut ReferencePool,
        layer: usize,
    ) {
        let heads = pool.layers[layer];
        let half = heads.size / 2;
        for (row, (qkv, rotation)) in qkv.iter_mut().zip(rotations).enumerate() {
            for (index, head) in qkv.chunks_mut(heads.size).take(heads.query + heads.kv).enumerate() {
                if let Some(norms) = norms {
                    normalize(head, if index < heads.query { &norms.query } else { &norms.key });
                }
                for i in 0..half {
                    let (x, y, cos, sin) = (head[i], head[half + i], rotation[i], rotation[half + i]);
                    (head[i], head[half + i]) = (x * cos - y * sin, y * cos + x * sin);
                }
            }
            let (keys, values) = qkv[heads.query_width()..].split_at(heads.kv_width());
            let keys = keys.chunks(heads.size).map(quantize_key);
            let keys = keys
                .flat_map(|(range, levels)| levels.map(move |level| f32::from(level) * range.to_f32() / KEY_LEVELS));
            let stored = keys.chain(values.iter().map(|&value| to_finite_f16(value).to_f32())).collect();
            pool.pages[batch.page(row) as usize].insert((layer, batch.position(row) % PAGE_TOKENS), stored);
        }
    }

    fn attend(&mut self, batch: &Batch, qkv: &Rows, pool: &ReferencePool, layer: usize, out: &mut Rows) {
        let heads = pool.layers[layer];
        out.clear();
        for sequence in batch.sequences() {
            let table = batch.page_table(sequence);
            let stored = |at: usize| &pool.pages[table[at / PAGE_TOKENS] as usize][&(layer, at % PAGE_TOKENS)];
            for row in sequence.rows.clone() {
                let queries = qkv[row].chunks(heads.size).take(heads.query).enumerate();
                let mixed = queries.flat_map(|(index, query)| {
                    let key = index / heads.group() * heads.size;
                    let value = key + heads.kv_width();
                    let past = heads.visible(batch.position(row)).map(stored);
                    let past: Vec<_> = past.map(|kv| (&kv[key..][..heads.size], &kv[value..][..heads.size])).collect();
                    attend_one_head(query, &past)
                });
                out.push(mixed.collect());
            }
        }
    }

    fn draw(&mut self, logits: &mut Rows, draws: &[Draw]) {
        self.drawn.extend(draws.iter().map(|draw| Sampler::default().draw(&logits[draw.row], draw)));
    }

    fn read<'a>(&'a mut self, buffer: &'a Rows, row: usize) -> Result<&'a [f32], ComputeError> {
        Ok(&buffer[row])
    }

    fn finish(&mut self) -> Result<Vec<Option<u32>>, ComputeError> {
        Ok(std::mem::take(&mut self.drawn))
    }
}
