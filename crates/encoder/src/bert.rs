//! The BERT architecture. Its large products use the CPU's kernels, and the little that is left is plain arithmetic.

use std::f32::consts::FRAC_1_SQRT_2;
use std::path::Path;

use ndarray::{Array1, Array2, Axis, s};
use reflexd_checkpoint::files::{CONFIG, read_json};
use reflexd_checkpoint::{FileError, Stacked, Tensors};
use reflexd_compute::{Backend, Cpu, Precision, WeightFormat};
use serde::Deserialize;
use serde_json::Value;

use crate::error::LoadError;

type Matrix = <Cpu as Backend>::Matrix;
type Buffer = <Cpu as Backend>::Buffer;

/// `[CLS]`, `[SEP]`, and some text.
const MIN_POSITIONS: usize = 8;

#[derive(Deserialize)]
pub(super) struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    layer_norm_eps: f32,
}

struct Linear {
    weights: Matrix,
    bias: Vec<f32>,
    input: Buffer,
    output: Buffer,
}

struct LayerNorm {
    gain: Array1<f32>,
    bias: Array1<f32>,
    epsilon: f32,
}

struct Layer {
    /// Queries, then keys, then values.
    qkv: Linear,
    attended: Linear,
    attention_norm: LayerNorm,
    up: Linear,
    down: Linear,
    output_norm: LayerNorm,
}

pub(super) struct Bert {
    cpu: Cpu,
    config: Config,
    pub(super) max_tokens: usize,
    words: Matrix,
    embedded: Buffer,
    /// With the embedding of the first token type added.
    positions: Array2<f32>,
    input_norm: LayerNorm,
    layers: Vec<Layer>,
}

struct Loader<'a> {
    cpu: &'a mut Cpu,
    tensors: Tensors,
    config: &'a Config,
    max_tokens: usize,
}

impl Config {
    pub(super) fn read(folder: &Path) -> Result<Self, FileError> {
        let path = folder.join(CONFIG);
        let json: Value = read_json(&path)?;
        let is_absolute = json
            .get("position_embedding_type")
            .is_none_or(|kind| kind == "absolute");
        if json["model_type"] != "bert" || json["hidden_act"] != "gelu" || !is_absolute {
            return Err(FileError::new(
                &path,
                "a sentence encoder must be a \"bert\", with gelu and absolute positions",
            ));
        }
        let config: Self = read_json(&path)?;
        let Self {
            vocab_size,
            hidden_size,
            intermediate_size,
            type_vocab_size,
            ..
        } = config;
        let is_sound = ![vocab_size, hidden_size, intermediate_size, type_vocab_size].contains(&0)
            && hidden_size.is_multiple_of(config.num_attention_heads)
            && config.max_position_embeddings >= MIN_POSITIONS;
        if is_sound {
            Ok(config)
        } else {
            Err(FileError::new(&path, "its sizes do not fit together"))
        }
    }
}

impl Loader<'_> {
    fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        Ok(self.tensors.get(name, shape)?.values()?)
    }

    /// Short texts are bound by the reading of the weights, which 16 bits halve.
    fn matrix(&mut self, names: &[String], shape: [usize; 2]) -> Result<Matrix, LoadError> {
        let parts = names
            .iter()
            .map(|name| self.tensors.get(&format!("{name}.weight"), &shape));
        Ok(self.cpu.load_matrix(
            &Stacked(parts.collect::<Result<_, _>>()?),
            WeightFormat::F16,
        )?)
    }

    fn linear(
        &mut self,
        names: &[String],
        outputs: usize,
        inputs: usize,
    ) -> Result<Linear, LoadError> {
        let biases = names
            .iter()
            .map(|name| self.values(&format!("{name}.bias"), &[outputs]));
        let bias = biases.collect::<Result<Vec<_>, _>>()?.concat();
        Ok(Linear {
            weights: self.matrix(names, [outputs, inputs])?,
            input: self.cpu.buffer(self.max_tokens, inputs, Precision::Full)?,
            output: self
                .cpu
                .buffer(self.max_tokens, bias.len(), Precision::Full)?,
            bias,
        })
    }

    fn norm(&self, prefix: &str) -> Result<LayerNorm, LoadError> {
        let part = |name| {
            self.values(
                &format!("{prefix}.LayerNorm.{name}"),
                &[self.config.hidden_size],
            )
            .map(Array1::from)
        };
        Ok(LayerNorm {
            gain: part("weight")?,
            bias: part("bias")?,
            epsilon: self.config.layer_norm_eps,
        })
    }

    fn layer(&mut self, index: usize) -> Result<Layer, LoadError> {
        let (hidden, inner) = (self.config.hidden_size, self.config.intermediate_size);
        let name = |part: &str| format!("encoder.layer.{index}.{part}");
        Ok(Layer {
            qkv: self.linear(
                &["query", "key", "value"].map(|part| name(&format!("attention.self.{part}"))),
                hidden,
                hidden,
            )?,
            attended: self.linear(&[name("attention.output.dense")], hidden, hidden)?,
            attention_norm: self.norm(&name("attention.output"))?,
            up: self.linear(&[name("intermediate.dense")], inner, hidden)?,
            down: self.linear(&[name("output.dense")], hidden, inner)?,
            output_norm: self.norm(&name("output"))?,
        })
    }
}

