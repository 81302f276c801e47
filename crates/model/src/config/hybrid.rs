//! The configuration of Qwen3.5, with or without experts.

use reflexd_compute::Recurrence;
use serde::Deserialize;

use super::{
    Architecture, AttentionShape, Config, Layer, MAX_COUNT, MAX_WIDTH, Mixture, bounded, heads,
    require_activation,
};
use crate::rope::RopeConfig;

/// Far more than any model has, and few enough that a state's size cannot overflow.
const MAX_TAPS: usize = 16;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    LinearAttention,
}

/// Absent fields have the defaults of `transformers`.
#[derive(Deserialize)]
pub(super) struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
    full_attention_interval: Option<usize>,
    linear_num_key_heads: Option<usize>,
    linear_num_value_heads: Option<usize>,
    linear_key_head_dim: Option<usize>,
    linear_value_head_dim: Option<usize>,
    linear_conv_kernel_dim: Option<usize>,
    intermediate_size: Option<usize>,
    num_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<usize>,
    shared_expert_intermediate_size: Option<usize>,
    max_position_embeddings: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
}

impl Fields {
    pub(super) fn resolve(&self, has_experts: bool, rope: &RopeConfig) -> Result<Config, String> {
        require_activation(self.hidden_act.as_deref(), &["silu", "swish"])?;
        let query = bounded("num_attention_heads", self.num_attention_heads, MAX_COUNT)?;
        let kv = bounded("num_key_value_heads", self.num_key_value_heads, MAX_COUNT)?;
        let heads = heads(query, kv, self.head_dim.unwrap_or(256))?;
        let dense = || {
            bounded(
                "intermediate_size",
                self.intermediate_size.unwrap_or(12_288),
                MAX_WIDTH,
            )
        };
        let intermediate = (!has_experts).then(dense).transpose()?;
        let layer = |index| {
            let attends = self.layer_type(index)? == LayerType::FullAttention;
            Ok(Layer {
                attention: attends.then_some(AttentionShape::plain(heads, index)),
                intermediate,
            })
        };
        let layers = 0..bounded("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?;
        let layers: Vec<Layer> = layers.map(layer).collect::<Result<_, String>>()?;
        let (norm_epsilon, rope) = (self.rms_norm_eps.unwrap_or(1e-6), rope.parameters());
        let (rotation, turning) = rope.partial_rotation(heads.size, 0.25)?;
        Ok(Config {
            vocabulary: bounded("vocab_size", self.vocab_size, MAX_WIDTH)?,
            trained_context: rope.context(self.max_position_embeddings.unwrap_or(32_768))?,
            architecture: Architecture::Hybrid { is_folded: false },
            recurrence: layers
                .iter()
                .any(|layer| layer.attention.is_none())
                .then(|| self.recurrence())
                .transpose()?,
            experts: has_experts.then(|| self.mixture()).transpose()?,
            layers,
            hidden: bounded("hidden_size", self.hidden_size, MAX_WIDTH)?,
            norm_epsilon,
            head_norm_epsilon: Some(norm_epsilon),
            rotations: vec![rotation],
            turning: Some(turning),
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
        })
    }

    fn layer_type(&self, index: usize) -> Result<LayerType, String> {
        match &self.layer_types {
            Some(types) => types
                .get(index)
                .copied()
                .ok_or("`layer_types` is too short".into()),
            None if (index + 1).is_multiple_of(self.full_attention_interval.unwrap_or(4)) => {
                Ok(LayerType::FullAttention)
            }
            None => Ok(LayerType::LinearAttention),
        }
    }

    fn recurrence(&self) -> Result<Recurrence, String> {
        let count = |name, given: Option<usize>, default| {
            bounded(name, given.unwrap_or(default), MAX_COUNT)
        };
        let shape = Recurrence {
            key_heads: count("linear_num_key_heads", self.linear_num_key_heads, 16)?,
            value_heads: count("linear_num_value_heads", self.linear_num_value_heads, 32)?,
            key_size: count("linear_key_head_dim", self.linear_key_head_dim, 128)?,
            value_size: count("linear_value_head_dim", self.linear_value_head_dim, 128)?,
            taps: bounded(
                "linear_conv_kernel_dim",
                self.linear_conv_kernel_dim.unwrap_or(4),
                MAX_TAPS,
            )?,
            takes_turns: false,
        };
        match shape.value_heads.is_multiple_of(shape.key_heads) {
            true => Ok(shape),
            false => Err(format!(
                "{} value heads cannot share {} key heads",
                shape.value_heads, shape.key_heads
            )),
        }
    }

    fn mixture(&self) -> Result<Mixture, String> {
        let shared = self.shared_expert_intermediate_size.unwrap_or(512);
        let shared_width = Some(bounded(
            "shared_expert_intermediate_size",
            shared,
            MAX_WIDTH,
        )?);
        let (count, chosen) = (
            self.num_experts.unwrap_or(256),
            self.num_experts_per_tok.unwrap_or(8),
        );
        Ok(Mixture {
            shared_width,
            ..Mixture::new(count, chosen, self.moe_intermediate_size.unwrap_or(512))?
        })
    }
}
