//! Per-layer embeddings: each layer mixes an embedding of its own into the residual. They come from
//! a large table, which can be kept off the device.

use std::f32::consts::FRAC_1_SQRT_2;

use reflexd_compute::Activation::Gelu;
use reflexd_compute::Backend;

use super::embeddings::Table;
use super::linear::Linear;
use super::norm::RmsNorm;
use crate::error::LoadError;
use crate::step::{Rows, Step};
use crate::weight_loader::Loader;

/// Makes the inputs of all layers, side by side, from a table and from the token's embedding.
pub(crate) struct PerLayerInputs<B: Backend> {
    embed_tokens_per_layer: Table,
    per_layer_model_projection: Linear<B>,
    per_layer_projection_norm: RmsNorm<B>,
    width: usize,
}

impl<B: Backend> PerLayerInputs<B> {
    pub(crate) fn load(loader: &mut Loader<B>, width: usize) -> Result<Self, LoadError> {
        let hidden = loader.config.hidden_size;
        let all = loader.config.num_hidden_layers * width;
        // The table's rows count `sqrt(width)` times. So the norm is divided by that, and `combine`
        // multiplies the sum by it.
        let factor = (width as f32).sqrt().recip();
        Ok(Self {
            embed_tokens_per_layer: Table::load(loader, "embed_tokens_per_layer", all)?,
            per_layer_model_projection: Linear::load(
                loader,
                "per_layer_model_projection",
                hidden,
                all,
            )?,
            per_layer_projection_norm: RmsNorm::load_scaled(
                loader,
                "per_layer_projection_norm.weight",
                width,
                factor,
            )?,
            width,
        })
    }

    pub(crate) fn project(&self, step: &mut Step<B>, embeddings: &Rows<B>) -> Rows<B> {
        let x = step.half_copy(embeddings);
        self.per_layer_model_projection.forward(step, &x)
    }

    pub(crate) fn combine(&self, step: &mut Step<B>, projected: &Rows<B>) -> Rows<B> {
        let mut inputs = self.embed_tokens_per_layer.forward(step);
        let factor = (self.width as f32).sqrt() * FRAC_1_SQRT_2;
        self.per_layer_projection_norm
            .add_to(step, projected, &mut inputs, factor);
        inputs
    }
}

/// Mixes one layer's input into the residual.
pub(crate) struct PerLayerInput<B: Backend> {
    per_layer_input_gate: Linear<B>,
    per_layer_projection: Linear<B>,
    post_per_layer_input_norm: RmsNorm<B>,
}

impl<B: Backend> PerLayerInput<B> {
    pub(crate) fn load(loader: &mut Loader<B>, width: usize) -> Result<Self, LoadError> {
        let hidden = loader.config.hidden_size;
        Ok(Self {
            per_layer_input_gate: Linear::load(loader, "per_layer_input_gate", hidden, width)?,
            per_layer_projection: Linear::load(loader, "per_layer_projection", width, hidden)?,
            post_per_layer_input_norm: RmsNorm::load(loader.at("post_per_layer_input_norm"))?,
        })
    }

    pub(crate) fn forward(
        &self,
        step: &mut Step<B>,
        residual: &mut Rows<B>,
        inputs: &Rows<B>,
        layer: usize,
        layer_scalar: f32,
    ) {
        let x = step.half_copy(residual);
        let gate = self.per_layer_input_gate.forward(step, &x);
        let x = step.gate(Gelu, &gate, inputs, layer * gate.shape.width);
        let x = self.per_layer_projection.forward(step, &x);
        self.post_per_layer_input_norm
            .add_to(step, &x, residual, layer_scalar);
    }
}
