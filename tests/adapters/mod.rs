//! LoRA adapters beside their base. `models/make_adapter_references.py` writes the tiny ones.

mod accuracy;
mod exactness;
mod files;
mod serving;

use std::fs;
use std::path::PathBuf;

use reflexd_model::Checkpoint;
use reflexd_step::{Adapter, Request, Scored, Token};
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;

use crate::support::{copy_of, edit_json, picks, scoring, tiny};

/// The tiny checkpoints that have an adapter.
const ADAPTED: [&str; 6] = [
    "llama",
    "qwen3",
    "granitemoehybrid",
    "gemma4",
    "qwen3_5",
    "qwen3_moe",
];

pub(crate) fn folder(architecture: &str) -> PathBuf {
    tiny("adapters").join(architecture)
}

/// The value of `--lora` for a tiny checkpoint's adapter.
pub(crate) fn flag(name: &str, architecture: &str) -> String {
    format!("{name}={}", folder(architecture).display())
}

/// The same factors with another scale, which makes another adapter.
fn rescaled(architecture: &str) -> TempDir {
    let copy = copy_of(&format!("adapters/{architecture}"));
    let config = copy.path().join("adapter_config.json");
    edit_json(&config, json!({"lora_alpha": 1}));
    copy
}

/// `model` is a tiny checkpoint's name, or a file in its folder.
fn open(model: &str) -> Adapter {
    let architecture = model.split('/').next().unwrap();
    let checkpoint = Checkpoint::open(&tiny(model)).unwrap();
    checkpoint.open_adapter(&folder(architecture)).unwrap()
}

/// What PEFT computes.
#[derive(Deserialize)]
struct Expected {
    tokens: Vec<u32>,
    /// For each of `tokens`, the five likeliest to follow it, with their log-probabilities.
    top: Vec<Vec<(u32, f32)>>,
}

impl Expected {
    fn of(architecture: &str) -> Self {
        let bytes = fs::read(folder(architecture).join("expected.json")).unwrap();
        serde_json::from_slice(&bytes).unwrap()
    }

    fn request(&self, adapter: Option<Adapter>) -> Request {
        Request {
            adapter,
            scored: Scored::All,
            ..scoring(&self.tokens, 1)
        }
    }

    /// The largest difference from the updates of `request`.
    fn distance(&self, updates: Vec<reflexd_engine::Update>) -> f32 {
        let picks = picks(updates);
        assert_eq!(picks.len(), self.top.len());
        let mut differences = Vec::new();
        for (pick, likeliest) in picks.into_iter().zip(&self.top) {
            let ours = pick.logprobs.unwrap().top;
            let logprob = |id| {
                ours.iter()
                    .find(|(token, _)| *token == Token(id))
                    .unwrap()
                    .1
            };
            differences.extend(
                likeliest
                    .iter()
                    .map(|&(id, peft)| (logprob(id) - peft).abs()),
            );
        }
        differences.into_iter().max_by(f32::total_cmp).unwrap()
    }
}
