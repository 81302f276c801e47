//! A model's folder, checked but not yet loaded.

use std::path::{Path, PathBuf};

use reflexd_compute::Backend;

use crate::architectures::names::OUTPUT_TABLE;
use crate::loader::Quantization;
use crate::tables::TableId;
use crate::tensors::{Tensor, Tensors};
use crate::{Config, GenerationDefaults, LoadError, files};

pub struct Checkpoint {
    pub config: Config,
    pub generation: GenerationDefaults,
    pub(crate) folder: PathBuf,
    pub(crate) tensors: Tensors,
    /// As `Config::tables` lists them.
    pub(crate) tables: Vec<Tensor>,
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
        if config.tied_embeddings && tensors.differ(config.architecture.names().input_table, OUTPUT_TABLE)? {
            config.tied_embeddings = false;
        }
        let table = |(name, width): (String, usize)| tensors.get(&name, &[config.vocabulary, width]).cloned();
        let tables = config.tables().into_iter().map(table).collect::<Result<_, _>>()?;
        Ok(Self { config, generation, folder: folder.to_owned(), tensors, tables })
    }

    /// `None` unless this tensor is a table.
    pub(crate) fn table_id(&self, name: &str) -> Option<TableId> {
        self.config.tables().iter().position(|(table, _)| table == name).map(TableId)
    }

    /// The memory that the weights will take once loaded, without the tables.
    pub fn weight_bytes(&self, backend: &impl Backend, quantization: Quantization) -> usize {
        let is_table = |tensor: &Tensor| self.tables.iter().any(|table| table.name == tensor.name);
        let is_loaded =
            |name: &str, tensor| !(is_table(tensor) || (self.config.tied_embeddings && name == OUTPUT_TABLE));
        let matrices = self.tensors.iter().filter(|(name, tensor)| tensor.shape.len() == 2 && is_loaded(name, tensor));
        let format = |name, tensor| backend.stored_format(quantization.format(name, &[tensor]));
        matrices.map(|(name, tensor)| format(name, tensor).bytes(tensor.len())).sum()
    }

    /// The size of the tables in the files, which is also what they take in host memory.
    pub fn table_bytes(&self) -> usize {
        self.tables.iter().map(|table| table.len() * table.float.bytes()).sum()
    }

    pub fn table_bytes_on(&self, backend: &impl Backend) -> usize {
        self.tables.iter().map(|table| backend.stored_format(table.float.into()).bytes(table.len())).sum()
    }
}
