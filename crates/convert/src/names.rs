//! What the two layouts call the modules that they name differently.

pub(crate) struct Names {
    pub(crate) input_embeddings: &'static str,
    pub(crate) attention_norm: &'static str,
    pub(crate) attention: &'static str,
    pub(crate) mlp_norm: &'static str,
}

pub(crate) const LLAMA: Names = Names {
    input_embeddings: "model.embed_tokens.weight",
    attention_norm: "input_layernorm",
    attention: "self_attn",
    mlp_norm: "post_attention_layernorm",
};

pub(crate) const MEMORY: Names = Names {
    input_embeddings: "model.embeddings.weight",
    attention_norm: "attn_norm",
    attention: "attn",
    mlp_norm: "mlp_norm",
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
