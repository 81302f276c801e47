//! The layers that architectures are composed of. Each reads `normed` and leaves its result in `delta`.

use reflexd_compute::Precision::{Full, Half};
use reflexd_compute::{Backend, Batch, ComputeError, HeadNorms, Heads};

use crate::loader::Loader;
use crate::{Config, LoadError};

/// The activations of one step, allocated once.
pub(crate) struct Activations<B: Backend> {
    pub(crate) residual: B::Buffer,
    pub(crate) normed: B::Buffer,
    /// The last layer's output, which the next norm adds to the residual.
    pub(crate) delta: B::Buffer,
    pub(crate) rotations: B::Buffer,
    qkv: B::Buffer,
    mixed: B::Buffer,
    gate_up: B::Buffer,
    gated: B::Buffer,
}

impl<B: Backend> Activations<B> {
    /// For one token, on a back end that uses half precision where it may.
    pub(crate) fn row_bytes(config: &Config) -> usize {
        let heads = config.layers[0];
        let full = config.hidden + heads.size + heads.qkv_width();
        let half = 2 * config.hidden + heads.query_width() + 3 * config.intermediate;
        4 * full + 2 * half
    }

    pub(crate) fn new(backend: &mut B, config: &Config, rows: usize) -> Result<Self, ComputeError> {
        let heads = config.layers[0];
        // The residual adds up every layer's output, and scores magnify any error in queries and keys.
        Ok(Self {
            residual: backend.buffer(rows, config.hidden, Full)?,
            normed: backend.buffer(rows, config.hidden, Half)?,
            delta: backend.buffer(rows, config.hidden, Half)?,
            rotations: backend.buffer(rows, heads.size, Full)?,
            qkv: backend.buffer(rows, heads.qkv_width(), Full)?,
            mixed: backend.buffer(rows, heads.query_width(), Half)?,
            gate_up: backend.buffer(rows, 2 * config.intermediate, Half)?,
            gated: backend.buffer(rows, config.intermediate, Half)?,
        })
    }
}

pub(crate) struct Linear<B: Backend> {
    pub(crate) weights: B::Matrix,
    pub(crate) bias: Option<B::Vector>,
}

impl<B: Backend> Linear<B> {
    fn apply(&self, backend: &mut B, x: &B::Buffer, out: &mut B::Buffer) {
        backend.matmul(x, &self.weights, self.bias.as_ref(), out);
    }
}

pub(crate) struct Attention<B: Backend> {
    /// Its index in the KV pool.
    layer: usize,
    qkv: Linear<B>,
    norms: Option<HeadNorms<B::Vector>>,
    output: Linear<B>,
}

impl<B: Backend> Attention<B> {
    pub(crate) fn load(
        loader: &mut Loader<'_, B>,
        prefix: &str,
        layer: usize,
        norm_heads: bool,
    ) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let heads: Heads = config.layers[layer];
        let projections = [("q_proj", heads.query_width()), ("k_proj", heads.kv_width()), ("v_proj", heads.kv_width())];
        let mut norm = |name: &str| loader.norm(&format!("{prefix}.{name}"), heads.size);
        Ok(Self {
            layer,
            norms: if norm_heads { Some(HeadNorms { query: norm("q_norm")?, key: norm("k_norm")? }) } else { None },
            qkv: loader.linear(prefix, &projections, config.hidden)?,
            output: loader.linear(prefix, &[("o_proj", config.hidden)], heads.query_width())?,
        })
    }

    pub(crate) fn apply(&self, backend: &mut B, batch: &Batch, pool: &mut B::KvPool, x: &mut Activations<B>) {
        self.qkv.apply(backend, &x.normed, &mut x.qkv);
        backend.rotate_and_store(batch, &mut x.qkv, self.norms.as_ref(), &x.rotations, pool, self.layer);
        backend.attend(batch, &x.qkv, pool, self.layer, &mut x.mixed);
        self.output.apply(backend, &x.mixed, &mut x.delta);
    }
}

pub(crate) struct FeedForward<B: Backend> {
    gate_up: Linear<B>,
    down: Linear<B>,
}

impl<B: Backend> FeedForward<B> {
    pub(crate) fn load(loader: &mut Loader<'_, B>, prefix: &str) -> Result<Self, LoadError> {
        let Config { hidden, intermediate, .. } = loader.checkpoint.config;
        Ok(Self {
            gate_up: loader.linear(prefix, &[("gate_proj", intermediate), ("up_proj", intermediate)], hidden)?,
            down: loader.linear(prefix, &[("down_proj", hidden)], intermediate)?,
        })
    }

    pub(crate) fn apply(&self, backend: &mut B, x: &mut Activations<B>) {
        self.gate_up.apply(backend, &x.normed, &mut x.gate_up);
        backend.gated_silu(&x.gate_up, &mut x.gated);
        self.down.apply(backend, &x.gated, &mut x.delta);
    }
}
