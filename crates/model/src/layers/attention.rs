//! Attention, whose values are projected, remembered from a table, or another layer's.

use reflexd_compute::{Activation, Backend, HeadNorms, Values};

use super::{Linear, Pass};
use crate::LoadError;
use crate::config::{Architecture, AttentionShape};
use crate::loader::Loader;
use crate::tables::TableId;

pub(crate) struct Attention<B: Backend> {
    shape: AttentionShape,
    /// Among the layers of its pool.
    cache: usize,
    qkv: Linear<B>,
    norms: HeadNorms<B::Vector>,
    memory: Option<TableId>,
    gate: Option<Linear<B>>,
    output: Linear<B>,
}

impl<B: Backend> Attention<B> {
    pub(crate) fn load(
        loader: &mut Loader<'_, B>,
        layer: usize,
        shape: AttentionShape,
        norms: HeadNorms<B::Vector>,
    ) -> Result<Self, LoadError> {
        let (config, heads) = (&loader.checkpoint.config, shape.heads);
        let (names, queries, keys) = (
            config.architecture.names(),
            heads.query_width(),
            heads.kv_width(),
        );
        let prefix = names.attention(layer);
        let project = |name: &str, outputs| {
            loader.projection(&format!("{prefix}.{name}"), outputs, config.hidden)
        };
        let (mut parts, gate) = match config.architecture {
            Architecture::Hybrid { .. } => {
                // Each head's queries are followed by its gates.
                let (both, order) = (
                    project("q_proj", 2 * queries)?,
                    config.head_order(heads.size),
                );
                let gates: Vec<usize> = (heads.size..2 * heads.size).collect();
                let keys = project("k_proj", keys)?.select(&in_each(heads.kv, heads.size, &order));
                let [queries, gates] = [order, gates]
                    .map(|rows| both.select(&in_each(heads.query, 2 * heads.size, &rows)));
                (vec![queries, keys], Some(gates))
            }
            _ if shape.values == Values::Shared => (vec![project("q_proj", queries)?], None),
            other => {
                let gate = other
                    .has_gated_attention()
                    .then(|| project("gate", queries))
                    .transpose()?;
                (
                    vec![project("q_proj", queries)?, project("k_proj", keys)?],
                    gate,
                )
            }
        };
        if shape.values == Values::Projected {
            parts.push(project(
                if shape.values_are_keys {
                    "k_proj"
                } else {
                    "v_proj"
                },
                keys,
            )?);
        }
        Ok(Self {
            shape,
            cache: config.place_in_pool(shape),
            norms,
            memory: loader.checkpoint.table_id(&names.memory(layer)),
            qkv: loader.fuse(&parts)?,
            gate: gate.map(|gate| loader.fuse(&[gate])).transpose()?,
            output: loader.linear(&prefix, &[("o_proj", config.hidden)], queries)?,
        })
    }

    pub(crate) fn apply(&self, pass: &mut Pass<'_, B>) {
        self.project(pass);
        self.mix(pass);
    }

    /// Returns the queries, keys and values before any norm or rotation.
    pub(crate) fn project<'a>(
        &self,
        Pass { backend, x, .. }: &'a mut Pass<'_, B>,
    ) -> &'a B::Buffer {
        let qkv = &mut x.attention.of((self.shape.heads, self.shape.values)).qkv;
        self.qkv.apply(backend, &x.normed, qkv);
        qkv
    }

    pub(crate) fn mix(
        &self,
        Pass {
            backend,
            batch,
            tables,
            pools,
            x,
            ..
        }: &mut Pass<'_, B>,
    ) {
        let AttentionShape {
            heads,
            values,
            rope,
            ..
        } = self.shape;
        let (own, pool) = (x.attention.of((heads, values)), pools.pages(heads));
        let values = match self.memory.zip(own.memory.as_mut()) {
            Some((table, memory)) => {
                tables.look_up(backend, table, memory);
                Values::Remembered(memory)
            }
            None if values == Values::Shared => Values::Shared,
            None => Values::Projected,
        };
        backend.rotate_and_store(
            batch,
            &mut own.qkv,
            values,
            &self.norms,
            &x.rotations[rope],
            (pool, self.cache),
        );
        backend.attend(batch, &own.qkv, pool, self.cache, &mut own.mixed);
        let mixed = match self.gate.as_ref().zip(own.gating.as_mut()) {
            Some((gate, gating)) => {
                gate.apply(backend, &x.normed, &mut gating.gates);
                backend.gate(
                    Activation::Sigmoid,
                    &gating.gates,
                    &own.mixed,
                    0,
                    &mut gating.gated,
                );
                &gating.gated
            }
            None => &own.mixed,
        };
        self.output.apply(backend, mixed, &mut x.delta);
    }
}

/// The same rows of each of some heads.
pub(crate) fn in_each(heads: usize, head_rows: usize, rows: &[usize]) -> Vec<usize> {
    (0..heads)
        .flat_map(|head| rows.iter().map(move |row| head * head_rows + row))
        .collect()
}
