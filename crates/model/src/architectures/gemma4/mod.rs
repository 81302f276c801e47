//! Gemma 4. Each block norms what its layers give as well as what they take. In the small models each also mixes in an
//! embedding of its own, and the later ones attend to the keys and values of earlier ones. One size has experts.

mod layer_inputs;
mod mixture;

use reflexd_compute::Activation::Gelu;
use reflexd_compute::{Backend, HeadNorms, Norm, Values};

use self::layer_inputs::LayerInputs;
use self::mixture::Mixture;
use super::names::in_layer;
use crate::LoadError;
use crate::layers::{Attention, FeedForward, Pass};
use crate::loader::Loader;

pub(crate) struct Gemma4<B: Backend> {
    hidden: usize,
    layer_inputs: Option<LayerInputs<B>>,
    blocks: Vec<Block<B>>,
    /// So many blocks store keys and values.
    storing: usize,
    pub(super) logit_cap: Option<f32>,
}

/// The norms of a layer's input and of its output.
type Around<B> = [Norm<<B as Backend>::Vector>; 2];

struct Block<B: Backend> {
    attention: Attention<B>,
    attention_norms: Around<B>,
    feed_forward: FeedForward<B>,
    feed_forward_norms: Around<B>,
    mixture: Option<Mixture<B>>,
    output_scale: f32,
}

impl<B: Backend> Block<B> {
    fn load(loader: &mut Loader<'_, B>, layer: usize) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (names, own, hidden) = (
            config.architecture.names(),
            config.layers[layer],
            config.hidden,
        );
        let (shape, width) = own
            .attention
            .zip(own.intermediate)
            .expect("every block of a Gemma has both");
        let size = shape.heads.size;
        // Gemma does not scale its scores, so the queries' gain undoes what `attend` will do.
        let query = loader.norm_from(
            loader.gains(&in_layer(layer, "self_attn.q_norm"), size)?,
            (size as f32).sqrt(),
        )?;
        let mut norms = HeadNorms {
            query: Some(query),
            ..HeadNorms::NONE
        };
        if shape.values == Values::Projected {
            norms.key = Some(loader.norm(&in_layer(layer, "self_attn.k_norm"), size)?);
            norms.value = Some(loader.norm_from(vec![1.0; size], 1.0)?);
        }
        let mut norm = |name: &str| loader.norm(&in_layer(layer, name), hidden);
        Ok(Self {
            attention_norms: [
                norm(names.attention_norm)?,
                norm("post_attention_layernorm")?,
            ],
            feed_forward_norms: [
                norm(names.feed_forward_norm)?,
                norm("post_feedforward_layernorm")?,
            ],
            attention: Attention::load(loader, layer, shape, norms)?,
            feed_forward: FeedForward::load(loader, &in_layer(layer, "mlp"), width, Gelu)?,
            mixture: config
                .experts
                .map(|_| Mixture::load(loader, layer))
                .transpose()?,
            output_scale: loader.values(&in_layer(layer, "layer_scalar"), &[1])?[0],
        })
    }

    /// `factor` scales the residual in the end.
    fn apply(&self, pass: &mut Pass<'_, B>, factor: f32) {
        let [before, after] = &self.attention_norms;
        pass.norm_residual(before);
        self.attention.apply(pass);
        pass.backend
            .norm_add(&mut pass.x.residual, &pass.x.delta, after, 1.0);

        let [before, after] = &self.feed_forward_norms;
        pass.norm_residual(before);
        self.feed_forward.apply(pass);
        self.mixture
            .as_ref()
            .inspect(|mixture| mixture.add_to_delta(pass));
        pass.backend
            .norm_add(&mut pass.x.residual, &pass.x.delta, after, factor);
    }
}

impl<B: Backend> Gemma4<B> {
    pub(super) fn load(
        loader: &mut Loader<'_, B>,
        layer_input: Option<usize>,
        logit_cap: Option<f32>,
    ) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        Ok(Self {
            hidden: config.hidden,
            layer_inputs: layer_input
                .map(|width| LayerInputs::load(loader, width))
                .transpose()?,
            blocks: (0..config.layers.len())
                .map(|layer| Block::load(loader, layer))
                .collect::<Result<_, _>>()?,
            storing: config.cached_layers().len(),
            logit_cap,
        })
    }

    /// Most of a small model's work is in the blocks that store nothing, so a step that yields no token stops before them.
    pub(super) fn forward(&self, pass: &mut Pass<'_, B>, needs_output: bool) {
        self.layer_inputs
            .as_ref()
            .inspect(|inputs| inputs.project(pass));
        pass.backend
            .scale(&mut pass.x.residual, (self.hidden as f32).sqrt());
        let blocks = if needs_output {
            &self.blocks[..]
        } else {
            &self.blocks[..self.storing]
        };
        for (layer, block) in blocks.iter().enumerate() {
            match &self.layer_inputs {
                Some(inputs) => {
                    block.apply(pass, 1.0);
                    inputs.add(pass, layer, block.output_scale);
                }
                None => block.apply(pass, block.output_scale),
            }
        }
    }
}
