//! A LoRA adapter as a back end takes it: a change of low rank to some of the linear layers.

use std::ops::Range;

/// This adds `x · downᵀ · up` to a layer's outputs.
pub struct LowRank {
    pub rank: usize,
    /// There are `rank` rows, each as wide as the layer's input.
    pub down: Vec<f32>,
    /// There are `rank` rows, each as wide as the layer's output.
    pub up: Vec<f32>,
}

impl LowRank {
    pub fn inputs(&self) -> usize {
        self.down.len() / self.rank
    }

    pub fn outputs(&self) -> usize {
        self.up.len() / self.rank
    }
}

/// An adapter has an entry for each linear layer of its model.
pub type LayerChanges = Vec<Option<LowRank>>;

/// Consecutive rows of a batch that take one adapter.
pub struct AdaptedRows<'a, Adapter> {
    pub rows: Range<usize>,
    pub adapter: &'a Adapter,
}
