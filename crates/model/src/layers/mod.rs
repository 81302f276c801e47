//! The layers that architectures are composed of. Each reads `normed` and leaves its result in `delta`.

mod activations;
mod attention;

use reflexd_compute::{Activation, Backend, Batch};

pub(crate) use self::activations::Activations;
pub(crate) use self::attention::Attention;
use crate::LoadError;
use crate::loader::Loader;
use crate::tables::Tables;

/// What one step's layers work on.
pub(crate) struct Pass<'a, B: Backend> {
    pub(crate) backend: &'a mut B,
    pub(crate) batch: &'a Batch,
    pub(crate) tokens: &'a [u32],
    pub(crate) tables: &'a Tables<B>,
    pub(crate) pool: &'a mut B::KvPool,
    pub(crate) x: &'a mut Activations<B::Buffer>,
}

pub(crate) struct Linear<B: Backend> {
    pub(crate) weights: B::Matrix,
    pub(crate) bias: Option<B::Vector>,
}

impl<B: Backend> Linear<B> {
    pub(crate) fn apply(&self, backend: &mut B, x: &B::Buffer, out: &mut B::Buffer) {
        backend.matmul(x, &self.weights, self.bias.as_ref(), out);
    }
}

pub(crate) struct FeedForward<B: Backend> {
    width: usize,
    activation: Activation,
    gate_up: Linear<B>,
    down: Linear<B>,
}

impl<B: Backend> FeedForward<B> {
    pub(crate) fn load(loader: &mut Loader<'_, B>, layer: usize, activation: Activation) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (prefix, width) = (format!("model.layers.{layer}.mlp"), config.layers[layer].intermediate);
        Ok(Self {
            width,
            activation,
            gate_up: loader.linear(&prefix, &[("gate_proj", width), ("up_proj", width)], config.hidden)?,
            down: loader.linear(&prefix, &[("down_proj", config.hidden)], width)?,
        })
    }

    pub(crate) fn apply(&self, Pass { backend, x, .. }: &mut Pass<'_, B>) {
        let own = x.feed_forward.of(self.width);
        self.gate_up.apply(backend, &x.normed, &mut own.gates);
        backend.gate(self.activation, &own.gates, &own.gates, self.width, &mut own.gated);
        self.down.apply(backend, &own.gated, &mut x.delta);
    }
}
