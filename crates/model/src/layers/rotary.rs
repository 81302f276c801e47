//! Rotary position embeddings.

use reflexd_compute::{Backend, Precision, Rope};

use crate::error::LoadError;
use crate::step::{Rows, Step};
use crate::weight_loader::Loader;

pub(crate) struct RotaryEmbedding<B: Backend> {
    rope: Rope<B::Vector>,
    head_size: usize,
}

impl<B: Backend> RotaryEmbedding<B> {
    pub(crate) fn new(loader: &mut Loader<B>, rope: &Rope<Vec<f32>>) -> Result<Self, LoadError> {
        Ok(Self {
            rope: Rope {
                frequencies: loader.backend.load_vector(&rope.frequencies)?,
                magnitude: rope.magnitude,
            },
            head_size: 2 * rope.frequencies.len(),
        })
    }

    /// The cosines and sines for each token's position, which all layers can share.
    pub(crate) fn forward(&self, step: &mut Step<B>) -> Rows<B> {
        let mut out = step.new_rows(self.head_size, Precision::Full);
        step.backend.rope_table(step.batch, &self.rope, &mut out);
        out
    }
}
