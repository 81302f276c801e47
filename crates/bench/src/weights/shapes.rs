//! The shapes of Llama model that can be written, with their configurations and their tensors.

use clap::ValueEnum;
use serde_json::{Value, json};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Shape {
    Tiny,
    #[value(name = "smollm2-135m")]
    Smol135M,
    #[value(name = "smollm2-360m")]
    Smol360M,
    #[value(name = "smollm2-1.7b")]
    Smol1B7,
    #[value(name = "llama3-8b")]
    Llama8B,
}

pub(super) struct Config {
    layers: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: usize,
    pub(super) vocabulary: usize,
    has_tied_embeddings: bool,
}

impl Shape {
    pub(super) fn config(self) -> Config {
        match self {
            Self::Tiny => Config {
                layers: 2,
                hidden: 128,
                intermediate: 256,
                heads: 2,
                kv_heads: 1,
                vocabulary: 512,
                has_tied_embeddings: false,
            },
            Self::Smol135M => Config {
                layers: 30,
                hidden: 576,
                intermediate: 1536,
                heads: 9,
                kv_heads: 3,
                vocabulary: 49_152,
                has_tied_embeddings: true,
            },
            Self::Smol360M => Config {
                layers: 32,
                hidden: 960,
                intermediate: 2560,
                heads: 15,
                kv_heads: 5,
                vocabulary: 49_152,
                has_tied_embeddings: true,
            },
            Self::Smol1B7 => Config {
                layers: 24,
                hidden: 2048,
                intermediate: 8192,
                heads: 32,
                kv_heads: 32,
                vocabulary: 49_152,
                has_tied_embeddings: true,
            },
            Self::Llama8B => Config {
                layers: 32,
                hidden: 4096,
                intermediate: 14_336,
                heads: 32,
                kv_heads: 8,
                vocabulary: 128_256,
                has_tied_embeddings: false,
            },
        }
    }
}

impl Config {
    /// The name and the shape of each tensor.
    pub(super) fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let hidden = self.hidden;
        let kv_width = hidden / self.heads * self.kv_heads;
        let layer_modules = [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![hidden, hidden]),
            ("self_attn.k_proj", vec![kv_width, hidden]),
            ("self_attn.v_proj", vec![kv_width, hidden]),
            ("self_attn.o_proj", vec![hidden, hidden]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![self.intermediate, hidden]),
            ("mlp.up_proj", vec![self.intermediate, hidden]),
            ("mlp.down_proj", vec![hidden, self.intermediate]),
        ];

        let mut tensors = Vec::new();
        let mut add = |module: &str, shape: &[usize]| {
            tensors.push((format!("{module}.weight"), shape.to_vec()));
        };
        add("model.embed_tokens", &[self.vocabulary, hidden]);
        add("model.norm", &[hidden]);
        if !self.has_tied_embeddings {
            add("lm_head", &[self.vocabulary, hidden]);
        }
        for layer in 0..self.layers {
            for (module, shape) in &layer_modules {
                add(&format!("model.layers.{layer}.{module}"), shape);
            }
        }
        tensors
    }

    /// The contents of `config.json`.
    pub(super) fn to_json(&self) -> Value {
        json!({
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "torch_dtype": "bfloat16",
            "hidden_act": "silu",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.has_tied_embeddings,
            "max_position_embeddings": 131_072,
            "rope_theta": 500_000.0,
            "rms_norm_eps": 1e-6,
            "bos_token_id": 0,
            "eos_token_id": 1,
        })
    }
}
