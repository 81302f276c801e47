//! Tensors in safetensors files.
//!
//! They are read rather than mapped: the back end repacks them anyway, so a mapping would only double the resident
//! memory, and crash the process if a file were cut short.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use reflexd_compute::{ComputeError, Float};
use rustix::fs::{Advice, fadvise};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::{LoadError, files};

/// The limit that the format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A checkpoint with parts for images or sound has its text model under this name.
const TEXT_MODEL: &str = "model.language_model.";

struct Shard {
    path: PathBuf,
    file: File,
}

#[derive(Clone)]
pub(crate) struct Tensor {
    pub(crate) name: String,
    shard: Arc<Shard>,
    offset: u64,
    dtype: Dtype,
    /// Means nothing unless `Tensors::get` gave the tensor, which refuses other types.
    pub(crate) float: Float,
    pub(crate) shape: Vec<usize>,
}

pub(crate) struct Tensors {
    folder: PathBuf,
    by_name: HashMap<String, Tensor>,
}

impl Tensors {
    pub(crate) fn open(folder: &Path) -> Result<Self, LoadError> {
        let mut by_name: HashMap<String, Tensor> = HashMap::new();
        for name in files::weight_files(folder)? {
            let path = folder.join(name);
            let tensors = open_shard(&path).map_err(|error| LoadError::file(&path, error))?;
            by_name.extend(tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)));
        }
        if by_name.keys().any(|name| name.starts_with(TEXT_MODEL)) {
            by_name.retain(|name, _| name.starts_with(TEXT_MODEL) || !name.starts_with("model."));
            by_name =
                by_name.into_iter().map(|(name, tensor)| (name.replacen(TEXT_MODEL, "model.", 1), tensor)).collect();
        }
        Ok(Self { folder: folder.to_owned(), by_name })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.by_name.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Whether both tensors are there, and have different values.
    pub(crate) fn differ(&self, first: &str, second: &str) -> Result<bool, LoadError> {
        const CHUNK: usize = 1 << 16;
        let Some(Tensor { shape, .. }) = self.by_name.get(first).filter(|_| self.contains(second)) else {
            return Ok(false);
        };
        let pair = [self.get(first, shape)?, self.get(second, shape)?];
        let len = pair[0].len();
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
        let problem = if float_of(tensor.dtype).is_none() {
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
        float: float_of(info.dtype).unwrap_or(Float::F32),
        shape: info.shape.clone(),
    });
    Ok(tensors.collect())
}

fn float_of(dtype: Dtype) -> Option<Float> {
    match dtype {
        Dtype::F32 => Some(Float::F32),
        Dtype::F16 => Some(Float::F16),
        Dtype::BF16 => Some(Float::Bf16),
        _ => None,
    }
}

impl Tensor {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Of a matrix.
    pub(crate) fn row_bytes(&self) -> usize {
        self.shape[1] * self.float.bytes()
    }

    /// Fills `out` with the elements from index `first` on.
    pub(crate) fn read(&self, first: usize, out: &mut [f32]) -> io::Result<()> {
        let result = match self.float {
            Float::F16 => self.read_halves::<f16>(first, out),
            Float::Bf16 => self.read_halves::<bf16>(first, out),
            Float::F32 => self.read_bytes(first, bytemuck::cast_slice_mut(out)),
        };
        result.map_err(|problem| self.blame(&problem))
    }

    pub(crate) fn values(&self) -> Result<Vec<f32>, ComputeError> {
        let mut values = vec![0.0; self.len()];
        self.read(0, &mut values).map(|()| values).map_err(ComputeError::Source)
    }

    /// All of it, as it is in the file.
    pub(crate) fn bytes(&self) -> Result<Vec<u8>, ComputeError> {
        let (mut bytes, len) = (Vec::new(), self.len() * self.float.bytes());
        bytes.try_reserve_exact(len).map_err(|error| ComputeError::OutOfMemory { bytes: len, cause: error.into() })?;
        bytes.resize(len, 0);
        self.read_bytes(0, &mut bytes).map(|()| bytes).map_err(|problem| ComputeError::Source(self.blame(&problem)))
    }

    /// The error completes a sentence about what was read.
    pub(crate) fn read_bytes(&self, first: usize, out: &mut [u8]) -> Result<(), String> {
        const { assert!(cfg!(target_endian = "little")) };
        match self.shard.file.read_exact_at(out, self.offset + (first * self.float.bytes()) as u64) {
            Ok(()) if self.float.all_finite(out) => Ok(()),
            Ok(()) => Err("holds a NaN or an infinity, so the file is damaged".into()),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err("cannot be read: the file has been cut short".into())
            }
            Err(error) => Err(format!("cannot be read: {error}")),
        }
    }

    /// Stops the kernel from reading ahead in its file. Like `announce` it is only advice, so it cannot fail.
    pub(crate) fn expect_scattered_reads(&self) {
        fadvise(&self.shard.file, 0, None, Advice::Random).ok();
    }

    /// Has the kernel start to read these rows of a matrix.
    pub(crate) fn announce(&self, rows: Range<usize>) {
        let [start, len] = [rows.start, rows.len()].map(|rows| (rows * self.row_bytes()) as u64);
        fadvise(&self.shard.file, self.offset + start, NonZeroU64::new(len), Advice::WillNeed).ok();
    }

    fn blame(&self, problem: &str) -> io::Error {
        io::Error::other(format!("{}: {} {problem}", self.shard.path.display(), self.name))
    }

    fn read_halves<T: bytemuck::Pod>(&self, first: usize, out: &mut [f32]) -> Result<(), String>
    where
        [T]: HalfFloatSliceExt,
    {
        let mut halves = vec![T::zeroed(); out.len()];
        self.read_bytes(first, bytemuck::cast_slice_mut(&mut halves))?;
        halves.convert_to_f32_slice(out);
        Ok(())
    }
}
