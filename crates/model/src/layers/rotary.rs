//! Rotary position embeddings.

use reflexd_compute::{Backend, Precision, Rotation};

use crate::error::LoadError;
use crate::loader::Loader;
use crate::step::{Rows, Step};

pub(crate) struct RotaryEmbedding<B: Backend> {
    rotation: Rotation<B::Vector>,
    head_size: usize,
}

impl<B: Backend> RotaryEmbedding<B> {
    pub(crate) fn new(
        loader: &mut Loader<B>,
        rotation: &Rotation<Vec<f32>>,
    ) -> Result<Self, LoadError> {
        Ok(Self {
            rotation: Rotation {
                frequencies: loader.backend.load_vector(&rotation.frequencies)?,
                magnitude: rotation.magnitude,
            },
            head_size: 2 * rotation.frequencies.len(),
        })
    }

    /// The cosines and sines for each token's position, which all layers can share.
    pub(crate) fn forward(&self, step: &mut Step<B>) -> Rows<B> {
        let mut out = step.new_rows(self.head_size, Precision::Full);
        step.backend.rotations(step.batch, &self.rotation, &mut out);
        out
    }
}
