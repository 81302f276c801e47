//! Gemma's experts, which work beside a block's feed-forward layer. Their router has a norm of its own.

use reflexd_compute::Activation::Gelu;
use reflexd_compute::{Backend, Norm};

use super::Around;
use crate::LoadError;
use crate::architectures::names::in_layer;
use crate::layers::{Experts, Pass};
use crate::loader::Loader;

const HAS_BUFFERS: &str = "a model with experts has these buffers";

pub(super) struct Mixture<B: Backend> {
    dense_norm: Norm<B::Vector>,
    router_norm: Norm<B::Vector>,
    norms: Around<B>,
    experts: Experts<B>,
}

impl<B: Backend> Mixture<B> {
    pub(super) fn load(loader: &mut Loader<'_, B>, layer: usize) -> Result<Self, LoadError> {
        let (hidden, count) = (
            loader.checkpoint.config.hidden,
            loader.checkpoint.config.mixture().count,
        );
        let router_gains = loader.values(&in_layer(layer, "router.scale"), &[hidden])?;
        let expert_gains = loader.values(&in_layer(layer, "router.per_expert_scale"), &[count])?;
        let mut norm = |name: &str| loader.norm(&in_layer(layer, name), hidden);
        Ok(Self {
            dense_norm: norm("post_feedforward_layernorm_1")?,
            norms: [
                norm("pre_feedforward_layernorm_2")?,
                norm("post_feedforward_layernorm_2")?,
            ],
            router_norm: loader.norm_from(router_gains, (hidden as f32).sqrt().recip())?,
            experts: Experts::load(
                loader,
                (&format!("model.layers.{layer}"), "router.proj"),
                &expert_gains,
                Gelu,
            )?,
        })
    }

    /// `delta` has the feed-forward layer's output.
    pub(super) fn add_to_delta(&self, pass: &mut Pass<'_, B>) {
        let sum = &mut pass.x.mixture.as_mut().expect(HAS_BUFFERS).dense;
        pass.backend
            .add_norm(&mut pass.x.delta, None, &self.dense_norm, sum);
        pass.norm_residual(&self.router_norm);
        self.experts.route(pass);
        pass.norm_residual(&self.norms[0]);
        self.experts.apply(pass);
        let sum = &mut pass.x.mixture.as_mut().expect(HAS_BUFFERS).dense;
        pass.backend
            .norm_add(sum, &pass.x.delta, &self.norms[1], 1.0);
        pass.backend.gather(sum, pass.every_row, &mut pass.x.delta);
    }
}
