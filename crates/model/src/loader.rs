//! Moves named tensors onto a back end, fusing and quantizing them on the way.

use std::io;

use reflexd_compute::{Backend, MatrixSource, Norm, WeightFormat};

use crate::architectures::names::{LLAMA, MEMORY, OUTPUT_TABLE};
use crate::layers::Linear;
use crate::tensors::Tensor;
use crate::{Checkpoint, LoadError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quantization {
    /// Keep the checkpoint's own type.
    #[default]
    None,
    Q8_0,
    Q4_0,
}

impl Quantization {
    /// The format of the matrix made of `parts`, the first of which is called `name`.
    pub(crate) fn format(self, name: &str, parts: &[&Tensor]) -> WeightFormat {
        match self {
            // The token tables suffer most from four bits.
            Self::Q4_0 if ![LLAMA.input_table, MEMORY.input_table, OUTPUT_TABLE].contains(&name) => WeightFormat::Q4_0,
            Self::Q4_0 | Self::Q8_0 => WeightFormat::Q8_0,
            Self::None if parts.iter().all(|part| part.float == parts[0].float) => parts[0].float.into(),
            Self::None => WeightFormat::F32,
        }
    }
}

/// Matrices of one width, one below the other.
pub(crate) struct Stacked<'a>(pub(crate) Vec<&'a Tensor>);

impl MatrixSource for Stacked<'_> {
    fn rows(&self) -> usize {
        self.0.iter().map(|part| part.shape[0]).sum()
    }

    fn columns(&self) -> usize {
        self.0[0].shape[1]
    }

    fn read(&self, mut first_row: usize, mut out: &mut [f32]) -> io::Result<()> {
        for part in &self.0 {
            let len = out.len().min(part.shape[0].saturating_sub(first_row) * self.columns());
            let (from_this_part, rest) = out.split_at_mut(len);
            part.read(first_row * self.columns(), from_this_part)?;
            (first_row, out) = (first_row.saturating_sub(part.shape[0]), rest);
        }
        Ok(())
    }
}

pub(crate) struct Loader<'a, B> {
    pub(crate) backend: &'a mut B,
    pub(crate) checkpoint: &'a Checkpoint,
    pub(crate) quantization: Quantization,
}

impl<B: Backend> Loader<'_, B> {
    /// Stacks tensors, each given with its number of rows.
    pub(crate) fn matrix(&mut self, parts: &[(String, usize)], columns: usize) -> Result<B::Matrix, LoadError> {
        let tensors = parts.iter().map(|(name, rows)| self.checkpoint.tensors.get(name, &[*rows, columns]));
        let source = Stacked(tensors.collect::<Result<_, _>>()?);
        Ok(self.backend.load_matrix(&source, self.quantization.format(&parts[0].0, &source.0))?)
    }

    /// Fuses the projections under `prefix`, each given with its number of outputs. They have biases if the first has.
    pub(crate) fn linear(
        &mut self,
        prefix: &str,
        parts: &[(&str, usize)],
        inputs: usize,
    ) -> Result<Linear<B>, LoadError> {
        let named =
            |kind: &str| parts.iter().map(|(part, len)| (format!("{prefix}.{part}.{kind}"), *len)).collect::<Vec<_>>();
        let biases = named("bias");
        let bias = self.checkpoint.tensors.contains(&biases[0].0).then(|| self.vector(&biases)).transpose()?;
        Ok(Linear { weights: self.matrix(&named("weight"), inputs)?, bias })
    }

    pub(crate) fn norm(&mut self, prefix: &str, width: usize) -> Result<Norm<B::Vector>, LoadError> {
        self.scaled_norm(prefix, width, 1.0)
    }

    pub(crate) fn scaled_norm(
        &mut self,
        prefix: &str,
        width: usize,
        factor: f32,
    ) -> Result<Norm<B::Vector>, LoadError> {
        let mut gain = self.checkpoint.tensors.get(&format!("{prefix}.weight"), &[width])?.values()?;
        gain.iter_mut().for_each(|gain| *gain *= factor);
        Ok(Norm { gain: self.backend.load_vector(&gain)?, epsilon: self.checkpoint.config.norm_epsilon })
    }

    fn vector(&mut self, parts: &[(String, usize)]) -> Result<B::Vector, LoadError> {
        let mut values = Vec::new();
        for (name, len) in parts {
            values.extend(self.checkpoint.tensors.get(name, &[*len])?.values()?);
        }
        Ok(self.backend.load_vector(&values)?)
    }
}
