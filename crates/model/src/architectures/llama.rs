//! The Llama architecture. Mistral adds a sliding window to it, Qwen2 biases, and Qwen3 a norm on each head. Memory
//! Attention takes its values from its keys and a table.

use reflexd_compute::{Activation, Backend, HeadNorms, Norm, Values};

use super::names::in_layer;
use crate::LoadError;
use crate::layers::{Attention, FeedForward, Pass};
use crate::loader::Loader;

/// Memory Attention's norms of heads use this, whatever its configuration says.
pub(crate) const MEMORY_EPSILON: f32 = 1e-5;

pub(crate) struct Block<B: Backend> {
    attention_norm: Norm<B::Vector>,
    attention: Attention<B>,
    feed_forward_norm: Norm<B::Vector>,
    feed_forward: FeedForward<B>,
}

impl<B: Backend> Block<B> {
    pub(super) fn load(loader: &mut Loader<'_, B>, layer: usize) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (names, shape) = (config.architecture.names(), config.layers[layer]);
        let mut head_norm = |name: &str, epsilon: Option<f32>| -> Result<_, LoadError> {
            let prefix = format!("{}.{name}", names.attention(layer));
            epsilon.map(|epsilon| Ok(Norm { epsilon, ..loader.norm(&prefix, shape.heads.size)? })).transpose()
        };
        let norms = HeadNorms {
            query: head_norm("q_norm", config.head_norm_epsilon)?,
            key: head_norm("k_norm", config.head_norm_epsilon)?,
            value: head_norm("m_norm", (shape.values == Values::Remembered(())).then_some(MEMORY_EPSILON))?,
        };
        Ok(Self {
            attention_norm: loader.norm(&in_layer(layer, names.attention_norm), config.hidden)?,
            attention: Attention::load(loader, layer, norms)?,
            feed_forward_norm: loader.norm(&in_layer(layer, names.feed_forward_norm), config.hidden)?,
            feed_forward: FeedForward::load(loader, layer, Activation::Silu)?,
        })
    }
}

/// Leaves the last block's output in `delta`. `watch` sees each layer's queries, keys and values as they are projected.
pub(crate) fn forward<B: Backend>(
    blocks: &[Block<B>],
    pass: &mut Pass<'_, B>,
    mut watch: impl FnMut(usize, &B::Buffer),
) {
    for (layer, block) in blocks.iter().enumerate() {
        let Pass { backend, x, .. } = pass;
        backend.add_norm(&mut x.residual, (layer > 0).then_some(&x.delta), &block.attention_norm, &mut x.normed);
        watch(layer, block.attention.project(pass));
        block.attention.mix(pass);
        let Pass { backend, x, .. } = pass;
        backend.add_norm(&mut x.residual, Some(&x.delta), &block.feed_forward_norm, &mut x.normed);
        block.feed_forward.apply(pass);
    }
}
