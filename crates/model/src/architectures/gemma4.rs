//! Gemma 4 E2B and E4B. Each block norms what its layers give as well as what they take, and mixes in an embedding of its
//! own. The later blocks attend to the keys and values of earlier ones.

use std::f32::consts::FRAC_1_SQRT_2;

use reflexd_compute::Activation::Gelu;
use reflexd_compute::{Backend, HeadNorms, Norm, Values};

use super::names::{LAYER_INPUT_TABLE, in_layer};
use crate::LoadError;
use crate::layers::{Attention, FeedForward, Linear, Pass};
use crate::loader::Loader;
use crate::tables::TableId;

pub(crate) struct Gemma4<B: Backend> {
    hidden: usize,
    layer_input: usize,
    table: TableId,
    projection: Linear<B>,
    projection_norm: Norm<B::Vector>,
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
    input_gate: Linear<B>,
    input_projection: Linear<B>,
    input_norm: Norm<B::Vector>,
    output_scale: f32,
}

impl<B: Backend> Block<B> {
    fn load(loader: &mut Loader<'_, B>, layer: usize, layer_input: usize) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (names, shape, hidden) = (config.architecture.names(), config.layers[layer], config.hidden);
        let (prefix, size) = (format!("model.layers.{layer}"), shape.heads.size);
        // Gemma does not scale its scores, so the queries' gain undoes what `attend` will do.
        let query = loader.scaled_norm(&in_layer(layer, "self_attn.q_norm"), size, (size as f32).sqrt())?;
        let mut norms = HeadNorms { query: Some(query), ..HeadNorms::NONE };
        if shape.values == Values::Projected {
            norms.key = Some(loader.norm(&in_layer(layer, "self_attn.k_norm"), size)?);
            norms.value =
                Some(Norm { gain: loader.backend.load_vector(&vec![1.0; size])?, epsilon: config.norm_epsilon });
        }
        let mut norm = |name: &str| loader.norm(&in_layer(layer, name), hidden);
        Ok(Self {
            attention_norms: [norm(names.attention_norm)?, norm("post_attention_layernorm")?],
            feed_forward_norms: [norm(names.feed_forward_norm)?, norm("post_feedforward_layernorm")?],
            input_norm: norm("post_per_layer_input_norm")?,
            attention: Attention::load(loader, layer, norms)?,
            feed_forward: FeedForward::load(loader, layer, Gelu)?,
            input_gate: loader.linear(&prefix, &[("per_layer_input_gate", layer_input)], hidden)?,
            input_projection: loader.linear(&prefix, &[("per_layer_projection", hidden)], layer_input)?,
            output_scale: loader.checkpoint.tensors.get(&in_layer(layer, "layer_scalar"), &[1])?.values()?[0],
        })
    }
}

fn between_norms<B: Backend>(
    [before, after]: &Around<B>,
    pass: &mut Pass<'_, B>,
    layer: impl FnOnce(&mut Pass<'_, B>),
) {
    pass.backend.add_norm(&mut pass.x.residual, None, before, &mut pass.x.normed);
    layer(pass);
    pass.backend.norm_add(&mut pass.x.residual, &pass.x.delta, after, 1.0);
}

impl<B: Backend> Gemma4<B> {
    pub(super) fn load(
        loader: &mut Loader<'_, B>,
        layer_input: usize,
        logit_cap: Option<f32>,
    ) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (hidden, layers) = (config.hidden, config.layers.len());
        Ok(Self {
            hidden,
            layer_input,
            table: loader.checkpoint.table_id(LAYER_INPUT_TABLE).expect("a Gemma has this table"),
            projection: loader.linear("model", &[("per_layer_model_projection", layers * layer_input)], hidden)?,
            // The table's rows count `sqrt(layer_input)` times. This leaves that to the factor on their sum.
            projection_norm: loader.scaled_norm(
                "model.per_layer_projection_norm",
                layer_input,
                (layer_input as f32).sqrt().recip(),
            )?,
            blocks: (0..layers).map(|layer| Block::load(loader, layer, layer_input)).collect::<Result<_, _>>()?,
            storing: config.cached_layers().len(),
            logit_cap,
        })
    }

    /// Most of the work is in the blocks that store nothing, so a step that yields no token stops before them.
    pub(super) fn forward(&self, pass: &mut Pass<'_, B>, needs_output: bool) {
        let every_row: Vec<u32> = (0..pass.batch.rows() as u32).collect();
        let Pass { backend, x, .. } = pass;
        let inputs = x.layer_inputs.as_mut().expect("a Gemma has these buffers");
        // Only a buffer of half precision can be multiplied, hence the copies of the residual.
        backend.gather(&x.residual, &every_row, &mut x.normed);
        self.projection.apply(backend, &x.normed, &mut inputs.projected);
        backend.scale(&mut x.residual, (self.hidden as f32).sqrt());

        let blocks = if needs_output { &self.blocks[..] } else { &self.blocks[..self.storing] };
        for (layer, block) in blocks.iter().enumerate() {
            between_norms(&block.attention_norms, pass, |pass| block.attention.apply(pass));
            between_norms(&block.feed_forward_norms, pass, |pass| block.feed_forward.apply(pass));

            let Pass { backend, tables, x, .. } = pass;
            let inputs = x.layer_inputs.as_mut().expect("a Gemma has these buffers");
            if layer == 0 {
                tables.look_up(backend, self.table, &mut inputs.combined);
                let factor = (self.layer_input as f32).sqrt() * FRAC_1_SQRT_2;
                backend.norm_add(&mut inputs.combined, &inputs.projected, &self.projection_norm, factor);
            }
            backend.gather(&x.residual, &every_row, &mut x.normed);
            block.input_gate.apply(backend, &x.normed, &mut inputs.gating.gates);
            backend.gate(
                Gelu,
                &inputs.gating.gates,
                &inputs.combined,
                layer * self.layer_input,
                &mut inputs.gating.gated,
            );
            block.input_projection.apply(backend, &inputs.gating.gated, &mut x.delta);
            backend.norm_add(&mut x.residual, &x.delta, &block.input_norm, block.output_scale);
        }
    }
}
