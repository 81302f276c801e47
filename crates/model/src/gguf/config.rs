//! Restates a GGUF file's metadata as `config.json` and `generation_config.json` would have it.

use serde_json::{Map, Value, json};

use crate::tensors::Tensor;

/// With their `model_type`s.
const ARCHITECTURES: [(&str, &str); 7] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("gemma4", "gemma4_text"),
];

/// Keys that mean the same in both, after the architecture's name.
const REQUIRED: [(&str, &str); 4] = [
    ("embedding_length", "hidden_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
];

const OPTIONAL: [(&str, &str); 17] = [
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_used_count", "top_k_experts"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    (
        "expert_shared_feed_forward_length",
        "shared_expert_intermediate_size",
    ),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    (
        "embedding_length_per_layer_input",
        "hidden_size_per_layer_input",
    ),
    ("final_logit_softcapping", "final_logit_softcapping"),
];

pub(super) struct Keys<'a> {
    metadata: &'a Map<String, Value>,
    pub(super) architecture: &'a str,
    model_type: &'static str,
}

impl<'a> Keys<'a> {
    pub(super) fn new(metadata: &'a Map<String, Value>) -> Result<Self, String> {
        let architecture = metadata
            .get("general.architecture")
            .and_then(Value::as_str)
            .ok_or("it names no architecture")?;
        let &(_, model_type) = ARCHITECTURES.iter().find(|(known, _)| *known == architecture).ok_or_else(|| {
            let known = ARCHITECTURES.map(|(known, _)| known).join(", ");
            format!("the architecture {architecture:?} is not supported; from GGUF, reflexd serves {known}")
        })?;
        if metadata
            .get("general.type")
            .is_some_and(|kind| kind != "model")
        {
            return Err(format!(
                "it holds no model, but has the type {}",
                metadata["general.type"]
            ));
        } else if let Some(key) = metadata.keys().find(|key| key.contains(".hadamard.")) {
            return Err(format!("rotated weights ({key}) are not supported"));
        }
        Ok(Self {
            metadata,
            architecture,
            model_type,
        })
    }

