//! The Llama architecture. Mistral adds a sliding window to it, Qwen2 biases, and Qwen3 a norm on each head and perhaps
//! experts. Qwen3.5 makes most layers recurrent. Memory Attention takes its values from its keys and a table.

use reflexd_compute::Activation::Silu;
use reflexd_compute::{Backend, HeadNorms, Norm, Values};

use super::names::in_layer;
use crate::LoadError;
use crate::config::AttentionShape;
use crate::layers::{Attention, DeltaNet, Experts, FeedForward, Pass};
use crate::loader::Loader;

/// Memory Attention's norms of heads use this, whatever its configuration says.
pub(crate) const MEMORY_EPSILON: f32 = 1e-5;

pub(crate) struct Block<B: Backend> {
    mixer_norm: Norm<B::Vector>,
    mixer: Mixer<B>,
    feed_norm: Norm<B::Vector>,
    feed: Feed<B>,
}

enum Mixer<B: Backend> {
    Attention(Attention<B>),
    Recurrent(DeltaNet<B>),
}

enum Feed<B: Backend> {
    Dense(FeedForward<B>),
    Sparse(Experts<B>),
}

impl<B: Backend> Block<B> {
    pub(super) fn load(loader: &mut Loader<'_, B>, layer: usize) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (names, mlp) = (config.architecture.names(), in_layer(layer, "mlp"));
        Ok(Self {
            mixer_norm: loader.norm(&in_layer(layer, names.attention_norm), config.hidden)?,
            mixer: match config.layers[layer].attention {
                Some(shape) => Mixer::Attention(load_attention(loader, layer, shape)?),
                None => Mixer::Recurrent(DeltaNet::load(loader, layer)?),
            },
            feed_norm: loader.norm(&in_layer(layer, names.feed_forward_norm), config.hidden)?,
            feed: match config.layers[layer].intermediate {
                Some(width) => Feed::Dense(FeedForward::load(loader, &mlp, width, Silu)?),
                None => Feed::Sparse(Experts::load(
                    loader,
                    (&mlp, "gate"),
                    &vec![1.0; config.mixture().count],
                    Silu,
                )?),
            },
        })
    }
}

fn load_attention<B: Backend>(
    loader: &mut Loader<'_, B>,
    layer: usize,
    shape: AttentionShape,
) -> Result<Attention<B>, LoadError> {
    let (config, size) = (&loader.checkpoint.config, shape.heads.size);
    let mut head_norm = |name: &str, epsilon: Option<f32>| -> Result<_, LoadError> {
        let Some(epsilon) = epsilon else {
            return Ok(None);
        };
        let gains = loader.gains(
            &format!("{}.{name}", config.architecture.names().attention(layer)),
            size,
        )?;
        let gains = config
            .head_order(size)
            .into_iter()
            .map(|element| gains[element])
            .collect();
        Ok(Some(Norm {
            epsilon,
            ..loader.norm_from(gains, 1.0)?
        }))
    };
    let norms = HeadNorms {
        query: head_norm("q_norm", config.head_norm_epsilon)?,
        key: head_norm("k_norm", config.head_norm_epsilon)?,
        value: head_norm(
            "m_norm",
            (shape.values == Values::Remembered(())).then_some(MEMORY_EPSILON),
        )?,
    };
    Attention::load(loader, layer, shape, norms)
}

/// Leaves the last block's output in `delta`. `watch` sees each layer's queries, keys and values as they are projected.
pub(crate) fn forward<B: Backend>(
    blocks: &[Block<B>],
    pass: &mut Pass<'_, B>,
    mut watch: impl FnMut(usize, &B::Buffer),
) {
    for (layer, block) in blocks.iter().enumerate() {
        let Pass { backend, x, .. } = pass;
        backend.add_norm(
            &mut x.residual,
            (layer > 0).then_some(&x.delta),
            &block.mixer_norm,
            &mut x.normed,
        );
        match &block.mixer {
            Mixer::Attention(attention) => {
                watch(layer, attention.project(pass));
                attention.mix(pass);
            }
            Mixer::Recurrent(delta_net) => delta_net.apply(pass),
        }
        let Pass { backend, x, .. } = pass;
        backend.add_norm(
            &mut x.residual,
            Some(&x.delta),
            &block.feed_norm,
            &mut x.normed,
        );
        match &block.feed {
            Feed::Dense(feed_forward) => feed_forward.apply(pass),
            Feed::Sparse(experts) => {
                experts.route(pass);
                experts.apply(pass);
            }
        }
    }
}
