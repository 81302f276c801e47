//! PEFT's `adapter_config.json`.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::FileError;
use crate::files;

/// With any of these, an adapter is more than `scale * B * A` added to some matrices.
const UNSUPPORTED_OPTIONS: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
];

/// The other ways to start an adapter, such as PiSSA, also change the weights of its base.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "orthogonal", "eva"];

#[derive(Deserialize)]
pub(super) struct Config {
    peft_type: String,
    #[serde(default)]
    pub(super) r: usize,
    #[serde(default)]
    lora_alpha: f32,
    #[serde(flatten)]
    options: Map<String, Value>,
}

impl Config {
    pub(super) fn read(folder: &Path) -> Result<Self, FileError> {
        let path = folder.join(files::ADAPTER_CONFIG);
        let config: Self = files::read_json(&path)?;
        config
            .check()
            .map_err(|problem| FileError::new(&path, problem))?;
        Ok(config)
    }

    pub(super) fn allows_rank(&self, rank: usize) -> bool {
        rank == self.r || (rank > 0 && self.has("rank_pattern"))
    }

    /// What the product of a module's factors is multiplied by.
    pub(super) fn scale(&self, rank: usize) -> f32 {
        if self.has("use_rslora") {
            self.lora_alpha / (rank as f32).sqrt()
        } else {
            self.lora_alpha / rank as f32
        }
    }

    fn check(&self) -> Result<(), String> {
        if self.peft_type != "LORA" {
            let kind = &self.peft_type;
            return Err(format!(
                "only LoRA adapters are supported, and not {kind:?}"
            ));
        }
        if self.r == 0 {
            return Err("its rank `r` is missing or zero".into());
        }
        if !self.lora_alpha.is_normal() {
            return Err("its `lora_alpha` is missing, zero or too large".into());
        }
        if let Some(option) = UNSUPPORTED_OPTIONS.iter().find(|option| self.has(option)) {
            return Err(format!(
                "only a plain LoRA is supported, and this one has `{option}`"
            ));
        }
        if let Some(Value::String(start)) = self.options.get("init_lora_weights")
            && !PLAIN_STARTS.contains(&start.to_lowercase().as_str())
        {
            return Err(format!(
                "its `init_lora_weights` is {start:?}, so it fits only a changed base; \
                 have PEFT save it with `path_initial_model_for_weight_conversion`"
            ));
        }
        Ok(())
    }

    fn has(&self, option: &str) -> bool {
        match self.options.get(option) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(members)) => !members.is_empty(),
            Some(_) => true,
        }
    }
}
