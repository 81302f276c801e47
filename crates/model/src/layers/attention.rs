//! Attention, whose values are projected, remembered from a table, or another layer's.

use reflexd_compute::{Activation, Backend, HeadNorms, Values};

use super::{Linear, Pass};
use crate::LoadError;
use crate::config::{Architecture, Layer};
use crate::loader::Loader;
use crate::tables::TableId;

pub(crate) struct Attention<B: Backend> {
    layer: Layer,
    qkv: Linear<B>,
    norms: HeadNorms<B::Vector>,
    memory: Option<TableId>,
    gate: Option<Linear<B>>,
    output: Linear<B>,
}

impl<B: Backend> Attention<B> {
    pub(crate) fn load(
        loader: &mut Loader<'_, B>,
        index: usize,
        norms: HeadNorms<B::Vector>,
    ) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (layer, names) = (config.layers[index], config.architecture.names());
        let (prefix, queries, keys) = (names.attention(index), layer.heads.query_width(), layer.heads.kv_width());
        let projections = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        let projections = match layer.values {
            Values::Projected => &projections[..],
            Values::Remembered(()) => &projections[..2],
            Values::Shared => &projections[..1],
        };
        let has_gate = config.architecture == Architecture::Memory { has_gate: true };
        Ok(Self {
            layer,
            norms,
            memory: loader.checkpoint.table_id(&names.memory(index)),
            qkv: loader.linear(&prefix, projections, config.hidden)?,
            gate: has_gate.then(|| loader.linear(&prefix, &[("gate", queries)], config.hidden)).transpose()?,
            output: loader.linear(&prefix, &[("o_proj", config.hidden)], queries)?,
        })
    }

    pub(crate) fn apply(&self, pass: &mut Pass<'_, B>) {
        self.project(pass);
        self.mix(pass);
    }

    /// Returns the queries, keys and values before any norm or rotation.
    pub(crate) fn project<'a>(&self, Pass { backend, x, .. }: &'a mut Pass<'_, B>) -> &'a B::Buffer {
        let qkv = &mut x.attention.of((self.layer.heads, self.layer.values)).qkv;
        self.qkv.apply(backend, &x.normed, qkv);
        qkv
    }

    pub(crate) fn mix(&self, Pass { backend, batch, tables, pool, x, .. }: &mut Pass<'_, B>) {
        let Layer { heads, values, cache, rope, .. } = self.layer;
        let own = x.attention.of((heads, values));
        let values = match self.memory.zip(own.memory.as_mut()) {
            Some((table, memory)) => {
                tables.look_up(backend, table, memory);
                Values::Remembered(memory)
            }
            None if values == Values::Shared => Values::Shared,
            None => Values::Projected,
        };
        backend.rotate_and_store(batch, &mut own.qkv, values, &self.norms, &x.rotations[rope], (pool, cache));
        backend.attend(batch, &own.qkv, pool, cache, &mut own.mixed);
        let mixed = match self.gate.as_ref().zip(own.gating.as_mut()) {
            Some((gate, gating)) => {
                gate.apply(backend, &x.normed, &mut gating.gates);
                backend.gate(Activation::Sigmoid, &gating.gates, &own.mixed, 0, &mut gating.gated);
                &gating.gated
            }
            None => &own.mixed,
        };
        self.output.apply(backend, mixed, &mut x.delta);
    }
}
