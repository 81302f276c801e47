//! The header of a safetensors file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use reflexd_compute::WeightFormat;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::{Entry, Shard, Tensor, cut_off};
use crate::files;

/// The limit that the format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn open(path: &Path) -> io::Result<Vec<(String, Entry)>> {
    let mut file = File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound if path.ends_with(files::WEIGHTS) => io::Error::other(
            "the file is missing; reflexd reads weights from safetensors or GGUF files",
        ),
        io::ErrorKind::NotFound => {
            io::Error::other("this shard is missing; download the model again")
        }
        _ => error,
    })?;
    let file_bytes = file.metadata()?.len();
    let mut prefix = [0; 8];
    file.read_exact(&mut prefix).map_err(|error| {
        if file_bytes < 8 {
            cut_off(path, file_bytes, 8)
        } else {
            error
        }
    })?;
    let header_bytes = u64::from_le_bytes(prefix);
    if header_bytes > MAX_HEADER_BYTES {
        return Err(io::Error::other(
            "this is not a safetensors file; if it is a Git LFS pointer, run `git lfs pull`",
        ));
    }
    let data_start = 8 + header_bytes;
    if file_bytes < data_start {
        return Err(cut_off(path, file_bytes, data_start));
    }
    let mut header = vec![0; header_bytes as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|error| io::Error::other(format!("the safetensors header is damaged: {error}")))?;
    let needed = data_start.saturating_add(metadata.data_len() as u64);
    if file_bytes < needed {
        return Err(cut_off(path, file_bytes, needed));
    }

    let shard = Arc::new(Shard {
        path: path.to_owned(),
        file,
    });
    let entries = metadata.tensors().into_iter().map(|(name, info)| {
        let format = match info.dtype {
            Dtype::F32 => Ok(WeightFormat::F32),
            Dtype::F16 => Ok(WeightFormat::F16),
            Dtype::BF16 => Ok(WeightFormat::Bf16),
            other => Err((
                path.to_owned(),
                format!("{name} is {other:?}, and only BF16, F16 and F32 are supported"),
            )),
        };
        let offset = data_start + info.data_offsets.0 as u64;
        (
            name.clone(),
            format.map(|format| Tensor::new(name, format, info.shape.clone(), &shard, offset)),
        )
    });
    Ok(entries.collect())
}
