//! `config.json`: which architecture a checkpoint is, and its dimensions.

use std::path::Path;

use reflexd_compute::Heads;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use crate::rope::RopeConfig;
use crate::{LoadError, files};

/// Far above any real model, and low enough that products of dimensions cannot overflow.
const MAX_WIDTH: usize = 1 << 24;
const MAX_COUNT: usize = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Architecture {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

#[derive(Debug)]
pub struct Config {
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub trained_context: usize,
    pub layers: Vec<Heads>,
    pub(crate) architecture: Architecture,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) norm_epsilon: f32,
    pub(crate) rope_frequencies: Vec<f32>,
    pub(crate) tied_embeddings: bool,
}

/// Read before the rest, whose fields an unsupported model may lack.
#[derive(Deserialize)]
struct Identity {
    model_type: Option<String>,
    #[serde(default)]
    architectures: Option<Vec<String>>,
    quantization_config: Option<IgnoredAny>,
}

/// Absent fields have the defaults of `transformers`, except that every head then has keys of its own.
#[derive(Deserialize)]
struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    /// Absent means the default window, and null means none.
    #[serde(default, deserialize_with = "present")]
    sliding_window: Option<Option<usize>>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<usize>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let path = folder.join(files::CONFIG);
        let invalid = |problem: String| LoadError::file(&path, problem);
        let architecture = files::read_json::<Identity>(&path)?.architecture().map_err(invalid)?;
        files::read_json::<Fields>(&path)?.resolve(architecture, &files::read_json(&path)?).map_err(invalid)
    }
}

impl Identity {
    fn architecture(&self) -> Result<Architecture, String> {
        let architecture = match self.model_type.as_deref().ok_or("it has no `model_type`")? {
            "llama" => Architecture::Llama,
            "mistral" => Architecture::Mistral,
            "qwen2" => Architecture::Qwen2,
            "qwen3" => Architecture::Qwen3,
            other => {
                return Err(format!(
                    "the architecture {other:?} is not supported; reflexd serves llama, mistral, qwen2 and qwen3"
                ));
            }
        };
        if let Some(class) = self.architectures.iter().flatten().find(|class| !class.ends_with("ForCausalLM")) {
            return Err(format!("the architecture {class:?} is not supported, as it does not generate text"));
        }
        if self.quantization_config.is_some() {
            return Err(
                "checkpoints that are already quantized are not supported; serve the original with --quant".into()
            );
        }
        Ok(architecture)
    }
}

impl Fields {
    fn resolve(&self, architecture: Architecture, rope: &RopeConfig) -> Result<Config, String> {
        if let Some(activation) = self.hidden_act.as_deref().filter(|name| !matches!(*name, "silu" | "swish")) {
            return Err(format!("the activation {activation:?} is not supported"));
        }
        let hidden = bounded("hidden_size", self.hidden_size, MAX_WIDTH)?;
        let query = bounded("num_attention_heads", self.num_attention_heads, MAX_COUNT)?;
        let kv = bounded("num_key_value_heads", self.num_key_value_heads.unwrap_or(query), MAX_COUNT)?;
        let default_size = if architecture == Architecture::Qwen3 { 128 } else { hidden / query };
        let size = bounded("head_dim", self.head_dim.unwrap_or(default_size), MAX_COUNT)?;
        if !query.is_multiple_of(kv) || !size.is_multiple_of(2) {
            return Err(format!("{query} heads of size {size} cannot share {kv} key heads and be rotated in pairs"));
        }
        let layer = |index| Ok(Heads { query, kv, size, window: self.window(architecture, index)? });
        let layers = 0..bounded("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?;
        let trained_context = self.max_position_embeddings.unwrap_or(match architecture {
            Architecture::Llama => 2048,
            Architecture::Mistral => 131_072,
            Architecture::Qwen2 | Architecture::Qwen3 => 32_768,
        });
        Ok(Config {
            vocabulary: bounded("vocab_size", self.vocab_size, MAX_WIDTH)?,
            trained_context: bounded("max_position_embeddings", trained_context, usize::MAX)?,
            layers: layers.map(layer).collect::<Result<_, String>>()?,
            architecture,
            hidden,
            intermediate: bounded("intermediate_size", self.intermediate_size, MAX_WIDTH)?,
            norm_epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            rope_frequencies: rope.frequencies(size)?,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
        })
    }

    fn window(&self, architecture: Architecture, layer: usize) -> Result<Option<usize>, String> {
        let slides = match (architecture, &self.layer_types) {
            (Architecture::Llama, _) => false,
            (Architecture::Mistral, None) => true,
            (Architecture::Qwen2 | Architecture::Qwen3, _) if self.use_sliding_window != Some(true) => false,
            (_, None) => layer >= self.max_window_layers.unwrap_or(28),
            (_, Some(types)) => *types.get(layer).ok_or("`layer_types` is too short")? == LayerType::SlidingAttention,
        };
        let window = self.sliding_window.unwrap_or(Some(4096)).filter(|_| slides);
        window.map(|window| bounded("sliding_window", window, usize::MAX)).transpose()
    }
}

fn bounded(name: &str, value: usize, max: usize) -> Result<usize, String> {
    if (1..=max).contains(&value) { Ok(value) } else { Err(format!("`{name}` cannot be {value}")) }
}
