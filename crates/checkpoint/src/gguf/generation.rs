//! Restates a GGUF file's end tokens and sampling settings as `generation_config.json` would have
//! them.

use serde_json::json;

use super::Gguf;
use crate::error::FileError;
use crate::generation::GenerationDefaults;

/// A file has room for the id of only one of a model's end tokens, so llama.cpp knows the others by
/// name.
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

/// The `token_type` of ordinary text.
const NORMAL_TOKEN: u64 = 1;

impl Gguf {
    pub fn generation(&self) -> Result<GenerationDefaults, FileError> {
        let sampling = |key: &str| self.global(&format!("general.sampling.{key}"));
        let config = json!({
            "eos_token_id": self.end_tokens(),
            "suppress_tokens": self.global("tokenizer.ggml.suppress_tokens"),
            "temperature": sampling("temp"),
            "top_k": sampling("top_k"),
            "top_p": sampling("top_p"),
            "min_p": sampling("min_p"),
            "repetition_penalty": sampling("penalty_repeat"),
        });
        GenerationDefaults::parse(&config).map_err(|problem| FileError::new(&self.path, problem))
    }

    fn end_tokens(&self) -> Vec<u64> {
        let mut ids = Vec::new();
        for name in ["eos", "eot", "eom"] {
            ids.extend(
                self.global(&format!("tokenizer.ggml.{name}_token_id"))
                    .as_u64(),
            );
        }
        let types = self.global("tokenizer.ggml.token_type");
        let tokens = self.global("tokenizer.ggml.tokens").as_array();
        for (id, token) in tokens.into_iter().flatten().enumerate() {
            if types[id] != NORMAL_TOKEN && END_TOKENS.iter().any(|name| token == name) {
                ids.push(id as u64);
            }
        }
        ids
    }
}
