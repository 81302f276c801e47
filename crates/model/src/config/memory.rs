//! The configuration of Memory Attention.

use reflexd_compute::{Heads, Values};
use serde::Deserialize;

use super::{
    Architecture, AttentionShape, Config, Layer, MAX_COUNT, MAX_WIDTH, bounded, heads,
    require_activation,
};
use crate::architectures::MEMORY_EPSILON;
use crate::rope::RopeConfig;

/// Absent fields have the defaults of the published code.
#[derive(Deserialize)]
pub(super) struct Fields {
    vocab_size: usize,
    hidden_size: usize,
    num_hidden_layers: usize,
    num_heads: usize,
    num_kv_heads: Option<usize>,
    intermediate_size: Option<usize>,
    hidden_ratio: Option<f64>,
    max_position_embeddings: Option<usize>,
    hidden_act: Option<String>,
    norm_eps: Option<f32>,
    tie_word_embeddings: Option<bool>,
    qk_norm: Option<bool>,
    use_gate: Option<bool>,
    window_size: Option<usize>,
    // The rest are reflexd's own, for what `reflexd convert` writes.
    memory_layers: Option<Vec<usize>>,
    head_dim: Option<usize>,
    qk_norm_eps: Option<f32>,
}

impl Fields {
    pub(super) fn resolve(&self, rope: &RopeConfig) -> Result<Config, String> {
        require_activation(self.hidden_act.as_deref(), &["silu", "swish"])?;
        let hidden = bounded("hidden_size", self.hidden_size, MAX_WIDTH)?;
        let query = bounded("num_heads", self.num_heads, MAX_COUNT)?;
        let kv = bounded(
            "num_kv_heads",
            self.num_kv_heads.unwrap_or(query),
            MAX_COUNT,
        )?;
        let window = self
            .window_size
            .map(|window| bounded("window_size", window, usize::MAX))
            .transpose()?;
        let heads = Heads {
            window,
            ..heads(query, kv, self.head_dim.unwrap_or(hidden / query))?
        };
        let by_ratio = (hidden as f64 * self.hidden_ratio.unwrap_or(4.0) * 2.0 / 3.0) as usize;
        let intermediate = self
            .intermediate_size
            .unwrap_or(by_ratio.div_ceil(256).saturating_mul(256));
        let intermediate = bounded("intermediate_size", intermediate, MAX_WIDTH)?;
        let count = bounded("num_hidden_layers", self.num_hidden_layers, MAX_COUNT)?;
        if let Some(stray) = self
            .memory_layers
            .iter()
            .flatten()
            .find(|&&layer| layer >= count)
        {
            return Err(format!(
                "`memory_layers` names layer {stray}, and the last is {}",
                count - 1
            ));
        }
        let layer = |index| {
            let remembers = self
                .memory_layers
                .as_ref()
                .is_none_or(|layers| layers.contains(&index));
            let values = if remembers {
                Values::Remembered(())
            } else {
                Values::Projected
            };
            Layer {
                attention: Some(AttentionShape {
                    values,
                    ..AttentionShape::plain(heads, index)
                }),
                intermediate: Some(intermediate),
            }
        };
        let trained_context = self.max_position_embeddings.unwrap_or(2048);
        Ok(Config {
            vocabulary: bounded("vocab_size", self.vocab_size, MAX_WIDTH)?,
            trained_context: rope.parameters().context(trained_context)?,
            architecture: Architecture::Memory {
                has_gate: self.use_gate == Some(true),
            },
            layers: (0..count).map(layer).collect(),
            recurrence: None,
            experts: None,
            hidden,
            norm_epsilon: self.norm_eps.unwrap_or(1e-6),
            head_norm_epsilon: (self.qk_norm == Some(true))
                .then(|| self.qk_norm_eps.unwrap_or(MEMORY_EPSILON)),
            rotations: vec![rope.parameters().rotation(heads.size)?],
            turning: None,
            tied_embeddings: self.tie_word_embeddings.unwrap_or(false),
        })
    }
}
