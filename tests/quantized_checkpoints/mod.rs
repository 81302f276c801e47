//! Quantized checkpoints, each written by its format's own library. `models/quantizers/` has the
//! scripts.

mod accuracy;
mod act_order;
mod adapters;
pub(crate) mod arrays;
mod configs;
mod damage;
mod mixtures;
mod reading;
mod releases;

use std::fs;
use std::path::{Path, PathBuf};

use reflexd_compute::WeightFormat::{self, *};
use reflexd_compute::{Backend, InstructionSet, Reference};
use reflexd_model::{Checkpoint, LoadError, Model, ModelOptions, Quantization};
use reflexd_step::{Request, Scored, Token};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::accuracy::cpu;
use crate::support::{InProcess, copy_of, edit_json, merged, options, picks, scoring, tiny};

/// Each checkpoint, with the formats in which its quantized matrices are read. Act-order is
/// packed only later, by the layers that can sort their inputs.
const CHECKPOINTS: [(&str, &[WeightFormat]); 24] = [
    ("fp8_block", &[Fp8]),
    ("fp8_fused_experts", &[Fp8]),
    ("fp8_tensor", &[Fp8]),
    ("ct_w4a16", &[Q8_0, Q4_0, Int4]),
    ("ct_w4a16_asymmetric", &[Q4_1, Int4]),
    ("ct_act_order", &[]),
    ("ct_channel", &[Q8_0, Fp8, Int4]),
    ("ct_fp8_block", &[Fp8]),
    ("ct_nvfp4", &[Nvfp4]),
    ("ct_mxfp4", &[Mxfp4]),
    ("ct_mixed", &[Nvfp4, Fp8]),
    ("modelopt_nvfp4", &[Nvfp4]),
    ("modelopt_fp8", &[Fp8]),
    ("modelopt_mixed", &[Mxfp4, Fp8]),
    ("gptq_v1", &[Int4]),
    ("gptq_v2", &[Q4_1]),
    ("gptq_mixed", &[Q8_0, Q4_0, Int4]),
    ("gptq_act_order", &[]),
    ("awq", &[Int4]),
    ("autoround_gptq", &[Q8_0, Q4_0]),
    ("autoround_asymmetric", &[Q4_1]),
    ("autoround_awq", &[Q4_1]),
    ("gguf_nvfp4", &[Nvfp4]),
    ("gguf_fp8", &[Fp8]),
];

const TOLERANCE: f32 = 0.02;

fn names() -> impl Iterator<Item = &'static str> {
    CHECKPOINTS.into_iter().map(|(name, _)| name)
}

fn names_in_safetensors() -> impl Iterator<Item = &'static str> {
    names().filter(|name| !name.starts_with("gguf"))
}

fn folder(name: &str) -> PathBuf {
    tiny("quantized").join(name)
}

fn path(name: &str) -> PathBuf {
    if name.starts_with("gguf") {
        return folder(name).join("model.gguf");
    }
    folder(name)
}

fn copy(name: &str) -> TempDir {
    copy_of(&format!("quantized/{name}"))
}

fn edit_quantization(folder: &Path, changes: Value) {
    let config = folder.join("config.json");
    let original: Value = serde_json::from_slice(&fs::read(&config).unwrap()).unwrap();
    let changed = match changes {
        Value::Null => Value::Null,
        changes => merged(original["quantization_config"].clone(), changes),
    };
    edit_json(&config, json!({"quantization_config": changed}));
}

fn weight_bytes(checkpoint: &Checkpoint) -> usize {
    let footprint = checkpoint.footprint(&Reference::default(), Quantization::None);
    let whole = footprint.whole();
    whole.weights + whole.experts
}

fn load(path: &Path) -> Result<(), LoadError> {
    let checkpoint = Checkpoint::open(path)?;
    Model::load(cpu(InstructionSet::best()), &checkpoint, options(2, 8)).map(drop)
}

/// What `transformers` computes on the weights as their library dequantizes them.
#[derive(Deserialize)]
struct Expected {
    tokens: Vec<u32>,
    /// For each of `tokens`, the five likeliest to follow it, with their log-probabilities.
    top: Vec<Vec<(u32, f32)>>,
}

impl Expected {
    fn of(name: &str) -> Self {
        serde_json::from_slice(&fs::read(folder(name).join("expected.json")).unwrap()).unwrap()
    }

    /// The largest difference between these log-probabilities and those of the model at `path`.
    fn distance(&self, backend: impl Backend, path: &Path, options: ModelOptions) -> f32 {
        self.differences(backend, path, options).pop().unwrap()
    }

    /// All of those differences, in rising order.
    fn differences(&self, backend: impl Backend, path: &Path, options: ModelOptions) -> Vec<f32> {
        let request = Request {
            scored: Scored::All,
            ..scoring(&self.tokens, 1)
        };
        let (updates, _) = InProcess::new(backend, path, options).run(&[request]);
        let picks = picks(updates);
        assert_eq!(picks.len(), self.top.len());

        let mut differences = Vec::new();
        for (pick, likeliest) in picks.into_iter().zip(&self.top) {
            let ours = pick.logprobs.unwrap().top;
            for &(id, theirs) in likeliest {
                let (_, logprob) = ours.iter().find(|(token, _)| *token == Token(id)).unwrap();
                differences.push((logprob - theirs).abs());
            }
        }
        // This order puts a NaN above every number, since `abs` has cleared its sign.
        differences.sort_by(f32::total_cmp);
        differences
    }
}