fn array(buffer: &Buffer, rows: usize, width: usize) -> Array2<f32> {
    let mut array = Array2::zeros((rows, width));
    array
        .outer_iter_mut()
        .enumerate()
        .for_each(|(index, mut row)| row.assign(&ndarray::aview1(buffer.row(index))));
    array
}

impl Linear {
    fn apply(&mut self, cpu: &mut Cpu, x: &Array2<f32>) -> Array2<f32> {
        cpu.write(&mut self.input, x.nrows(), |index, row| {
            ndarray::aview_mut1(row).assign(&x.row(index))
        });
        cpu.matmul(
            &self.input,
            &self.weights,
            Some(&self.bias),
            &mut self.output,
        );
        array(&self.output, x.nrows(), self.bias.len())
    }
}

impl LayerNorm {
    fn apply(&self, mut x: Array2<f32>) -> Array2<f32> {
        for mut row in x.outer_iter_mut() {
            row -= row.sum() / row.len() as f32;
            row /= (row.dot(&row) / row.len() as f32 + self.epsilon).sqrt();
        }
        x * &self.gain + &self.bias
    }
}

/// Every token sees every other.
fn attend(qkv: &Array2<f32>, heads: usize) -> Array2<f32> {
    let width = qkv.ncols() / 3;
    let (size, mut out) = (width / heads, Array2::zeros((qkv.nrows(), width)));
    for (head, mut own) in out.axis_chunks_iter_mut(Axis(1), size).enumerate() {
        let [queries, keys, values] = [0, 1, 2]
            .map(|part| part * width + head * size)
            .map(|at| qkv.slice(s![.., at..at + size]));
        let mut scores = queries.dot(&keys.t()) / (size as f32).sqrt();
        for mut row in scores.outer_iter_mut() {
            let top = row.fold(f32::NEG_INFINITY, |top, &score| top.max(score));
            row.mapv_inplace(|score| (score - top).exp());
            row /= row.sum();
        }
        own.assign(&scores.dot(&values));
    }
    out
}

impl Bert {
    pub(super) fn load(mut cpu: Cpu, folder: &Path, max_tokens: usize) -> Result<Self, LoadError> {
        let config = Config::read(folder)?;
        let (hidden, max_tokens) = (
            config.hidden_size,
            max_tokens.min(config.max_position_embeddings),
        );
        let mut loader = Loader {
            cpu: &mut cpu,
            tensors: Tensors::open(folder)?,
            config: &config,
            max_tokens,
        };
        let table = |name, rows| {
            loader.values(
                &format!("embeddings.{name}_embeddings.weight"),
                &[rows, hidden],
            )
        };
        let (positions, types) = (
            table("position", config.max_position_embeddings)?,
            table("token_type", config.type_vocab_size)?,
        );
        Ok(Self {
            positions: Array2::from_shape_fn((max_tokens, hidden), |(row, column)| {
                positions[row * hidden + column] + types[column]
            }),
            words: loader.matrix(
                &["embeddings.word_embeddings".into()],
                [config.vocab_size, hidden],
            )?,
            input_norm: loader.norm("embeddings")?,
            layers: (0..config.num_hidden_layers)
                .map(|index| loader.layer(index))
                .collect::<Result<_, _>>()?,
            embedded: cpu.buffer(max_tokens, hidden, Precision::Full)?,
            cpu,
            config,
            max_tokens,
        })
    }

    /// Each token's final state. `None` for tokens that are too many, none, or not in the vocabulary.
    pub(super) fn forward(&mut self, tokens: &[u32]) -> Option<Array2<f32>> {
        let (cpu, count) = (&mut self.cpu, tokens.len());
        if !(1..=self.max_tokens).contains(&count)
            || tokens
                .iter()
                .any(|&token| token as usize >= self.config.vocab_size)
        {
            return None;
        }
        cpu.embed(&self.words, tokens, &mut self.embedded);
        let words = array(&self.embedded, count, self.config.hidden_size);
        let mut x = self
            .input_norm
            .apply(words + self.positions.slice(s![..count, ..]));
        for layer in &mut self.layers {
            let attended = attend(&layer.qkv.apply(cpu, &x), self.config.num_attention_heads);
            x = layer
                .attention_norm
                .apply(layer.attended.apply(cpu, &attended) + x);
            let inner = layer
                .up
                .apply(cpu, &x)
                .mapv_into(|z| z * (1.0 + libm::erff(z * FRAC_1_SQRT_2)) / 2.0);
            x = layer.output_norm.apply(layer.down.apply(cpu, &inner) + x);
        }
        Some(x)
    }
}
