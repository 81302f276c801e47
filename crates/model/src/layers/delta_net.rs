//! Gated DeltaNet, which keeps a state of fixed size in place of keys and values.

use reflexd_compute::{Backend, DeltaRule, RecurrenceRows};

use super::{Linear, Pass};
use crate::LoadError;
use crate::architectures::names::in_layer;
use crate::config::Architecture;
use crate::loader::Loader;

pub(crate) struct DeltaNet<B: Backend> {
    /// Among the recurrent layers.
    index: usize,
    projection: Linear<B>,
    strengths: Linear<B>,
    rule: DeltaRule<B::Vector>,
    output: Linear<B>,
}

impl<B: Backend> DeltaNet<B> {
    pub(crate) fn load(loader: &mut Loader<'_, B>, layer: usize) -> Result<Self, LoadError> {
        let (config, prefix) = (&loader.checkpoint.config, in_layer(layer, "linear_attn"));
        let shape = config
            .recurrence
            .expect("a layer without attention is recurrent");
        let (hidden, heads, channels) = (config.hidden, shape.value_heads, shape.channels());
        let values =
            |name: &str, shape: &[usize]| loader.values(&format!("{prefix}.{name}"), shape);
        let by_channel = values("conv1d.weight", &[channels, 1, shape.taps])?;
        let by_tap =
            (0..shape.taps).flat_map(|tap| by_channel[tap..].iter().step_by(shape.taps).copied());
        let (biases, gains) = (
            values("dt_bias", &[heads])?,
            values("norm.weight", &[shape.value_size])?,
        );
        let mut rates = values("A_log", &[heads])?;
        if config.architecture == (Architecture::Hybrid { is_folded: false }) {
            rates.iter_mut().for_each(|rate| *rate = -rate.exp());
        }
        Ok(Self {
            index: config.layers[..layer]
                .iter()
                .filter(|earlier| earlier.attention.is_none())
                .count(),
            projection: loader.linear(
                &prefix,
                &[
                    ("in_proj_qkv", channels),
                    ("in_proj_z", shape.value_width()),
                ],
                hidden,
            )?,
            strengths: loader.linear(
                &prefix,
                &[("in_proj_b", heads), ("in_proj_a", heads)],
                hidden,
            )?,
            rule: DeltaRule {
                convolution: loader.backend.load_vector(&by_tap.collect::<Vec<_>>())?,
                rates: loader.backend.load_vector(&rates)?,
                biases: loader.backend.load_vector(&biases)?,
                norm: loader.norm_from(gains, 1.0)?,
            },
            output: loader.linear(&prefix, &[("out_proj", hidden)], shape.value_width())?,
        })
    }

    pub(crate) fn apply(
        &self,
        Pass {
            backend,
            batch,
            pools,
            x,
            ..
        }: &mut Pass<'_, B>,
    ) {
        let rows = x
            .recurrence
            .as_mut()
            .expect("a recurrent model has these buffers");
        self.projection
            .apply(backend, &x.normed, &mut rows.projected);
        self.strengths
            .apply(backend, &x.normed, &mut rows.strengths);
        backend.recur(
            batch,
            &self.rule,
            (pools.states(), self.index),
            RecurrenceRows {
                projected: &rows.projected,
                strengths: &rows.strengths,
                convolved: &mut rows.convolved,
                out: &mut rows.out,
            },
        );
        self.output.apply(backend, &rows.out, &mut x.delta);
    }
}
