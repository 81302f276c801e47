//! `config.json`: which architecture a checkpoint is, and its dimensions.

mod gemma4;
mod hybrid;
mod llama;
mod memory;
mod shapes;

use std::path::Path;

use reflexd_compute::Heads;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use self::llama::Variant;
pub use self::shapes::Config;
pub(crate) use self::shapes::{Architecture, AttentionShape, Layer, Mixture};
use crate::LoadError;
use crate::files::{self, from_json};

/// Far above any real model, and low enough that products of dimensions cannot overflow.
const MAX_WIDTH: usize = 1 << 24;
pub(crate) const MAX_COUNT: usize = 1 << 12;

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
        let path = folder.join(files::CONFIG);
        Self::parse(&files::read_json(&path)?).map_err(|problem| LoadError::file(&path, problem))
    }

    pub(crate) fn parse(whole: &Value) -> Result<Self, String> {
        let identity: Identity = from_json(whole)?;
        // As released, a model that also takes images or sound has its text model's fields one level down.
        let mut json = whole
            .get("text_config")
            .filter(|text| text.is_object())
            .unwrap_or(whole)
            .clone();
        if whole["rope_scaling"].is_object() {
            json["rope_scaling"] = whole["rope_scaling"].clone();
        }
        let json = &json;
        let llama = |variant| from_json::<llama::Fields>(json)?.resolve(variant, &from_json(json)?);
        let hybrid = |has_experts| {
            from_json::<hybrid::Fields>(json)?.resolve(has_experts, &from_json(json)?)
        };
        let gemma = |size| from_json::<gemma4::Fields>(json)?.resolve(size);
        let model_type = identity
            .model_type
            .as_deref()
            .ok_or("it has no `model_type`")?;
        let config = match model_type.strip_suffix("_text").unwrap_or(model_type) {
            "llama" => llama(Variant::Llama),
            "mistral" => llama(Variant::Mistral),
            "qwen2" => llama(Variant::Qwen2),
            "qwen3" => llama(Variant::Qwen3),
            "qwen3_moe" => llama(Variant::Qwen3Moe),
            "qwen3_5" => hybrid(false),
            "qwen3_5_moe" => hybrid(true),
            "gemma4" => gemma(gemma4::Family::Original),
            "gemma4_unified" => gemma(gemma4::Family::Unified),
            "memory" => from_json::<memory::Fields>(json)
                .and_then(|fields| fields.resolve(&from_json(json)?)),
            _ => {
                return Err(format!(
                    "the architecture {model_type:?} is not supported; reflexd serves llama, mistral, qwen2, qwen3, \
                     qwen3_moe, qwen3_5, qwen3_5_moe, gemma4, gemma4_unified and memory"
                ));
            }
        };
        let mut config = identity.check().and(config)?;
        config.tied_embeddings |= whole["tie_word_embeddings"] == true;
        Ok(config)
    }
}

impl Identity {
    fn check(&self) -> Result<(), String> {
        let generates_text = |class: &&String| {
            class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration")
        };
        if let Some(class) = self
            .architectures
            .iter()
            .flatten()
            .find(|class| !generates_text(class))
        {
            return Err(format!(
                "the architecture {class:?} is not supported, as it does not generate text"
            ));
        }
        if self.quantization_config.is_some() {
            return Err("safetensors that are already quantized are not supported; serve a GGUF file, or the original with --quant".into());
        }
        Ok(())
    }
}

fn bounded(name: &str, value: usize, max: usize) -> Result<usize, String> {
    if (1..=max).contains(&value) {
        Ok(value)
    } else {
        Err(format!("`{name}` cannot be {value}"))
    }
}

/// `query` and `kv` are not zero.
fn heads(query: usize, kv: usize, size: usize) -> Result<Heads, String> {
    let size = bounded("head_dim", size, MAX_COUNT)?;
    if !query.is_multiple_of(kv) || !size.is_multiple_of(2) {
        return Err(format!(
            "{query} heads of size {size} cannot share {kv} key heads and be rotated in pairs"
        ));
    }
    Ok(Heads {
        query,
        kv,
        size,
        window: None,
    })
}

fn require_activation(given: Option<&str>, names: &[&str]) -> Result<(), String> {
    let other = given.filter(|name| !names.contains(name));
    other.map_or(Ok(()), |name| {
        Err(format!("the activation {name:?} is not supported"))
    })
}
