//! Writes a safetensors file one tensor at a time, so that only one has to be in memory.
//!
//! The file starts with the length of its header, and then the header, which lists every tensor.
//! Those two are written last, into room that was left for them.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

use half::bf16;
use reflexd_checkpoint::FileError;
use reflexd_compute::WeightFormat;
use serde_json::{Map, Value, json};

const HEADER_BYTES_PER_TENSOR: usize = 256;

pub(crate) struct Writer<'a> {
    path: &'a Path,
    file: File,
    header: Map<String, Value>,
    /// The room that was left for the header.
    header_bytes: usize,
    data_bytes: usize,
}

impl<'a> Writer<'a> {
    pub(crate) fn create(path: &'a Path, max_tensors: usize) -> Result<Self, FileError> {
        let header_bytes = max_tensors * HEADER_BYTES_PER_TENSOR;
        let data_start = size_of::<u64>() + header_bytes;
        let mut file = File::create(path).map_err(|error| FileError::new(path, error))?;
        file.seek(SeekFrom::Start(data_start as u64))
            .map_err(|error| FileError::new(path, error))?;

        let mut header = Map::new();
        header.insert("__metadata__".into(), json!({"format": "pt"}));
        Ok(Self {
            path,
            file,
            header,
            header_bytes,
            data_bytes: 0,
        })
    }

    pub(crate) fn add_bytes(
        &mut self,
        name: String,
        format: WeightFormat,
        shape: &[usize],
        bytes: &[u8],
    ) -> Result<(), FileError> {
        let dtype = match format {
            WeightFormat::F32 => "F32",
            WeightFormat::F16 => "F16",
            WeightFormat::Bf16 => "BF16",
            _ => {
                let problem = format!("{name} is quantized, which safetensors cannot hold");
                return Err(FileError::new(self.path, problem));
            }
        };
        let start = self.data_bytes;
        let end = start + bytes.len();
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        self.header.insert(name, entry);
        self.data_bytes = end;

        self.file
            .write_all(bytes)
            .map_err(|error| FileError::new(self.path, error))
    }

    /// Stores the values as bf16 if that is `preferred`, and otherwise as f32. It never uses f16,
    /// in which the values that a conversion makes would underflow.
    pub(crate) fn add_values(
        &mut self,
        name: String,
        preferred: WeightFormat,
        shape: &[usize],
        values: &[f32],
    ) -> Result<(), FileError> {
        if preferred == WeightFormat::Bf16 {
            let rounded: Vec<bf16> = values.iter().copied().map(bf16::from_f32).collect();
            self.add_bytes(name, preferred, shape, bytemuck::cast_slice(&rounded))
        } else {
            self.add_bytes(name, WeightFormat::F32, shape, bytemuck::cast_slice(values))
        }
    }

    pub(crate) fn finish(self) -> Result<(), FileError> {
        let path = self.path;
        self.write_header()
            .map_err(|error| FileError::new(path, error))
    }

    fn write_header(mut self) -> io::Result<()> {
        let mut header = Value::Object(self.header).to_string().into_bytes();
        if header.len() > self.header_bytes {
            return Err(io::Error::other("the tensors' names are too long"));
        }
        header.resize(self.header_bytes, b' ');

        self.file.rewind()?;
        self.file.write_all(&(header.len() as u64).to_le_bytes())?;
        self.file.write_all(&header)?;
        self.file.sync_all()
    }
}
