//! A model's folder or GGUF file, checked but not yet loaded.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use reflexd_compute::{Backend, Values};

use crate::architectures::names::{OUTPUT_TABLE, in_layer};
use crate::gguf::{self, Contents, Metadata};
use crate::loader::Quantization;
use crate::tables::TableId;
use crate::tensors::{Tensor, Tensors};
use crate::{Config, GenerationDefaults, LoadError, files};

pub struct Checkpoint {
    pub config: Config,
    pub generation: GenerationDefaults,
    /// Present for a GGUF file, whose tokenizer it describes.
    pub metadata: Option<Metadata>,
    pub path: PathBuf,
    pub(crate) tensors: Tensors,
    /// As `Config::tables` lists them.
    pub(crate) tables: Vec<Tensor>,
    /// When each of the sources had last changed, as it was opened.
    stamps: Vec<(i64, i64)>,
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self, LoadError> {
        let (mut config, generation, mut tensors, metadata) = if path.is_file() {
            let Contents {
                config,
                generation,
                tensors,
                metadata,
            } = gguf::open(path)?;
            (config, generation, tensors, Some(metadata))
        } else {
            (
                Config::read(path)?,
                GenerationDefaults::read(path)?,
                Tensors::open(path)?,
                None,
            )
        };
        let next_layer = in_layer(config.layers.len(), "");
        if tensors
            .iter()
            .any(|(name, _)| name.starts_with(&next_layer))
        {
            let problem = format!(
                "the weights have more layers than its `num_hidden_layers`, {}",
                config.layers.len()
            );
            return Err(LoadError::file(
                &if path.is_file() {
                    path.to_owned()
                } else {
                    path.join(files::CONFIG)
                },
                problem,
            ));
        }
        // Some fine-tunes train their own output table and leave the flag set. Like `transformers`, trust the weights.
        let both_tables = [config.architecture.names().input_table, OUTPUT_TABLE];
        config.tied_embeddings = config.tied_embeddings
            && !tensors.differ(both_tables, [config.vocabulary, config.hidden])?;
        if config.tied_embeddings {
            tensors.remove(OUTPUT_TABLE);
        }
        for (layer, _) in config
            .attention_layers()
            .filter(|(_, shape)| shape.values == Values::Shared)
        {
            ["k", "v"].iter().for_each(|part| {
                tensors.remove(&in_layer(layer, &format!("self_attn.{part}_proj.weight")))
            });
        }
        let table =
            |(name, width): (String, usize)| tensors.get(&name, &[config.vocabulary, width]);
        let tables = config
            .tables()
            .into_iter()
            .map(table)
            .collect::<Result<_, _>>()?;
        let checkpoint = Self {
            config,
            generation,
            metadata,
            path: path.to_owned(),
            tensors,
            tables,
            stamps: Vec::new(),
        };
        Ok(Self {
            stamps: checkpoint.stamps(),
            ..checkpoint
        })
    }

    fn stamps(&self) -> Vec<(i64, i64)> {
        let statuses = self
            .sources()
            .into_iter()
            .flatten()
            .filter_map(|file| file.metadata().ok());
        statuses
            .map(|status| (status.ctime(), status.ctime_nsec()))
            .collect()
    }

    /// Whether the sources may no longer be what was read from them.
    pub fn has_changed(&self) -> bool {
        self.stamps() != self.stamps
    }

    /// `None` unless this tensor is a table.
    pub(crate) fn table_id(&self, name: &str) -> Option<TableId> {
        self.config
            .tables()
            .iter()
            .position(|(table, _)| table == name)
            .map(TableId)
    }

    /// Without the tables.
    pub(crate) fn matrices(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        let is_table = |tensor: &Tensor| self.tables.iter().any(|table| table.name == tensor.name);
        self.tensors
            .iter()
            .filter(move |(_, tensor)| tensor.shape.len() > 1 && !is_table(tensor))
    }

    /// The memory that the weights will take once loaded, without the tables.
    pub fn weight_bytes(&self, backend: &impl Backend, quantization: Quantization) -> usize {
        let format =
            |name, tensor: &Tensor| backend.stored_format(quantization.format(name, tensor.format));
        self.matrices()
            .map(|(name, tensor)| format(name, tensor).bytes(tensor.len()))
            .sum()
    }

    /// The files that decide what the model computes. Those with weights are the very ones that it is loaded from.
    pub fn sources(&self) -> Result<Vec<File>, LoadError> {
        let shards = self.tensors.shards();
        let description = if self.path.is_file() {
            self.path.clone()
        } else {
            self.path.join(files::CONFIG)
        };
        let mut files = Vec::new();
        if !shards.contains_key(&*description) {
            files.push(
                File::open(&description).map_err(|error| LoadError::file(&description, error))?,
            );
        }
        for (path, file) in shards {
            files.push(
                file.try_clone()
                    .map_err(|error| LoadError::file(path, error))?,
            );
        }
        Ok(files)
    }

    pub fn is_quantized(&self) -> bool {
        self.tensors
            .iter()
            .any(|(_, tensor)| tensor.format.is_quantized())
    }

    /// The size of the tables in the files, which is also what they take in host memory.
    pub fn table_bytes(&self) -> usize {
        self.tables
            .iter()
            .map(|table| table.format.bytes(table.len()))
            .sum()
    }

    pub fn table_bytes_on(&self, backend: &impl Backend) -> usize {
        self.tables
            .iter()
            .map(|table| backend.stored_format(table.format).bytes(table.len()))
            .sum()
    }
}
