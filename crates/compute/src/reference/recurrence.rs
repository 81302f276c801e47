//! Gated DeltaNet, as its formulas have it.

use std::collections::HashMap;

use super::{Buffer, activate, dot, normalized};
use crate::Activation::{Sigmoid, Silu};
use crate::recurrence::LENGTH_EPSILON;
use crate::{Batch, DeltaRule, Recurrence, RecurrenceRows};

pub struct States {
    pub(super) shape: Recurrence,
    /// By slot and layer.
    pub(super) all: HashMap<(u32, usize), State>,
}

#[derive(Clone, Default)]
pub(super) struct State {
    /// Newest first.
    inputs: Vec<Vec<f32>>,
    /// For each value of each head, a number for each key.
    columns: Vec<Vec<f32>>,
}

fn unit_length(x: &[f32]) -> Vec<f32> {
    x.iter()
        .map(|each| each / (dot(x, x) as f32 + LENGTH_EPSILON).sqrt())
        .collect()
}

impl State {
    fn advance(
        &mut self,
        shape: Recurrence,
        weights: &DeltaRule<Vec<f32>>,
        x: &[f32],
        strengths: &[f32],
    ) -> Vec<f32> {
        self.columns
            .resize(shape.value_width(), vec![0.0; shape.key_size]);
        self.inputs.insert(0, x.to_vec());
        self.inputs.truncate(shape.taps);
        let taps = || {
            weights
                .convolution
                .rchunks(shape.channels())
                .zip(&self.inputs)
        };
        let convolve = |at: usize| {
            activate(
                Silu,
                taps().map(|(tap, x)| f64::from(tap[at] * x[at])).sum(),
            ) as f32
        };
        let convolved: Vec<f32> = (0..shape.channels()).map(convolve).collect();
        let read = self.columns.iter_mut().enumerate().map(|(at, column)| {
            let head = at / shape.value_size;
            let [query, key] = [0, shape.key_width()].map(|first| {
                unit_length(
                    &convolved[first + shape.key_head(head) * shape.key_size..][..shape.key_size],
                )
            });
            let step = f64::from(strengths[shape.value_heads + head] + weights.biases[head])
                .exp()
                .ln_1p();
            column
                .iter_mut()
                .for_each(|s| *s *= (f64::from(weights.rates[head]) * step).exp() as f32);
            let error = f64::from(convolved[2 * shape.key_width() + at]) - dot(column, &key);
            let change = (error * activate(Sigmoid, strengths[head].into())) as f32;
            column
                .iter_mut()
                .zip(&key)
                .for_each(|(s, key)| *s += key * change);
            (dot(column, &query) / (shape.key_size as f64).sqrt()) as f32
        });
        let normed = normalized(&read.collect::<Vec<_>>(), Some(&weights.norm));
        normed
            .iter()
            .zip(&x[shape.channels()..])
            .map(|(y, &z)| y * activate(Silu, z.into()) as f32)
            .collect()
    }
}

impl States {
    pub(super) fn recur(
        &mut self,
        batch: &Batch,
        weights: &DeltaRule<Vec<f32>>,
        layer: usize,
        RecurrenceRows {
            projected,
            strengths,
            out,
            ..
        }: RecurrenceRows<'_, Buffer>,
    ) {
        out.rows.clear();
        for sequence in batch.sequences() {
            let mut state = sequence
                .state
                .from
                .map(|slot| self.all[&(slot, layer)].clone())
                .unwrap_or_default();
            let advance = |row: usize| {
                state.advance(
                    self.shape,
                    weights,
                    &projected.rows[row],
                    &strengths.rows[row],
                )
            };
            out.rows.extend(sequence.rows.clone().map(advance));
            self.all.insert((sequence.state.to, layer), state);
        }
    }
}
