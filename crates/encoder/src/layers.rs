//! The operations of an encoder, and the loading of their weights. The large matrix products use
//! the CPU's kernels, and the little that is left is plain arithmetic.
//!
//! Activations are matrices with one row for each token.

use std::f32::consts::FRAC_1_SQRT_2;

use ndarray::{Array1, Array2, ArrayViewMut1, Axis, aview_mut1, aview1, s};
use reflexd_checkpoint::{Stacked, Tensors};
use reflexd_compute::{Backend, Cpu, Precision, WeightFormat};

use crate::error::LoadError;

type Matrix = <Cpu as Backend>::Matrix;
type Buffer = <Cpu as Backend>::Buffer;

pub(crate) struct Loader<'a> {
    pub(crate) cpu: &'a mut Cpu,
    pub(crate) tensors: Tensors,
    /// The layers' buffers get room for this many tokens.
    pub(crate) max_tokens: usize,
}

impl Loader<'_> {
    pub(crate) fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        Ok(self.tensors.get(name, shape)?.values()?)
    }

    /// Stacks the weights of several modules, which each have this shape, into one matrix.
    fn matrix(&mut self, modules: &[String], shape: [usize; 2]) -> Result<Matrix, LoadError> {
        let mut parts = Vec::new();
        for module in modules {
            parts.push(self.tensors.get(&format!("{module}.weight"), &shape)?);
        }
        // A short text takes as long as it takes to read the weights, and 16 bits halve that.
        Ok(self.cpu.load_matrix(&Stacked(parts), WeightFormat::F16)?)
    }

    fn buffer(&mut self, width: usize) -> Result<Buffer, LoadError> {
        Ok(self.cpu.buffer(self.max_tokens, width, Precision::Full)?)
    }
}

pub(crate) struct TokenEmbedding {
    weight: Matrix,
    width: usize,
    output: Buffer,
}

impl TokenEmbedding {
    pub(crate) fn load(
        loader: &mut Loader<'_>,
        module: &str,
        vocab_size: usize,
        width: usize,
    ) -> Result<Self, LoadError> {
        Ok(Self {
            weight: loader.matrix(&[module.to_owned()], [vocab_size, width])?,
            width,
            output: loader.buffer(width)?,
        })
    }

    pub(crate) fn forward(&mut self, cpu: &mut Cpu, tokens: &[u32]) -> Array2<f32> {
        cpu.embed(&self.weight, tokens, &mut self.output);
        to_array(&self.output, tokens.len(), self.width)
    }
}

pub(crate) struct Linear {
    weight: Matrix,
    bias: Vec<f32>,
    input: Buffer,
    output: Buffer,
}

impl Linear {
    /// Loads one or more modules with the same input as one layer, whose outputs are theirs side by
    /// side. `out_features` is the width of each.
    pub(crate) fn load(
        loader: &mut Loader<'_>,
        modules: &[String],
        in_features: usize,
        out_features: usize,
    ) -> Result<Self, LoadError> {
        let mut bias = Vec::new();
        for module in modules {
            bias.extend(loader.values(&format!("{module}.bias"), &[out_features])?);
        }
        Ok(Self {
            weight: loader.matrix(modules, [out_features, in_features])?,
            input: loader.buffer(in_features)?,
            output: loader.buffer(bias.len())?,
            bias,
        })
    }

    pub(crate) fn forward(&mut self, cpu: &mut Cpu, x: &Array2<f32>) -> Array2<f32> {
        cpu.write(&mut self.input, x.nrows(), |index, row| {
            aview_mut1(row).assign(&x.row(index));
        });
        cpu.matmul(
            &self.input,
            &self.weight,
            Some(&self.bias),
            &mut self.output,
        );
        to_array(&self.output, x.nrows(), self.bias.len())
    }
}

pub(crate) struct LayerNorm {
    weight: Array1<f32>,
    bias: Array1<f32>,
    epsilon: f32,
}

impl LayerNorm {
    pub(crate) fn load(
        loader: &Loader<'_>,
        module: &str,
        width: usize,
        epsilon: f32,
    ) -> Result<Self, LoadError> {
        let weight = loader.values(&format!("{module}.weight"), &[width])?;
        let bias = loader.values(&format!("{module}.bias"), &[width])?;
        Ok(Self {
            weight: weight.into(),
            bias: bias.into(),
            epsilon,
        })
    }

    pub(crate) fn forward(&self, mut x: Array2<f32>) -> Array2<f32> {
        let width = x.ncols() as f32;
        for mut row in x.outer_iter_mut() {
            let mean = row.sum() / width;
            row -= mean;
            let variance = row.dot(&row) / width;
            row /= (variance + self.epsilon).sqrt();
        }
        x * &self.weight + &self.bias
    }
}

/// Attention in which every token sees every other. A row of `qkv` holds a token's queries, then
/// its keys and then its values.
pub(crate) fn self_attention(qkv: &Array2<f32>, heads: usize) -> Array2<f32> {
    let width = qkv.ncols() / 3;
    let head_dim = width / heads;

    let mut output = Array2::zeros((qkv.nrows(), width));
    for (head, mut head_output) in output.axis_chunks_iter_mut(Axis(1), head_dim).enumerate() {
        let head_columns = |offset: usize| {
            let start = offset + head * head_dim;
            qkv.slice(s![.., start..start + head_dim])
        };
        let queries = head_columns(0);
        let keys = head_columns(width);
        let values = head_columns(2 * width);

        let mut scores = queries.dot(&keys.t()) / (head_dim as f32).sqrt();
        for row in scores.outer_iter_mut() {
            softmax(row);
        }
        head_output.assign(&scores.dot(&values));
    }
    output
}

fn softmax(mut scores: ArrayViewMut1<'_, f32>) {
    let max = scores.fold(f32::NEG_INFINITY, |max, &score| max.max(score));
    scores.mapv_inplace(|score| (score - max).exp());
    scores /= scores.sum();
}

/// The exact GELU, not its approximation by `tanh`.
pub(crate) fn gelu(x: f32) -> f32 {
    x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)) / 2.0
}

fn to_array(buffer: &Buffer, rows: usize, width: usize) -> Array2<f32> {
    let mut array = Array2::zeros((rows, width));
    for (index, mut row) in array.outer_iter_mut().enumerate() {
        row.assign(&aview1(buffer.row(index)));
    }
    array
}
