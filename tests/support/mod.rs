//! The tiny checkpoints, two ways to run them, and an upstream for them.

mod cascade;
mod emulator;
pub(crate) mod gguf;
mod in_process;
pub(crate) mod learning;
mod server;
mod state;
mod upstream;

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

pub(crate) use self::cascade::{Setup, easy_case, one_question, outcome};
pub(crate) use self::emulator::{driver, emulator, has_real_gpu, repository};
pub(crate) use self::in_process::{InProcess, bits, options, picks, scoring};
pub(crate) use self::server::{Server, binary, binary_at, failure, reflexd, serve};
pub(crate) use self::state::{StateDir, eventually, files_under, probe, random_prompt};
pub(crate) use self::upstream::{CALL_USD, MockResponse, UPSTREAM_TEXT, Upstream, chunk};

pub(crate) const ARCHITECTURES: &[&str] = &[
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4",
    "qwen4_moe",
    "qwen4_exp",
    "memory",
    "gemma4",
    "gemma4_moe",
    "gemma4_unified",
    "smollm3",
    "granitemoehybrid",
    "gpt_oss_mxfp4",
    "mistral3",
];

pub(crate) fn is_recurrent(architecture: &str) -> bool {
    architecture.starts_with("qwen3_5") || architecture.starts_with("qwen4")
}

/// A Llama in three parts, with the K types, the IQ4 ones and those of 32 weights to a block.
pub(crate) const ALL_TYPES: &str = "ggml_types/model-MIXED-00001-of-00003.gguf";

/// A Llama with the IQ1 to IQ3 types, the ternary ones, Q1_0, Q2_0 and the small floats.
pub(crate) const NEWER_TYPES: &str = "ggml_newer_types/model-MIXED.gguf";

pub(crate) fn tiny(architecture: &str) -> PathBuf {
    repository().join("models/tiny").join(architecture)
}

/// A copy of a tiny checkpoint that a test may damage.
pub(crate) fn copy_of(architecture: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for entry in fs::read_dir(tiny(architecture)).unwrap() {
        let entry = entry.unwrap();
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

/// Adds the members of `more` to `object`.
pub(crate) fn merged(mut object: Value, more: Value) -> Value {
    let members = object.as_object_mut().unwrap();
    members.extend(more.as_object().unwrap().clone());
    object
}

/// Sets the members of `changes` in the object that a file holds.
pub(crate) fn edit_json(path: &Path, changes: Value) {
    let original = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let edited = merged(original, changes);
    fs::write(path, edited.to_string()).unwrap();
}

/// What `transformers` computes for a checkpoint, or plain PyTorch for Memory Attention. The
/// scripts that wrote these results are in `models/`.
#[derive(Deserialize)]
pub(crate) struct Expected {
    pub(crate) messages: Value,
    /// The tokens that `messages` are rendered to.
    pub(crate) prompt: Vec<u32>,
    /// The greedy reply to `prompt`.
    pub(crate) reply: Vec<u32>,
    pub(crate) reply_text: String,
    /// How far a run of `transformers` in bf16 is from `top`.
    pub(crate) bf16_error: f64,
    pub(crate) tokens: Vec<u32>,
    /// For each of `tokens`, the five likeliest to follow it, with their log-probabilities.
    pub(crate) top: Vec<Vec<(u32, f32)>>,
}

impl Expected {
    /// `model` is a tiny checkpoint's name, or a file in its folder.
    pub(crate) fn of(model: &str) -> Self {
        let architecture = model.split('/').next().unwrap();
        let bytes = fs::read(tiny(architecture).join("expected.json")).unwrap();
        serde_json::from_slice(&bytes).unwrap()
    }

    /// The log-probabilities in `top`, one position after another.
    pub(crate) fn logprobs(&self) -> Vec<f32> {
        self.top
            .iter()
            .flatten()
            .map(|&(_, logprob)| logprob)
            .collect()
    }
}
