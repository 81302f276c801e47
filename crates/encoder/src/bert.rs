//! The BERT architecture: its tensors' names and its forward pass.

use std::path::Path;

use ndarray::{Array2, s};
use reflexd_checkpoint::Tensors;
use reflexd_compute::Cpu;

use crate::config::Config;
use crate::error::LoadError;
use crate::layers::{LayerNorm, Linear, Loader, TokenEmbedding, gelu, self_attention};

pub(crate) struct Bert {
    cpu: Cpu,
    config: Config,
    pub(crate) max_tokens: usize,
    word_embeddings: TokenEmbedding,
    position_embeddings: Array2<f32>,
    embeddings_norm: LayerNorm,
    layers: Vec<Layer>,
}

struct Layer {
    qkv: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    intermediate: Linear,
    output: Linear,
    output_norm: LayerNorm,
}

impl Bert {
    /// The model takes `max_tokens` at a time, or fewer if it has fewer positions.
    pub(crate) fn load(mut cpu: Cpu, folder: &Path, max_tokens: usize) -> Result<Self, LoadError> {
        let config = Config::read(folder)?;
        let max_tokens = max_tokens.min(config.max_position_embeddings);
        let mut loader = Loader {
            cpu: &mut cpu,
            tensors: Tensors::open(folder)?,
            max_tokens,
        };

        let position_embeddings = load_positions(&loader, &config)?;
        let word_embeddings = TokenEmbedding::load(
            &mut loader,
            "embeddings.word_embeddings",
            config.vocab_size,
            config.hidden_size,
        )?;
        let embeddings_norm = load_norm(&loader, &config, "embeddings")?;
        let mut layers = Vec::new();
        for index in 0..config.num_hidden_layers {
            layers.push(Layer::load(&mut loader, &config, index)?);
        }

        Ok(Self {
            cpu,
            config,
            max_tokens,
            word_embeddings,
            position_embeddings,
            embeddings_norm,
            layers,
        })
    }

    /// Returns each token's last hidden state. Returns `None` if there are no tokens or too many,
    /// or if one is not in the vocabulary.
    pub(crate) fn forward(&mut self, tokens: &[u32]) -> Option<Array2<f32>> {
        let is_known = |&token: &u32| (token as usize) < self.config.vocab_size;
        if tokens.is_empty() || tokens.len() > self.max_tokens || !tokens.iter().all(is_known) {
            return None;
        }

        let words = self.word_embeddings.forward(&mut self.cpu, tokens);
        let positions = self.position_embeddings.slice(s![..tokens.len(), ..]);
        let mut x = self.embeddings_norm.forward(words + positions);
        for layer in &mut self.layers {
            x = layer.forward(&mut self.cpu, x, self.config.num_attention_heads);
        }
        Some(x)
    }
}

impl Layer {
    fn load(loader: &mut Loader<'_>, config: &Config, index: usize) -> Result<Self, LoadError> {
        let hidden = config.hidden_size;
        let inner = config.intermediate_size;
        let name = |module: &str| format!("encoder.layer.{index}.{module}");
        let qkv = [
            name("attention.self.query"),
            name("attention.self.key"),
            name("attention.self.value"),
        ];
        let attention_output = [name("attention.output.dense")];
        Ok(Self {
            qkv: Linear::load(loader, &qkv, hidden, hidden)?,
            attention_output: Linear::load(loader, &attention_output, hidden, hidden)?,
            attention_norm: load_norm(loader, config, &name("attention.output"))?,
            intermediate: Linear::load(loader, &[name("intermediate.dense")], hidden, inner)?,
            output: Linear::load(loader, &[name("output.dense")], inner, hidden)?,
            output_norm: load_norm(loader, config, &name("output"))?,
        })
    }

    fn forward(&mut self, cpu: &mut Cpu, x: Array2<f32>, heads: usize) -> Array2<f32> {
        let qkv = self.qkv.forward(cpu, &x);
        let attended = self_attention(&qkv, heads);
        let attention_output = self.attention_output.forward(cpu, &attended);
        let x = self.attention_norm.forward(attention_output + x);

        let intermediate = self.intermediate.forward(cpu, &x).mapv_into(gelu);
        let output = self.output.forward(cpu, &intermediate);
        self.output_norm.forward(output + x)
    }
}

fn load_norm(loader: &Loader<'_>, config: &Config, parent: &str) -> Result<LayerNorm, LoadError> {
    let module = format!("{parent}.LayerNorm");
    LayerNorm::load(loader, &module, config.hidden_size, config.layer_norm_eps)
}

/// Every token is of the first token type, so that type's embedding is added to each position's
/// here, once.
fn load_positions(loader: &Loader<'_>, config: &Config) -> Result<Array2<f32>, LoadError> {
    let hidden = config.hidden_size;
    let positions = loader.values(
        "embeddings.position_embeddings.weight",
        &[config.max_position_embeddings, hidden],
    )?;
    let token_types = loader.values(
        "embeddings.token_type_embeddings.weight",
        &[config.type_vocab_size, hidden],
    )?;
    let sum =
        |(row, column): (usize, usize)| positions[row * hidden + column] + token_types[column];
    Ok(Array2::from_shape_fn((loader.max_tokens, hidden), sum))
}
