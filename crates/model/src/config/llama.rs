//! The configuration of Llama and its close relatives.

use reflexd_compute::{Heads, Values};
use serde::{Deserialize, Deserializer};

use super::{Architecture, Config, Layer, LayerType, MAX_COUNT, MAX_WIDTH, bounded, heads, require_activation};
use crate::rope::RopeConfig;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// Absent fields have the defaults of `transformers`, except that every head then has keys of its own.
#[derive(Deserialize)]
pub(super) struct Fields {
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

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<usize>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl Fields {
    pub(super) fn resolve(&self, variant: Variant, rope: &RopeConfig) -> Result<Config, String> {
        require_activation(self.hidden_act.as_deref(), &["silu", "swish"])?;
        let hidden = bounded("hidden_size", self.hidden_size, MAX_WIDTH)?;
        let query = bounded("num_attention_heads", self.num_attention_heads, MAX_COUNT)?;
        let kv = bounded("num_key_value_heads", self.num_key_value_heads.unwrap_or(query), MAX_COUNT)?;
        let default_size = if variant == Variant::Qwen3 { 128 } else { hidden / query };
        let heads = heads(query, kv, self.head_dim.unwrap_or(default_size))?;
        let intermediate = bounded("intermediate_size", self.intermediate_size, MAX_WIDTH)?;
        let layer = |index| {
            let heads = Heads { window: self.window(variant, index)?, ..heads };
            Ok(Layer { heads, values: Values::Projected, cache: index, rope: 0, intermediate })
        };
        let norm_epsilon = self.rms_norm_eps.unwrap_or(1e-6);
        let layers = 0..bounded("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?;
        let trained_context = self.max_position_embeddings.unwrap_or(match variant {
            Variant::Llama => 2048,
            Variant::Mistral => 131_072,
            Variant::Qwen2 | Variant::Qwen3 => 32_768,
        });
        Ok(Config {
            vocabulary: bounded("vocab_size", self.vocab_size, MAX_WIDTH)?,
            trained_context: bounded("max_position_embeddings", trained_context, usize::MAX)?,
            layers: layers.map(layer).collect::<Result<_, String>>()?,
            architecture: Architecture::Llama,
            hidden,
            norm_epsilon,
            head_norm_epsilon: (variant == Variant::Qwen3).then_some(norm_epsilon),
            rope_frequencies: vec![rope.frequencies(heads.size)?],
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
        })
    }

    fn window(&self, variant: Variant, layer: usize) -> Result<Option<usize>, String> {
        let slides = match (variant, &self.layer_types) {
            (Variant::Llama, _) => false,
            (Variant::Mistral, None) => true,
            (Variant::Qwen2 | Variant::Qwen3, _) if self.use_sliding_window != Some(true) => false,
            (_, None) => layer >= self.max_window_layers.unwrap_or(28),
            (_, Some(types)) => *types.get(layer).ok_or("`layer_types` is too short")? == LayerType::SlidingAttention,
        };
        let window = self.sliding_window.unwrap_or(Some(4096)).filter(|_| slides);
        window.map(|window| bounded("sliding_window", window, usize::MAX)).transpose()
    }
}
