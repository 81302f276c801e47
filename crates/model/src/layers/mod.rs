//! The layers that architectures are composed of. Each reads `normed` and leaves its result in `delta`.

mod activations;
mod attention;
mod delta_net;
mod experts;

use reflexd_compute::{Activation, Backend, Batch, Norm};

pub(crate) use self::activations::Activations;
use self::activations::{ByShape, Gating};
pub(crate) use self::attention::{Attention, in_each};
pub(crate) use self::delta_net::DeltaNet;
pub(crate) use self::experts::Experts;
use crate::LoadError;
use crate::loader::Loader;
use crate::pools::Pools;
use crate::tables::Tables;

/// What one step's layers work on.
pub(crate) struct Pass<'a, B: Backend> {
    pub(crate) backend: &'a mut B,
    pub(crate) batch: &'a Batch,
    pub(crate) tokens: &'a [u32],
    /// Counts from zero.
    pub(crate) every_row: &'a [u32],
    pub(crate) tables: &'a Tables<B>,
    pub(crate) pools: &'a mut Pools<B>,
    pub(crate) routes: &'a mut Option<B::Routes>,
    pub(crate) x: &'a mut Activations<B::Buffer>,
}

impl<B: Backend> Pass<'_, B> {
    pub(crate) fn norm_residual(&mut self, norm: &Norm<B::Vector>) {
        self.backend
            .add_norm(&mut self.x.residual, None, norm, &mut self.x.normed);
    }

    /// Into `normed`, since only a buffer of half precision can be multiplied.
    pub(crate) fn copy_residual(&mut self) {
        self.backend
            .gather(&self.x.residual, self.every_row, &mut self.x.normed);
    }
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
    pub(crate) fn load(
        loader: &mut Loader<'_, B>,
        prefix: &str,
        width: usize,
        activation: Activation,
    ) -> Result<Self, LoadError> {
        let hidden = loader.checkpoint.config.hidden;
        Ok(Self {
            width,
            activation,
            gate_up: loader.linear(prefix, &[("gate_proj", width), ("up_proj", width)], hidden)?,
            down: loader.linear(prefix, &[("down_proj", hidden)], width)?,
        })
    }

    pub(crate) fn apply(&self, Pass { backend, x, .. }: &mut Pass<'_, B>) {
        self.apply_to(backend, &x.normed, &mut x.feed_forward, &mut x.delta);
    }

    fn apply_to(
        &self,
        backend: &mut B,
        x: &B::Buffer,
        buffers: &mut ByShape<usize, Gating<B::Buffer>>,
        out: &mut B::Buffer,
    ) {
        let own = buffers.of(self.width);
        self.gate_up.apply(backend, x, &mut own.gates);
        backend.gate(
            self.activation,
            &own.gates,
            &own.gates,
            self.width,
            &mut own.gated,
        );
        self.down.apply(backend, &own.gated, out);
    }
}
