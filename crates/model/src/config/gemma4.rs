//! The configuration of Gemma 4's text model.

use std::collections::HashMap;

use reflexd_compute::{Heads, Values};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::LayerType::{self, FullAttention, SlidingAttention};
use super::{
    Architecture, AttentionShape, Config, Layer, MAX_COUNT, MAX_WIDTH, Mixture, bounded, heads,
    require_activation,
};
use crate::rope::Parameters;

/// Without `layer_types`, one layer in so many sees the whole context.
const FULL_ATTENTION_PERIOD: usize = 6;

/// Their text models differ only in their defaults.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Original,
    Unified,
}

/// Absent fields have the defaults of `transformers`.
#[derive(Deserialize)]
pub(super) struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    global_head_dim: Option<usize>,
    num_global_key_value_heads: Option<usize>,
    /// By a layer's number, which may have leading zeros. It takes the place of the two before it.
    per_layer_config: Option<HashMap<String, Overrides>>,
    layer_types: Option<Vec<LayerType>>,
    sliding_window: Option<usize>,
    num_kv_shared_layers: Option<usize>,
    use_double_wide_mlp: Option<bool>,
    hidden_size_per_layer_input: Option<usize>,
    vocab_size_per_layer_input: Option<usize>,
    rope_parameters: Option<Ropes>,
    rope_scaling: Option<IgnoredAny>,
    max_position_embeddings: Option<usize>,
    hidden_activation: Option<String>,
    rms_norm_eps: Option<f32>,
    final_logit_softcapping: Option<f32>,
    tie_word_embeddings: Option<bool>,
    enable_moe_block: Option<bool>,
    num_experts: Option<usize>,
    top_k_experts: Option<usize>,
    moe_intermediate_size: Option<usize>,
    attention_k_eq_v: Option<bool>,
    use_bidirectional_attention: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Overrides {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

#[derive(Deserialize)]
struct Ropes {
    sliding_attention: Parameters,
    full_attention: Parameters,
}

impl Fields {
    pub(super) fn resolve(&self, family: Family) -> Result<Config, String> {
        self.refuse_other_variants()?;
        let (window, layer_input, context) = if family == Family::Original {
            (512, 256, 131_072)
        } else {
            (1024, 0, 262_144)
        };
        let count = bounded("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?;
        let types = (0..count)
            .map(|index| self.layer_type(index))
            .collect::<Result<Vec<_>, _>>()?;
        let first_sharing = count.saturating_sub(self.num_kv_shared_layers.unwrap_or(0));
        let intermediate = bounded("intermediate_size", self.intermediate_size, MAX_WIDTH)?;
        let (mut layers, mut rotations) = (Vec::new(), Vec::new());
        for (index, &kind) in types.iter().enumerate() {
            let heads = self.heads(index, kind, window)?;
            let rotation = self.rope(kind).rotation(heads.size)?;
            let rope = rotations
                .iter()
                .position(|known| *known == rotation)
                .unwrap_or_else(|| {
                    rotations.push(rotation);
                    rotations.len() - 1
                });
            let values_are_keys = self.attention_k_eq_v == Some(true) && kind == FullAttention;
            let mut shape = AttentionShape {
                rope,
                values_are_keys,
                ..AttentionShape::plain(heads, index)
            };
            if index >= first_sharing {
                let source = types[..first_sharing]
                    .iter()
                    .rposition(|&other| other == kind);
                let source = source.filter(|&source| self.heads(source, kind, window) == Ok(heads));
                shape.cache = source.ok_or(format!(
                    "layer {index} shares keys, and no earlier one is of its kind"
                ))?;
                shape.values = Values::Shared;
            }
            let is_double = index >= first_sharing && self.use_double_wide_mlp == Some(true);
            layers.push(Layer {
                attention: Some(shape),
                intermediate: Some(intermediate << usize::from(is_double)),
            });
        }
        let layer_input = Some(self.hidden_size_per_layer_input.unwrap_or(layer_input))
            .filter(|&width| width > 0);
        if layer_input.is_some()
            && self
                .vocab_size_per_layer_input
                .is_some_and(|rows| rows != self.vocab_size)
        {
            return Err("a second vocabulary size is not supported".into());
        }
        let mixture = || {
            let [count, chosen, width] = [
                self.num_experts,
                self.top_k_experts,
                self.moe_intermediate_size,
            ];
            Mixture::new(count.unwrap_or(0), chosen.unwrap_or(0), width.unwrap_or(0))
        };
        let norm_epsilon = self.rms_norm_eps.unwrap_or(1e-6);
        Ok(Config {
            vocabulary: bounded("vocab_size", self.vocab_size, MAX_WIDTH)?,
            trained_context: self
                .rope(FullAttention)
                .context(self.max_position_embeddings.unwrap_or(context))?,
            architecture: Architecture::Gemma4 {
                layer_input: layer_input
                    .map(|width| bounded("hidden_size_per_layer_input", width, MAX_COUNT))
                    .transpose()?,
                logit_cap: self.final_logit_softcapping,
            },
            layers,
            recurrence: None,
            experts: (self.enable_moe_block == Some(true))
                .then(mixture)
                .transpose()?,
            hidden: bounded("hidden_size", self.hidden_size, MAX_WIDTH)?,
            norm_epsilon,
            head_norm_epsilon: Some(norm_epsilon),
            rotations,
            turning: None,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(true),
        })
    }

    fn refuse_other_variants(&self) -> Result<(), String> {
        require_activation(self.hidden_activation.as_deref(), &["gelu_pytorch_tanh"])?;
        if self.use_bidirectional_attention.as_deref() == Some("all") {
            Err("`use_bidirectional_attention` is not supported".into())
        } else if self.rope_scaling.is_some() {
            Err("`rope_scaling` is not supported for Gemma 4".into())
        } else if self
            .final_logit_softcapping
            .is_some_and(|cap| !cap.is_normal())
        {
            Err("this `final_logit_softcapping` is not supported".into())
        } else {
            Ok(())
        }
    }

    fn layer_type(&self, index: usize) -> Result<LayerType, String> {
        match &self.layer_types {
            // `transformers` insists on that.
            _ if index + 1 == self.num_hidden_layers => Ok(FullAttention),
            Some(types) => types
                .get(index)
                .copied()
                .ok_or("`layer_types` is too short".into()),
            None if (index + 1).is_multiple_of(FULL_ATTENTION_PERIOD) => Ok(FullAttention),
            None => Ok(SlidingAttention),
        }
    }

    fn heads(&self, index: usize, kind: LayerType, window: usize) -> Result<Heads, String> {
        let own = match &self.per_layer_config {
            Some(layers) => layers
                .iter()
                .find(|(number, _)| number.parse() == Ok(index))
                .map(|(_, &own)| own),
            None => (kind == FullAttention).then(|| Overrides {
                head_dim: self.global_head_dim.or(Some(512)),
                num_key_value_heads: self
                    .num_global_key_value_heads
                    .filter(|_| self.attention_k_eq_v == Some(true)),
            }),
        };
        let Overrides {
            head_dim,
            num_key_value_heads,
        } = own.unwrap_or_default();
        let query = bounded("num_attention_heads", self.num_attention_heads, MAX_COUNT)?;
        let kv = bounded(
            "num_key_value_heads",
            num_key_value_heads.unwrap_or(self.num_key_value_heads),
            MAX_COUNT,
        )?;
        let window = bounded(
            "sliding_window",
            self.sliding_window.unwrap_or(window),
            usize::MAX,
        )?;
        let heads = heads(query, kv, head_dim.or(self.head_dim).unwrap_or(256))?;
        Ok(Heads {
            window: (kind == SlidingAttention).then_some(window),
            ..heads
        })
    }

    fn rope(&self, kind: LayerType) -> Parameters {
        match (&self.rope_parameters, kind) {
            (Some(ropes), SlidingAttention) => ropes.sliding_attention.clone(),
            (Some(ropes), FullAttention) => ropes.full_attention.clone(),
            (None, SlidingAttention) => Parameters::default(),
            (None, FullAttention) => Parameters::proportional(1e6, 0.25),
        }
    }
}
