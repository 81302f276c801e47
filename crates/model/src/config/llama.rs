//! The configuration of Llama and its close relatives.

use reflexd_compute::Heads;
use serde::{Deserialize, Deserializer};

use super::{
    Architecture, AttentionShape, Config, Layer, LayerType, MAX_COUNT, MAX_WIDTH, Mixture, bounded,
    heads, require_activation,
};
use crate::rope::RopeConfig;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
}

/// Absent fields have the defaults of `transformers`, except that every head then has keys of its own.
#[derive(Deserialize)]
pub(super) struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: Option<usize>,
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
    num_experts: Option<usize>,
    /// `transformers` 5 writes this in place of `num_experts`.
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    norm_topk_prob: Option<bool>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<usize>>, D::Error> {
    Option::deserialize(deserializer).map(Some)
}

impl Fields {
    pub(super) fn resolve(&self, variant: Variant, rope: &RopeConfig) -> Result<Config, String> {
        require_activation(self.hidden_act.as_deref(), &["silu", "swish"])?;
        let hidden = bounded("hidden_size", self.hidden_size, MAX_WIDTH)?;
        let query = bounded("num_attention_heads", self.num_attention_heads, MAX_COUNT)?;
        let kv = bounded(
            "num_key_value_heads",
            self.num_key_value_heads.unwrap_or(query),
            MAX_COUNT,
        )?;
        let default_size = if variant == Variant::Qwen3 {
            128
        } else {
            hidden / query
        };
        let heads = heads(query, kv, self.head_dim.unwrap_or(default_size))?;
        let experts = (variant == Variant::Qwen3Moe)
            .then(|| self.mixture())
            .transpose()?;
        let dense = || {
            bounded(
                "intermediate_size",
                self.intermediate_size
                    .ok_or("missing field `intermediate_size`")?,
                MAX_WIDTH,
            )
        };
        let layer = |index| {
            let heads = Heads {
                window: self.window(variant, index)?,
                ..heads
            };
            let intermediate = experts.is_none().then(dense).transpose()?;
            Ok(Layer {
                attention: Some(AttentionShape::plain(heads, index)),
                intermediate,
            })
        };
        let norm_epsilon = self.rms_norm_eps.unwrap_or(1e-6);
        let layers = 0..bounded("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?;
        let trained_context = self.max_position_embeddings.unwrap_or(match variant {
            Variant::Llama => 2048,
            Variant::Mistral => 131_072,
            Variant::Qwen2 | Variant::Qwen3 | Variant::Qwen3Moe => 32_768,
        });
        Ok(Config {
            vocabulary: bounded("vocab_size", self.vocab_size, MAX_WIDTH)?,
            trained_context: rope.parameters().context(trained_context)?,
            layers: layers.map(layer).collect::<Result<_, String>>()?,
            architecture: Architecture::Llama,
            recurrence: None,
            experts,
            hidden,
            norm_epsilon,
            head_norm_epsilon: matches!(variant, Variant::Qwen3 | Variant::Qwen3Moe)
                .then_some(norm_epsilon),
            rotations: vec![rope.parameters().rotation(heads.size)?],
            turning: None,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
        })
    }

    fn mixture(&self) -> Result<Mixture, String> {
        let (count, chosen) = (
            self.num_experts.or(self.num_local_experts),
            self.num_experts_per_tok,
        );
        let mixture = Mixture::new(
            count.unwrap_or(128),
            chosen.unwrap_or(8),
            self.moe_intermediate_size.unwrap_or(768),
        )?;
        Ok(Mixture {
            normalizes: self.norm_topk_prob == Some(true),
            ..mixture
        })
    }

    fn window(&self, variant: Variant, layer: usize) -> Result<Option<usize>, String> {
        let slides = match (variant, &self.layer_types) {
            (Variant::Llama, _) => false,
            (Variant::Mistral, None) => true,
            (Variant::Qwen3Moe, _) => self.use_sliding_window == Some(true),
            (Variant::Qwen2 | Variant::Qwen3, _) if self.use_sliding_window != Some(true) => false,
            (_, None) => layer >= self.max_window_layers.unwrap_or(28),
            (_, Some(types)) => {
                *types.get(layer).ok_or("`layer_types` is too short")?
                    == LayerType::SlidingAttention
            }
        };
        let window = self.sliding_window.unwrap_or(Some(4096)).filter(|_| slides);
        window
            .map(|window| bounded("sliding_window", window, usize::MAX))
            .transpose()
    }
}
