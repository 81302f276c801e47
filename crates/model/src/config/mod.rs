//! `config.json`: which architecture a checkpoint is, and its dimensions.

mod gemma4;
mod llama;
mod memory;

use std::path::Path;

use reflexd_compute::{Heads, Values};
use serde::Deserialize;
use serde::de::IgnoredAny;

use self::llama::Variant;
use crate::{LoadError, files};

/// Far above any real model, and low enough that products of dimensions cannot overflow.
const MAX_WIDTH: usize = 1 << 24;
const MAX_COUNT: usize = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Architecture {
    /// With Mistral, Qwen2 and Qwen3.
    Llama,
    Memory {
        has_gate: bool,
    },
    Gemma4 {
        /// Of each layer's own embedding.
        layer_input: usize,
        logit_cap: Option<f32>,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub(crate) heads: Heads,
    pub(crate) values: Values<()>,
    /// The layer whose keys and values it attends to. All layers that share another's come last.
    pub(crate) cache: usize,
    /// An index into `rope_frequencies`.
    pub(crate) rope: usize,
    pub(crate) intermediate: usize,
}

#[derive(Debug)]
pub struct Config {
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub trained_context: usize,
    pub(crate) architecture: Architecture,
    pub(crate) layers: Vec<Layer>,
    pub(crate) hidden: usize,
    pub(crate) norm_epsilon: f32,
    /// Present if queries and keys are normalized.
    pub(crate) head_norm_epsilon: Option<f32>,
    pub(crate) rope_frequencies: Vec<Vec<f32>>,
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

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let path = &folder.join(files::CONFIG);
        let invalid = |problem: String| LoadError::file(path, problem);
        let identity: Identity = files::read_json(path)?;
        let llama = |variant| Ok(files::read_json::<llama::Fields>(path)?.resolve(variant, &files::read_json(path)?));
        let read = |model_type: &str| match model_type {
            "llama" => llama(Variant::Llama),
            "mistral" => llama(Variant::Mistral),
            "qwen2" => llama(Variant::Qwen2),
            "qwen3" => llama(Variant::Qwen3),
            "memory" => Ok(files::read_json::<memory::Fields>(path)?.resolve(&files::read_json(path)?)),
            "gemma4" => Ok(files::read_json::<gemma4::Nested>(path)?.text_config.resolve()),
            "gemma4_text" => Ok(files::read_json::<gemma4::Fields>(path)?.resolve()),
            other => Err(invalid(format!(
                "the architecture {other:?} is not supported; reflexd serves llama, mistral, qwen2, qwen3, gemma4 and memory"
            ))),
        };
        let model_type = identity.model_type.as_deref().ok_or_else(|| invalid("it has no `model_type`".into()))?;
        let config = read(model_type)?;
        identity.check().and(config).map_err(invalid)
    }

    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// The shapes of the layers that have keys and values of their own.
    pub fn cached_layers(&self) -> Vec<Heads> {
        self.layers.iter().filter(|layer| layer.values != Values::Shared).map(|layer| layer.heads).collect()
    }
}

impl Identity {
    fn check(&self) -> Result<(), String> {
        let generates_text = |class: &&String| class.ends_with("ForCausalLM") || *class == gemma4::MULTIMODAL_CLASS;
        if let Some(class) = self.architectures.iter().flatten().find(|class| !generates_text(class)) {
            return Err(format!("the architecture {class:?} is not supported, as it does not generate text"));
        }
        if self.quantization_config.is_some() {
            return Err(
                "checkpoints that are already quantized are not supported; serve the original with --quant".into()
            );
        }
        Ok(())
    }
}

fn bounded(name: &str, value: usize, max: usize) -> Result<usize, String> {
    if (1..=max).contains(&value) { Ok(value) } else { Err(format!("`{name}` cannot be {value}")) }
}

/// `query` and `kv` are not zero.
fn heads(query: usize, kv: usize, size: usize) -> Result<Heads, String> {
    let size = bounded("head_dim", size, MAX_COUNT)?;
    if !query.is_multiple_of(kv) || !size.is_multiple_of(2) {
        return Err(format!("{query} heads of size {size} cannot share {kv} key heads and be rotated in pairs"));
    }
    Ok(Heads { query, kv, size, window: None })
}

fn require_activation(given: Option<&str>, names: &[&str]) -> Result<(), String> {
    let other = given.filter(|name| !names.contains(name));
    other.map_or(Ok(()), |name| Err(format!("the activation {name:?} is not supported")))
}
