//! A model's folder, checked but not yet loaded.

use std::path::Path;

use crate::loader::{self, Quantization};
use crate::tensors::Tensors;
use crate::{Config, GenerationDefaults, LoadError};

pub struct Checkpoint {
    pub config: Config,
    pub generation: GenerationDefaults,
    pub(crate) tensors: Tensors,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, LoadError> {
        Ok(Self {
            config: Config::read(folder)?,
            generation: GenerationDefaults::read(folder)?,
            tensors: Tensors::open(folder)?,
        })
    }

    /// The memory that the weights will take once loaded.
    pub fn weight_bytes(&self, quantization: Quantization) -> usize {
        let is_loaded = |name: &str| !(self.config.tied_embeddings && name == loader::OUTPUT_TABLE);
        let matrices = self.tensors.iter().filter(|(name, tensor)| tensor.shape.len() == 2 && is_loaded(name));
        matrices.map(|(name, tensor)| quantization.format(name, &[tensor]).bytes(tensor.shape.iter().product())).sum()
    }
}
