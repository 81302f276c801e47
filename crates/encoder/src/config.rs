//! Reads and checks a BERT model's `config.json`.

use std::path::Path;

use reflexd_checkpoint::FileError;
use reflexd_checkpoint::files::{CONFIG, read_json};
use serde::Deserialize;
use serde_json::Value;

/// A model needs room for `[CLS]`, `[SEP]` and some text.
const MIN_POSITIONS: usize = 8;

#[derive(Deserialize)]
pub(crate) struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    pub(crate) max_position_embeddings: usize,
    pub(crate) type_vocab_size: usize,
    pub(crate) layer_norm_eps: f32,
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self, FileError> {
        let path = folder.join(CONFIG);

        // The type is checked first, so that another model is not refused for a missing field.
        if !is_supported(&read_json(&path)?) {
            let problem = "a sentence encoder must be a \"bert\", with gelu and absolute positions";
            return Err(FileError::new(&path, problem));
        }

        let config: Self = read_json(&path)?;
        if !config.has_valid_sizes() {
            return Err(FileError::new(&path, "its sizes do not fit together"));
        }
        Ok(config)
    }

    fn has_valid_sizes(&self) -> bool {
        self.vocab_size > 0
            && self.hidden_size > 0
            && self.intermediate_size > 0
            && self.type_vocab_size > 0
            && self.hidden_size.is_multiple_of(self.num_attention_heads)
            && self.max_position_embeddings >= MIN_POSITIONS
    }
}

fn is_supported(config: &Value) -> bool {
    let has_absolute_positions = config
        .get("position_embedding_type")
        .is_none_or(|kind| kind == "absolute");
    config["model_type"] == "bert" && config["hidden_act"] == "gelu" && has_absolute_positions
}
