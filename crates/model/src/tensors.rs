//! Tensors in safetensors files.
//!
//! They are read rather than mapped: the back end repacks them anyway, so a mapping would only double the resident
//! memory, and crash the process if a file were cut short.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use reflexd_compute::{ComputeError, WeightFormat};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::{LoadError, files};

/// The limit that the format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

struct Shard {
    path: PathBuf,
    file: File,
}

pub(crate) struct Tensor {
    name: String,
    shard: Arc<Shard>,
    offset: u64,
    dtype: Dtype,
    pub(crate) shape: Vec<usize>,
}

pub(crate) struct Tensors {
    folder: PathBuf,
    by_name: HashMap<String, Tensor>,
}

impl Tensors {
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let mut by_name = HashMap::new();
        for name in files::weight_files(folder)? {
            let path = folder.join(name);
            let tensors = open_shard(&path).map_err(|error| LoadError::file(&path, error))?;
            by_name.extend(tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)));
        }
        Ok(Self { folder: folder.to_owned(), by_name })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.by_name.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Whether both tensors are there, and have different values.
    pub(crate) fn differ(&self, first: &str, second: &str) -> Result<bool, LoadError> {
        const CHUNK: usize = 1 << 16;
        let Some(first) = self.by_name.get(first).filter(|_| self.contains(second)) else { return Ok(false) };
        let pair = [self.get(&first.name, &first.shape)?, self.get(second, &first.shape)?];
        let len: usize = first.shape.iter().product();
        for start in (0..len).step_by(CHUNK) {
            let [first, second] = pair.map(|tensor| {
                let mut values = vec![0.0; CHUNK.min(len - start)];
                tensor.read(start, &mut values).map(|()| values).map_err(ComputeError::Source)
            });
            if first? != second? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// A float tensor of the given shape.
    pub(crate) fn get(&self, name: &str, shape: &[usize]) -> Result<&Tensor, LoadError> {
        let missing = || LoadError::file(&self.folder, format!("the weights have no tensor {name}"));
        let tensor = self.by_name.get(name).ok_or_else(missing)?;
        let problem = if tensor.format().is_none() {
            format!("{name} is {:?}, and only BF16, F16 and F32 are supported", tensor.dtype)
        } else if tensor.shape != shape {
            format!("{name} has the shape {:?}, but {} implies {shape:?}", tensor.shape, files::CONFIG)
        } else {
            return Ok(tensor);
        };
        Err(LoadError::file(&tensor.shard.path, problem))
    }
}

fn open_shard(path: &Path) -> io::Result<Vec<Tensor>> {
    let mut file = File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound if path.ends_with(files::WEIGHTS) => {
            io::Error::other("the file is missing; reflexd reads weights from safetensors files")
        }
        io::ErrorKind::NotFound => io::Error::other("this shard is missing; download the model again"),
        _ => error,
    })?;
    let file_bytes = file.metadata()?.len();
    let cut_off = |needed: u64| {
        // In the hub's cache the path is a link, and deleting only that would bring the same bytes back.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        io::Error::other(format!(
            "the file is cut off at {file_bytes} of at least {needed} bytes; delete {} and download it again",
            target.display()
        ))
    };
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|error| if file_bytes < 8 { cut_off(8) } else { error })?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES {
        return Err(io::Error::other("this is not a safetensors file; if it is a Git LFS pointer, run `git lfs pull`"));
    }
    let data_start = 8 + header_bytes;
    if file_bytes < data_start {
        return Err(cut_off(data_start));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| io::Error::other(format!("the safetensors header is damaged: {error}")))?;
    let needed = data_start.saturating_add(metadata.data_len() as u64);
    if file_bytes < needed {
        return Err(cut_off(needed));
    }

    let shard = Arc::new(Shard { path: path.to_owned(), file });
    let tensors = metadata.tensors().into_iter().map(|(name, info)| Tensor {
        name,
        shard: Arc::clone(&shard),
        offset: data_start + info.data_offsets.0 as u64,
        dtype: info.dtype,
        shape: info.shape.clone(),
    });
    Ok(tensors.collect())
}

impl Tensor {
    /// The format that keeps this tensor's values exactly.
    pub(crate) fn format(&self) -> Option<WeightFormat> {
        match self.dtype {
            Dtype::F32 => Some(WeightFormat::F32),
            Dtype::F16 => Some(WeightFormat::F16),
            Dtype::BF16 => Some(WeightFormat::Bf16),
            _ => None,
        }
    }

    /// Fills `out` with the elements from index `first` on.
    pub(crate) fn read(&self, first: usize, out: &mut [f32]) -> io::Result<()> {
        let result = match self.dtype {
            Dtype::F16 => self.read_halves::<f16>(first, out),
            Dtype::BF16 => self.read_halves::<bf16>(first, out),
            _ => self.read_raw(first, out),
        };
        let problem = match result {
            Err(error) => format!("cannot be read: {error}"),
            Ok(()) if out.iter().fold(true, |finite, value| finite & value.is_finite()) => return Ok(()),
            Ok(()) => "holds a NaN or an infinity, so the file is damaged".to_owned(),
        };
        Err(io::Error::other(format!("{}: {} {problem}", self.shard.path.display(), self.name)))
    }

    fn read_halves<T: bytemuck::Pod>(&self, first: usize, out: &mut [f32]) -> io::Result<()>
    where
        [T]: HalfFloatSliceExt,
    {
        let mut halves = vec![T::zeroed(); out.len()];
        self.read_raw(first, &mut halves)?;
        halves.convert_to_f32_slice(out);
        Ok(())
    }

    fn read_raw<T: bytemuck::Pod>(&self, first: usize, out: &mut [T]) -> io::Result<()> {
        const { assert!(cfg!(target_endian = "little")) };
        self.shard.file.read_exact_at(bytemuck::cast_slice_mut(out), self.offset + (first * size_of::<T>()) as u64)
    }
}
