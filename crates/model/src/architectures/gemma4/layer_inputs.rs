//! The embedding of its own that each block of E2B and E4B mixes in.

use std::f32::consts::FRAC_1_SQRT_2;

use reflexd_compute::Activation::Gelu;
use reflexd_compute::{Backend, Norm};

use crate::LoadError;
use crate::architectures::names::{LAYER_INPUT_TABLE, in_layer};
use crate::layers::{Linear, Pass};
use crate::loader::Loader;
use crate::tables::TableId;

const HAS_BUFFERS: &str = "a model with layer inputs has these buffers";

pub(super) struct LayerInputs<B: Backend> {
    width: usize,
    table: TableId,
    projection: Linear<B>,
    projection_norm: Norm<B::Vector>,
    layers: Vec<Layer<B>>,
}

struct Layer<B: Backend> {
    gate: Linear<B>,
    projection: Linear<B>,
    norm: Norm<B::Vector>,
}

impl<B: Backend> LayerInputs<B> {
    pub(super) fn load(loader: &mut Loader<'_, B>, width: usize) -> Result<Self, LoadError> {
        let (hidden, count) = (
            loader.checkpoint.config.hidden,
            loader.checkpoint.config.layers.len(),
        );
        let layer = |layer| -> Result<_, LoadError> {
            let prefix = format!("model.layers.{layer}");
            Ok(Layer {
                gate: loader.linear(&prefix, &[("per_layer_input_gate", width)], hidden)?,
                projection: loader.linear(&prefix, &[("per_layer_projection", hidden)], width)?,
                norm: loader.norm(&in_layer(layer, "post_per_layer_input_norm"), hidden)?,
            })
        };
        Ok(Self {
            width,
            layers: (0..count).map(layer).collect::<Result<_, _>>()?,
            table: loader
                .checkpoint
                .table_id(LAYER_INPUT_TABLE)
                .expect("a model with layer inputs has this table"),
            projection: loader.linear(
                "model",
                &[("per_layer_model_projection", count * width)],
                hidden,
            )?,
            // The table's rows count `sqrt(width)` times. This leaves that to the factor on their sum.
            projection_norm: loader.norm_from(
                loader.gains("model.per_layer_projection_norm", width)?,
                (width as f32).sqrt().recip(),
            )?,
        })
    }

    /// From the embeddings, which are in the residual.
    pub(super) fn project(&self, pass: &mut Pass<'_, B>) {
        pass.copy_residual();
        let inputs = pass.x.layer_inputs.as_mut().expect(HAS_BUFFERS);
        self.projection
            .apply(pass.backend, &pass.x.normed, &mut inputs.projected);
    }

    /// Adds a layer's input to the residual, and scales the sum.
    pub(super) fn add(&self, pass: &mut Pass<'_, B>, layer: usize, factor: f32) {
        pass.copy_residual();
        let Pass {
            backend, tables, x, ..
        } = pass;
        let (inputs, own) = (
            x.layer_inputs.as_mut().expect(HAS_BUFFERS),
            &self.layers[layer],
        );
        if layer == 0 {
            tables.look_up(backend, self.table, &mut inputs.combined);
            let factor = (self.width as f32).sqrt() * FRAC_1_SQRT_2;
            backend.norm_add(
                &mut inputs.combined,
                &inputs.projected,
                &self.projection_norm,
                factor,
            );
        }
        own.gate.apply(backend, &x.normed, &mut inputs.gating.gates);
        backend.gate(
            Gelu,
            &inputs.gating.gates,
            &inputs.combined,
            layer * self.width,
            &mut inputs.gating.gated,
        );
        own.projection
            .apply(backend, &inputs.gating.gated, &mut x.delta);
        backend.norm_add(&mut x.residual, &x.delta, &own.norm, factor);
    }
}