    fn get(&self, key: &str) -> &'a Value {
        self.metadata
            .get(&format!("{}.{key}", self.architecture))
            .unwrap_or(&Value::Null)
    }

    fn require(&self, key: &str) -> Result<&'a Value, String> {
        Some(self.get(key))
            .filter(|value| !value.is_null())
            .ok_or(format!("it has no `{}.{key}`", self.architecture))
    }

    fn count(&self, key: &str) -> Result<u64, String> {
        self.require(key)?
            .as_u64()
            .filter(|&count| count > 0)
            .ok_or(format!("`{}.{key}` is invalid", self.architecture))
    }

    /// A value that is either the same in all layers, or listed for each.
    fn in_layer(&self, key: &str, layer: usize) -> &'a Value {
        self.get(key).get(layer).unwrap_or(self.get(key))
    }

    /// The blocks that draft further tokens come last, and do not count.
    pub(super) fn layers(&self) -> Result<usize, String> {
        Ok(self
            .count("block_count")?
            .saturating_sub(self.get("nextn_predict_layers").as_u64().unwrap_or(0))
            as usize)
    }

    /// `find` takes a tensor's name in the file.
    pub(super) fn config<'t>(
        &self,
        find: impl Fn(&str) -> Option<&'t Tensor>,
        divisors: &[f32],
    ) -> Result<Value, String> {
        let mut config = json!({
            "model_type": self.model_type,
            "num_hidden_layers": self.layers()?,
            "vocab_size": find("token_embd.weight").ok_or("it has no tensor token_embd.weight")?.shape[0],
            "tie_word_embeddings": find("output.weight").is_none(),
            "rope_parameters": self.rope(divisors)?,
            "norm_topk_prob": true,
        });
        for (key, field) in REQUIRED {
            config[field] = self.require(key)?.clone();
        }
        for (key, field) in OPTIONAL
            .into_iter()
            .filter(|(key, _)| !self.get(key).is_null())
        {
            config[field] = self.in_layer(key, 0).clone();
        }
        if self.get("attention.key_length").is_null() {
            config["head_dim"] =
                (self.count("embedding_length")? / self.count("attention.head_count")?).into();
        }
        if let Some((turning, size)) = self
            .get("rope.dimension_count")
            .as_f64()
            .zip(config["head_dim"].as_f64())
        {
            config["rope_parameters"]["partial_rotary_factor"] = (turning / size).into();
        }
        match self.architecture {
            "qwen35" | "qwen35moe" => self.describe_hybrid(&mut config)?,
            "gemma4" => self.describe_gemma(&mut config, |name| find(name).is_some())?,
            "llama" if self.get("expert_count").as_u64() > Some(0) => {
                return Err("a llama with experts is not supported".into());
            }
            _ => {}
        }
        Ok(config)
    }

    fn rope(&self, divisors: &[f32]) -> Result<Value, String> {
        let scaling = |key: &str| self.get(&format!("rope.scaling.{key}"));
        let factor = scaling("factor")
            .as_f64()
            .or(self.get("rope.scale_linear").as_f64())
            .filter(|&factor| factor != 0.0);
        let kind = match scaling("type").as_str().unwrap_or("linear") {
            "none" => "default",
            "linear" if factor.is_none() => "default",
            other => other,
        };
        if let Some(key) = ["attn_factor", "yarn_log_multiplier"]
            .into_iter()
            .find(|key| !scaling(key).is_null())
        {
            return Err(format!("`rope.scaling.{key}` is not supported"));
        }
        Ok(json!({
            "rope_type": kind, "rope_theta": self.get("rope.freq_base"), "factor": factor, "divisors": divisors,
            "original_max_position_embeddings": scaling("original_context_length"),
            "attention_factor": scaling("yarn_attn_factor"), "truncate": scaling("yarn_truncate"),
            "beta_fast": scaling("yarn_beta_fast"), "beta_slow": scaling("yarn_beta_slow"),
        }))
    }

    fn layer_types(&self, key: &str, marked: &str) -> Option<Vec<String>> {
        let name = |is_marked: &Value| {
            format!(
                "{}_attention",
                if *is_marked == true { marked } else { "full" }
            )
        };
        Some(self.get(key).as_array()?.iter().map(name).collect())
    }

    fn describe_hybrid(&self, config: &mut Value) -> Result<(), String> {
        config["linear_value_head_dim"] =
            (self.count("ssm.inner_size")? / self.count("ssm.time_step_rank")?).into();
        config["layer_types"] = self
            .layer_types("attention.recurrent_layers", "linear")
            .into();
        Ok(())
    }

    fn describe_gemma(&self, config: &mut Value, has: impl Fn(&str) -> bool) -> Result<(), String> {
        let types = self
            .layer_types("attention.sliding_window_pattern", "sliding")
            .ok_or("it has no window pattern")?;
        let full = types
            .iter()
            .position(|kind| kind == "full_attention")
            .ok_or("no layer sees the whole context")?;
        let widths = [0, types.len() - 1].map(|layer| self.in_layer("feed_forward_length", layer));
        let sliding_rope = json!({"rope_theta": self.get("rope.freq_base_swa")});
        config["rope_parameters"] =
            json!({"full_attention": config["rope_parameters"], "sliding_attention": sliding_rope});
        config["global_head_dim"] = std::mem::replace(
            &mut config["head_dim"],
            self.count("attention.key_length_swa")?.into(),
        );
        config["attention_k_eq_v"] = (!has(&format!("blk.{full}.attn_v.weight"))
            && has(&format!("blk.{full}.attn_k.weight")))
        .into();
        config["num_global_key_value_heads"] =
            self.in_layer("attention.head_count_kv", full).clone();
        config["use_double_wide_mlp"] = (widths[0] != widths[1]).into();
        config["enable_moe_block"] = has("blk.0.ffn_gate_inp.weight").into();
        config["layer_types"] = types.into();
        Ok(())
    }

    pub(super) fn generation(&self) -> Value {
        let get = |key: &str| self.metadata.get(key).unwrap_or(&Value::Null);
        let sampling = |key: &str| get(&format!("general.sampling.{key}"));
        let ends = ["eos", "eot", "eom"]
            .map(|name| get(&format!("tokenizer.ggml.{name}_token_id")).as_u64());
        let entries = get("tokenizer.ggml.tokens")
            .as_array()
            .into_iter()
            .flatten()
            .zip(0..);
        let is_end = |entry: &Value, id: u64| {
            let is_ordinary = get("tokenizer.ggml.token_type")[id as usize] == 1;
            !is_ordinary
                && entry
                    .as_str()
                    .is_some_and(|entry| END_TOKENS.contains(&entry))
        };
        let named = entries
            .filter(|&(entry, id)| is_end(entry, id))
            .map(|(_, id)| id);
        json!({
            "eos_token_id": ends.into_iter().flatten().chain(named).collect::<Vec<_>>(),
            "suppress_tokens": get("tokenizer.ggml.suppress_tokens"),
            "temperature": sampling("temp"), "top_k": sampling("top_k"), "top_p": sampling("top_p"),
            "min_p": sampling("min_p"), "repetition_penalty": sampling("penalty_repeat"),
        })
    }
}

/// A file has room for the id of only one of a model's end tokens, so llama.cpp knows the others by name.
const END_TOKENS: [&str; 8] = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
];
