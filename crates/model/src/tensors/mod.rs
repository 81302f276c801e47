//! A checkpoint's tensors, under the names that `transformers` gives those of a text model.

mod safetensors;
mod stacked;
mod tensor;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use reflexd_compute::ComputeError;

pub(crate) use self::stacked::Stacked;
pub(crate) use self::tensor::{Shard, Tensor};
use crate::{LoadError, files};

/// A checkpoint with parts for images or sound has its text model under this name.
const TEXT_MODEL: &str = "model.language_model.";

/// Layers that draft further tokens.
const DRAFT_MODEL: &str = "mtp.";

/// A tensor of a type that cannot be read has its file and the reason. That is a fault only if it is needed.
type Entry = Result<Tensor, (PathBuf, String)>;

pub(crate) struct Tensors {
    /// The folder or the file.
    path: PathBuf,
    by_name: HashMap<String, Entry>,
}

impl Tensors {
    pub(crate) fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            by_name: HashMap::new(),
        }
    }

    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let mut by_name: HashMap<String, Entry> = HashMap::new();
        for name in files::weight_files(folder)? {
            let path = folder.join(name);
            by_name
                .extend(safetensors::open(&path).map_err(|error| LoadError::file(&path, error))?);
        }
        by_name.retain(|name, _| !name.starts_with(DRAFT_MODEL));
        if by_name.keys().any(|name| name.starts_with(TEXT_MODEL)) {
            by_name.retain(|name, _| name.starts_with(TEXT_MODEL) || !name.starts_with("model."));
            by_name = by_name
                .into_iter()
                .map(|(name, entry)| (name.replacen(TEXT_MODEL, "model.", 1), entry))
                .collect();
        }
        Ok(Self {
            path: folder.to_owned(),
            by_name,
        })
    }

    pub(crate) fn insert(&mut self, name: String, tensor: Tensor) {
        self.by_name.insert(name, Ok(tensor));
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.by_name.remove(name);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.by_name
            .iter()
            .filter_map(|(name, entry)| Some((name.as_str(), entry.as_ref().ok()?)))
    }

    pub(crate) fn shards(&self) -> BTreeMap<&Path, &File> {
        self.iter()
            .map(|(_, tensor)| (&*tensor.shard.path, &tensor.shard.file))
            .collect()
    }

    /// Whether both matrices are there, and have different values.
    pub(crate) fn differ(
        &self,
        names: [&str; 2],
        [rows, columns]: [usize; 2],
    ) -> Result<bool, LoadError> {
        const CHUNK_ROWS: usize = 64;
        if !names.iter().all(|name| self.contains(name)) {
            return Ok(false);
        }
        let pair = [
            self.get(names[0], &[rows, columns])?,
            self.get(names[1], &[rows, columns])?,
        ];
        for start in (0..rows).step_by(CHUNK_ROWS) {
            let [first, second]: [Result<_, ComputeError>; 2] = pair
                .each_ref()
                .map(|tensor| tensor.rows(start..rows.min(start + CHUNK_ROWS)).values());
            if first? != second? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// A tensor of the given shape. Its file may leave dimensions of one out.
    pub(crate) fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor, LoadError> {
        let missing = || LoadError::file(&self.path, format!("the weights have no tensor {name}"));
        let entry = self.by_name.get(name).ok_or_else(missing)?;
        let mut tensor = entry
            .clone()
            .map_err(|(path, problem)| LoadError::file(&path, problem))?;
        let own = std::mem::replace(&mut tensor.shape, shape.to_vec());
        let problem = if own
            .iter()
            .filter(|&&len| len != 1)
            .ne(shape.iter().filter(|&&len| len != 1))
        {
            format!(
                "{} has the shape {own:?}, but the model's configuration implies {shape:?}",
                tensor.name
            )
        } else if !tensor
            .columns()
            .is_multiple_of(tensor.format.block_weights())
        {
            format!("{} is quantized, which only matrices may be", tensor.name)
        } else {
            return Ok(tensor);
        };
        Err(LoadError::file(&tensor.shard.path, problem))
    }
}

pub(crate) fn cut_off(path: &Path, file_bytes: u64, needed: u64) -> io::Error {
    // In the hub's cache the path is a link, and deleting only that would bring the same bytes back.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    io::Error::other(format!(
        "the file is cut off at {file_bytes} of at least {needed} bytes; delete {} and download or make it again",
        target.display()
    ))
}
