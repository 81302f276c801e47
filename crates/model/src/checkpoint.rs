//! A model's folder, checked but not yet loaded.

use std::path::Path;

use reflexd_compute::Backend;

use crate::loader::{self, Quantization};
use crate::tensors::Tensors;
use crate::{Config, GenerationDefaults, LoadError, files};

pub struct Checkpoint {
    pub config: Config,
    pub generation: GenerationDefaults,
    pub(crate) tensors: Tensors,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, LoadError> {
        let mut config = Config::read(folder)?;
        let (generation, tensors) = (GenerationDefaults::read(folder)?, Tensors::open(folder)?);
        let next_layer = format!("model.layers.{}.", config.layers.len());
        if tensors.iter().any(|(name, _)| name.starts_with(&next_layer)) {
            let problem = format!("the weights have more layers than its `num_hidden_layers`, {}", config.layers.len());
            return Err(LoadError::file(&folder.join(files::CONFIG), problem));
        }
        // Some fine-tunes train their own output table and leave the flag set. Like `transformers`, trust the weights.
        if config.tied_embeddings && tensors.differ(loader::INPUT_TABLE, loader::OUTPUT_TABLE)? {
            config.tied_embeddings = false;
        }
        Ok(Self { config, generation, tensors })
    }

    /// The memory that the weights will take once loaded.
    pub fn weight_bytes(&self, backend: &impl Backend, quantization: Quantization) -> usize {
        let is_loaded = |name: &str| !(self.config.tied_embeddings && name == loader::OUTPUT_TABLE);
        let matrices = self.tensors.iter().filter(|(name, tensor)| tensor.shape.len() == 2 && is_loaded(name));
        let format = |name, tensor| backend.stored_format(quantization.format(name, &[tensor]));
        matrices.map(|(name, tensor)| format(name, tensor).bytes(tensor.shape.iter().product())).sum()
    }
}
