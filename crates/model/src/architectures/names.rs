//! What checkpoints call their tensors, where architectures differ in that, and which of them are tables.

use reflexd_compute::Values;

use crate::Config;
use crate::config::Architecture;

pub(crate) const OUTPUT_TABLE: &str = "lm_head.weight";
pub(crate) const LAYER_INPUT_TABLE: &str = "model.embed_tokens_per_layer.weight";

/// The ends of the names of small matrices that choose experts or set a decay. Rounding them would save little and cost much.
pub(crate) const DECIDING: [&str; 5] = [
    ".mlp.gate.weight",
    ".router.proj.weight",
    ".shared_expert_gate.weight",
    ".in_proj_a.weight",
    ".in_proj_b.weight",
];

pub(crate) struct Names {
    pub(crate) input_table: &'static str,
    pub(crate) attention_norm: &'static str,
    pub(crate) attention: &'static str,
    pub(crate) feed_forward_norm: &'static str,
}

pub(crate) const LLAMA: Names = Names {
    input_table: "model.embed_tokens.weight",
    attention_norm: "input_layernorm",
    attention: "self_attn",
    feed_forward_norm: "post_attention_layernorm",
};

pub(crate) const MEMORY: Names = Names {
    input_table: "model.embeddings.weight",
    attention_norm: "attn_norm",
    attention: "attn",
    feed_forward_norm: "mlp_norm",
};

const GEMMA4: Names = Names {
    feed_forward_norm: "pre_feedforward_layernorm",
    ..LLAMA
};

pub(crate) fn in_layer(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.{part}")
}

impl Names {
    pub(crate) fn attention(&self, layer: usize) -> String {
        in_layer(layer, self.attention)
    }

    pub(crate) fn memory(&self, layer: usize) -> String {
        format!("{}.m_proj.weight", self.attention(layer))
    }
}

impl Architecture {
    pub(crate) fn names(self) -> &'static Names {
        match self {
            Self::Llama | Self::Hybrid { .. } => &LLAMA,
            Self::Memory { .. } => &MEMORY,
            Self::Gemma4 { .. } => &GEMMA4,
        }
    }
}

impl Config {
    /// The tensors of which a step needs only its tokens' rows, with their widths, in the order that it needs them.
    pub(crate) fn tables(&self) -> Vec<(String, usize)> {
        let names = self.architecture.names();
        let mut tables = Vec::from_iter(
            (!self.tied_embeddings).then(|| (names.input_table.to_owned(), self.hidden)),
        );
        if let Architecture::Gemma4 {
            layer_input: Some(layer_input),
            ..
        } = self.architecture
        {
            tables.push((
                LAYER_INPUT_TABLE.to_owned(),
                self.layers.len() * layer_input,
            ));
        }
        let remembering = self
            .attention_layers()
            .filter(|(_, layer)| layer.values == Values::Remembered(()));
        tables.extend(
            remembering.map(|(index, layer)| (names.memory(index), layer.heads.kv_width())),
        );
        tables
    }
}
