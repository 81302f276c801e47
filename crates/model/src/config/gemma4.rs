//! The configuration of Gemma 4's text model, in the sizes that have per-layer embeddings.

use std::collections::HashMap;

use reflexd_compute::{Heads, Values};
use serde::Deserialize;

use super::LayerType::{self, FullAttention, SlidingAttention};
use super::{Architecture, Config, Layer, MAX_COUNT, MAX_WIDTH, bounded, heads, require_activation};
use crate::rope::Parameters;

pub(super) const MULTIMODAL_CLASS: &str = "Gemma4ForConditionalGeneration";

/// Without `layer_types`, one layer in so many sees the whole context.
const FULL_ATTENTION_PERIOD: usize = 6;

/// As released, beside the configurations for images and sound.
#[derive(Deserialize)]
pub(super) struct Nested {
    pub(super) text_config: Fields,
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
    /// By a layer's number, which may have leading zeros. It takes the place of `global_head_dim`.
    per_layer_config: Option<HashMap<String, Overrides>>,
    layer_types: Option<Vec<LayerType>>,
    sliding_window: Option<usize>,
    num_kv_shared_layers: Option<usize>,
    use_double_wide_mlp: Option<bool>,
    hidden_size_per_layer_input: Option<usize>,
    vocab_size_per_layer_input: Option<usize>,
    rope_parameters: Option<Ropes>,
    max_position_embeddings: Option<usize>,
    hidden_activation: Option<String>,
    rms_norm_eps: Option<f32>,
    final_logit_softcapping: Option<f32>,
    tie_word_embeddings: Option<bool>,
    enable_moe_block: Option<bool>,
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
    pub(super) fn resolve(&self) -> Result<Config, String> {
        self.refuse_other_variants()?;
        let count = bounded("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?;
        let types = (0..count).map(|index| self.layer_type(index)).collect::<Result<Vec<_>, _>>()?;
        let first_sharing = count.saturating_sub(self.num_kv_shared_layers.unwrap_or(0));
        let intermediate = bounded("intermediate_size", self.intermediate_size, MAX_WIDTH)?;
        let (mut layers, mut rope_frequencies) = (Vec::<Layer>::new(), Vec::new());
        for (index, &kind) in types.iter().enumerate() {
            let heads = self.heads(index, kind)?;
            let frequencies = self.rope(kind).frequencies(heads.size)?;
            let rope = rope_frequencies.iter().position(|known| *known == frequencies).unwrap_or_else(|| {
                rope_frequencies.push(frequencies);
                rope_frequencies.len() - 1
            });
            let mut layer = Layer { heads, values: Values::Projected, cache: index, rope, intermediate };
            if index >= first_sharing {
                let source = types[..first_sharing].iter().rposition(|&other| other == kind);
                let source = source.filter(|&source| layers[source].heads == heads);
                layer.cache = source.ok_or(format!("layer {index} shares keys, and no earlier one is of its kind"))?;
                layer.values = Values::Shared;
                layer.intermediate *= if self.use_double_wide_mlp == Some(true) { 2 } else { 1 };
            }
            layers.push(layer);
        }
        let layer_input = self.hidden_size_per_layer_input.unwrap_or(256);
        let (norm_epsilon, trained_context) =
            (self.rms_norm_eps.unwrap_or(1e-6), self.max_position_embeddings.unwrap_or(131_072));
        Ok(Config {
            vocabulary: bounded("vocab_size", self.vocab_size, MAX_WIDTH)?,
            trained_context: bounded("max_position_embeddings", trained_context, usize::MAX)?,
            architecture: Architecture::Gemma4 {
                layer_input: bounded("hidden_size_per_layer_input", layer_input, MAX_COUNT)?,
                logit_cap: self.final_logit_softcapping,
            },
            layers,
            hidden: bounded("hidden_size", self.hidden_size, MAX_WIDTH)?,
            norm_epsilon,
            head_norm_epsilon: Some(norm_epsilon),
            rope_frequencies,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(true),
        })
    }

    fn refuse_other_variants(&self) -> Result<(), String> {
        require_activation(self.hidden_activation.as_deref(), &["gelu_pytorch_tanh"])?;
        let refusals = [
            (self.enable_moe_block == Some(true), "`enable_moe_block`"),
            (self.attention_k_eq_v == Some(true), "`attention_k_eq_v`"),
            (self.hidden_size_per_layer_input == Some(0), "a model without per-layer embeddings"),
            (self.use_bidirectional_attention.as_deref() == Some("all"), "`use_bidirectional_attention`"),
            (self.vocab_size_per_layer_input.is_some_and(|rows| rows != self.vocab_size), "a second vocabulary size"),
            (self.final_logit_softcapping.is_some_and(|cap| !cap.is_normal()), "this `final_logit_softcapping`"),
        ];
        let refused = refusals.into_iter().find(|&(applies, _)| applies);
        refused
            .map_or(Ok(()), |(_, what)| Err(format!("{what} is not supported; of Gemma 4, reflexd serves E2B and E4B")))
    }

    fn layer_type(&self, index: usize) -> Result<LayerType, String> {
        match &self.layer_types {
            // `transformers` insists on that.
            _ if index + 1 == self.num_hidden_layers => Ok(FullAttention),
            Some(types) => types.get(index).copied().ok_or("`layer_types` is too short".into()),
            None if (index + 1).is_multiple_of(FULL_ATTENTION_PERIOD) => Ok(FullAttention),
            None => Ok(SlidingAttention),
        }
    }

    fn heads(&self, index: usize, kind: LayerType) -> Result<Heads, String> {
        let own = match &self.per_layer_config {
            Some(layers) => layers.iter().find(|(number, _)| number.parse() == Ok(index)).map(|(_, &own)| own),
            None => (kind == FullAttention)
                .then(|| Overrides { head_dim: self.global_head_dim.or(Some(512)), num_key_value_heads: None }),
        };
        let Overrides { head_dim, num_key_value_heads } = own.unwrap_or_default();
        let query = bounded("num_attention_heads", self.num_attention_heads, MAX_COUNT)?;
        let kv = bounded("num_key_value_heads", num_key_value_heads.unwrap_or(self.num_key_value_heads), MAX_COUNT)?;
        let window = bounded("sliding_window", self.sliding_window.unwrap_or(512), usize::MAX)?;
        let heads = heads(query, kv, head_dim.or(self.head_dim).unwrap_or(256))?;
        Ok(Heads { window: (kind == SlidingAttention).then_some(window), ..heads })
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
