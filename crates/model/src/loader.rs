//! Moves named tensors onto a back end, fusing and quantizing them on the way.

use reflexd_compute::{Backend, Norm, PART_ROWS, Part, WeightFormat};

use crate::architectures::names::{DECIDING, LLAMA, MEMORY, OUTPUT_TABLE};
use crate::layers::Linear;
use crate::tensors::{Stacked, Tensor};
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
    /// The format in which to keep the matrix of this name, whose file has it as `own`.
    pub(crate) fn format(self, name: &str, own: WeightFormat) -> WeightFormat {
        match self {
            _ if own.is_quantized() || DECIDING.iter().any(|end| name.ends_with(end)) => own,
            // The token tables suffer most from four bits.
            Self::Q4_0
                if ![LLAMA.input_table, MEMORY.input_table, OUTPUT_TABLE].contains(&name) =>
            {
                WeightFormat::Q4_0
            }
            Self::Q4_0 | Self::Q8_0 => WeightFormat::Q8_0,
            Self::None => own,
        }
    }
}

/// A linear layer that is still in its file.
#[derive(Clone)]
pub(crate) struct Projection {
    weights: Tensor,
    bias: Option<Tensor>,
    format: WeightFormat,
}

impl Projection {
    /// Only these outputs, in this order.
    pub(crate) fn select(&self, outputs: &[usize]) -> Self {
        let select = |tensor: &Tensor| tensor.select(outputs.iter().copied());
        Self {
            weights: select(&self.weights),
            bias: self.bias.as_ref().map(select),
            format: self.format,
        }
    }
}

pub(crate) struct Loader<'a, B> {
    pub(crate) backend: &'a mut B,
    pub(crate) checkpoint: &'a Checkpoint,
    pub(crate) quantization: Quantization,
}

impl<B: Backend> Loader<'_, B> {
    pub(crate) fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        Ok(self.checkpoint.tensors.get(name, shape)?.values()?)
    }

    pub(crate) fn matrix(&mut self, name: &str, shape: [usize; 2]) -> Result<B::Matrix, LoadError> {
        let tensor = self.checkpoint.tensors.get(name, &shape)?;
        self.load_parts(vec![(
            self.quantization.format(name, tensor.format),
            Stacked(vec![tensor]),
        )])
    }

    pub(crate) fn load_parts(
        &mut self,
        parts: Vec<(WeightFormat, Stacked)>,
    ) -> Result<B::Matrix, LoadError> {
        let parts: Vec<Part<'_>> = parts
            .iter()
            .map(|(format, source)| Part {
                source,
                format: *format,
            })
            .collect();
        Ok(self.backend.load_parts(&parts)?)
    }

    pub(crate) fn projection(
        &self,
        prefix: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<Projection, LoadError> {
        let (tensors, [weights, bias]) = (
            &self.checkpoint.tensors,
            ["weight", "bias"].map(|end| format!("{prefix}.{end}")),
        );
        let bias = tensors
            .contains(&bias)
            .then(|| tensors.get(&bias, &[outputs]))
            .transpose()?;
        let tensor = tensors.get(&weights, &[outputs, inputs])?;
        Ok(Projection {
            format: self.quantization.format(&weights, tensor.format),
            weights: tensor,
            bias,
        })
    }

    /// Fuses the projections under `prefix`, each given with its number of outputs.
    pub(crate) fn linear(
        &mut self,
        prefix: &str,
        parts: &[(&str, usize)],
        inputs: usize,
    ) -> Result<Linear<B>, LoadError> {
        let projections = parts
            .iter()
            .map(|(part, len)| self.projection(&format!("{prefix}.{part}"), *len, inputs));
        self.fuse(&projections.collect::<Result<Vec<_>, _>>()?)
    }

    /// Neighbours of one format become one part of the matrix. Where parts would not line up, all is widened instead.
    pub(crate) fn fuse(&mut self, projections: &[Projection]) -> Result<Linear<B>, LoadError> {
        let stack =
            |run: &[Projection]| Stacked(run.iter().map(|each| each.weights.clone()).collect());
        let runs: Vec<&[Projection]> = projections.chunk_by(|a, b| a.format == b.format).collect();
        let lines_up = |run: &&[Projection]| {
            run.iter().map(|each| each.weights.shape[0]).sum::<usize>() % PART_ROWS == 0
        };
        let parts = match runs.iter().rev().skip(1).all(lines_up) {
            true => runs
                .into_iter()
                .map(|run| (run[0].format, stack(run)))
                .collect(),
            false => vec![(WeightFormat::F32, stack(projections))],
        };
        let mut bias = Vec::new();
        for Projection {
            weights, bias: own, ..
        } in projections
        {
            bias.extend(
                own.as_ref()
                    .map_or_else(|| Ok(vec![0.0; weights.shape[0]]), Tensor::values)?,
            );
        }
        let has_bias = projections.iter().any(|each| each.bias.is_some());
        Ok(Linear {
            weights: self.load_parts(parts)?,
            bias: has_bias
                .then(|| self.backend.load_vector(&bias))
                .transpose()?,
        })
    }

    pub(crate) fn gains(&self, prefix: &str, width: usize) -> Result<Vec<f32>, LoadError> {
        let offset = self.checkpoint.config.architecture.gain_offset();
        Ok(self
            .values(&format!("{prefix}.weight"), &[width])?
            .into_iter()
            .map(|gain| gain + offset)
            .collect())
    }

    pub(crate) fn norm(
        &mut self,
        prefix: &str,
        width: usize,
    ) -> Result<Norm<B::Vector>, LoadError> {
        self.norm_from(self.gains(prefix, width)?, 1.0)
    }

    pub(crate) fn norm_from(
        &mut self,
        mut gains: Vec<f32>,
        factor: f32,
    ) -> Result<Norm<B::Vector>, LoadError> {
        gains.iter_mut().for_each(|gain| *gain *= factor);
        Ok(Norm {
            gain: self.backend.load_vector(&gains)?,
            epsilon: self.checkpoint.config.norm_epsilon,
        })
    }
}
