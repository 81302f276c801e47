//! A tensor in a file, or some of its rows.
//!
//! It is read rather than mapped: the back end repacks it anyway, so a mapping would only double the resident memory,
//! and crash the process if the file were cut short.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use reflexd_compute::{ComputeError, WeightFormat};
use rustix::fs::{Advice, fadvise};

pub(crate) struct Shard {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
}

/// A row is all that shares the first index.
#[derive(Clone)]
pub(crate) struct Tensor {
    /// As its file has it.
    pub(crate) name: String,
    pub(crate) format: WeightFormat,
    pub(crate) shape: Vec<usize>,
    pub(super) shard: Arc<Shard>,
    offset: u64,
    /// For each row, the one in the file, if they are not in order.
    order: Option<Arc<[usize]>>,
}

impl Tensor {
    pub(crate) fn new(
        name: String,
        format: WeightFormat,
        shape: Vec<usize>,
        shard: &Arc<Shard>,
        offset: u64,
    ) -> Self {
        Self {
            name,
            format,
            shape,
            shard: Arc::clone(shard),
            offset,
            order: None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn columns(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.format.bytes(self.columns())
    }

    pub(crate) fn select(&self, rows: impl IntoIterator<Item = usize>) -> Self {
        let order: Arc<[usize]> = rows
            .into_iter()
            .map(|row| self.order.as_ref().map_or(row, |own| own[row]))
            .collect();
        Self {
            shape: [&[order.len()], &self.shape[1..]].concat(),
            order: Some(order),
            ..self.clone()
        }
    }

    pub(crate) fn rows(&self, rows: Range<usize>) -> Self {
        if self.order.is_some() {
            return self.select(rows);
        }
        let offset = self.offset + (rows.start * self.row_bytes()) as u64;
        Self {
            shape: [&[rows.len()], &self.shape[1..]].concat(),
            offset,
            ..self.clone()
        }
    }

    /// One of the matrices in a tensor of three dimensions.
    pub(crate) fn matrix(&self, index: usize) -> Self {
        Self {
            shape: self.shape[1..].to_vec(),
            ..self.rows(index..index + 1)
        }
    }

    /// Fills `out` with whole rows.
    pub(crate) fn read(&self, first_row: usize, out: &mut [f32]) -> io::Result<()> {
        let result = match self.format {
            WeightFormat::F16 => self.read_halves::<f16>(first_row, out),
            WeightFormat::Bf16 => self.read_halves::<bf16>(first_row, out),
            WeightFormat::F32 => self.read_bytes(first_row, bytemuck::cast_slice_mut(out)),
            quantized => {
                let mut bytes = vec![0; quantized.bytes(out.len())];
                self.read_bytes(first_row, &mut bytes)
                    .map(|()| quantized.decode(&bytes, out, |value| value))
            }
        };
        result.map_err(|problem| self.blame(&problem))
    }

    pub(crate) fn values(&self) -> Result<Vec<f32>, ComputeError> {
        let mut values = vec![0.0; self.len()];
        self.read(0, &mut values)
            .map(|()| values)
            .map_err(ComputeError::Source)
    }

    /// All of it, as it is in the file.
    pub(crate) fn bytes(&self) -> Result<Vec<u8>, ComputeError> {
        let (mut bytes, len) = (Vec::new(), self.format.bytes(self.len()));
        bytes
            .try_reserve_exact(len)
            .map_err(|error| ComputeError::OutOfMemory {
                bytes: len,
                cause: error.into(),
            })?;
        bytes.resize(len, 0);
        self.read_bytes(0, &mut bytes)
            .map(|()| bytes)
            .map_err(|problem| ComputeError::Source(self.blame(&problem)))
    }

    /// Fills `out` with whole rows. The error completes a sentence about what was read.
    pub(crate) fn read_bytes(&self, first_row: usize, out: &mut [u8]) -> Result<(), String> {
        const { assert!(cfg!(target_endian = "little")) };
        let row_bytes = self.row_bytes();
        let read = |row: usize, out: &mut [u8]| {
            self.shard
                .file
                .read_exact_at(out, self.offset + (row * row_bytes) as u64)
        };
        let outcome = match &self.order {
            None => read(first_row, out),
            Some(order) => out
                .chunks_mut(row_bytes)
                .zip(first_row..)
                .try_for_each(|(out, row)| read(order[row], out)),
        };
        match outcome {
            Ok(()) if self.format.all_finite(out) => Ok(()),
            Ok(()) => Err("holds a NaN or an infinity, so the file is damaged".into()),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err("cannot be read: the file has been cut short".into())
            }
            Err(error) => Err(format!("cannot be read: {error}")),
        }
    }

    /// When its file was last written to. A rename or a deletion does not change this.
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        self.shard
            .file
            .metadata()
            .and_then(|status| status.modified())
            .ok()
    }

    /// Stops the kernel from reading ahead in its file. Like `announce` it is only advice, so it cannot fail.
    pub(crate) fn expect_scattered_reads(&self) {
        fadvise(&self.shard.file, 0, None, Advice::Random).ok();
    }

    /// Has the kernel start to read these rows of a matrix.
    pub(crate) fn announce(&self, rows: Range<usize>) {
        let [start, len] = [rows.start, rows.len()].map(|rows| (rows * self.row_bytes()) as u64);
        fadvise(
            &self.shard.file,
            self.offset + start,
            NonZeroU64::new(len),
            Advice::WillNeed,
        )
        .ok();
    }

    pub(crate) fn blame(&self, problem: &str) -> io::Error {
        io::Error::other(format!(
            "{}: {} {problem}",
            self.shard.path.display(),
            self.name
        ))
    }

    fn read_halves<T: bytemuck::Pod>(&self, first_row: usize, out: &mut [f32]) -> Result<(), String>
    where
        [T]: HalfFloatSliceExt,
    {
        let mut halves = vec![T::zeroed(); out.len()];
        self.read_bytes(first_row, bytemuck::cast_slice_mut(&mut halves))?;
        halves.convert_to_f32_slice(out);
        Ok(())
    }
}
