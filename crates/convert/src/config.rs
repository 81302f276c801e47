//! Writes a converted checkpoint's `config.json`.

use std::fs;
use std::path::Path;

use reflexd_checkpoint::{FileError, files};
use reflexd_model::{Checkpoint, HEAD_NORM_EPSILON};
use serde_json::{Value, json};

use crate::heads;
use crate::names::in_layer;

const DEFAULT_NORM_EPS: f64 = 1e-6;
const DEFAULT_ROPE_THETA: f64 = 10_000.0;

/// `layers` are those that were converted. Returns what the checkpoint uses beyond the published
/// layout.
pub(crate) fn write(
    source: &Checkpoint,
    layers: &[usize],
    path: &Path,
) -> Result<Vec<&'static str>, FileError> {
    let original: Value = files::read_json(&source.path.join(files::CONFIG))?;
    let mut config = published_keys(source, &original);

    let mut extensions = Vec::new();
    for (key, value) in extra_keys(source, &original, layers) {
        config[key] = value;
        extensions.push(key);
    }
    if has_tensor(source, "self_attn.o_proj.bias") || has_tensor(source, "mlp.up_proj.bias") {
        extensions.push("further biases");
    }

    fs::write(path, format!("{config:#}\n")).map_err(|error| FileError::new(path, error))?;
    Ok(extensions)
}

/// The keys that Memory Attention's published layout has.
fn published_keys(source: &Checkpoint, original: &Value) -> Value {
    let config = &source.config;
    let heads = heads(source);
    json!({
        "model_type": "memory",
        "architectures": ["MemoryForCausalLM"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_hidden_layers,
        "intermediate_size": original["intermediate_size"],
        "hidden_act": "swish",
        "num_heads": heads.query,
        "num_kv_heads": heads.kv,
        "window_size": heads.window,
        "qk_norm": has_qk_norm(source),
        "qkv_bias": has_tensor(source, "self_attn.q_proj.bias"),
        "use_gate": false,
        "norm_eps": norm_eps(original),
        "rope_theta": rope_theta(original),
        "max_position_embeddings": config.trained_context,
        "tie_word_embeddings": config.tie_word_embeddings,
        "bos_token_id": original["bos_token_id"],
        "eos_token_id": original["eos_token_id"],
    })
}

/// Only reflexd reads these keys, so each is written only if the model needs it.
fn extra_keys(
    source: &Checkpoint,
    original: &Value,
    layers: &[usize],
) -> Vec<(&'static str, Value)> {
    let config = &source.config;
    let heads = heads(source);

    let mut keys = Vec::new();
    if layers.len() < config.num_hidden_layers {
        keys.push(("memory_layers", json!(layers)));
    }
    if heads.query_width() != config.hidden_size {
        keys.push(("head_dim", json!(heads.size)));
    }
    if has_qk_norm(source) && config.rms_norm_eps != HEAD_NORM_EPSILON {
        keys.push(("qk_norm_eps", json!(norm_eps(original))));
    }
    let rope = rope_settings(original);
    if is_scaled(rope) {
        keys.push(("rope_scaling", rope.clone()));
    }
    keys
}

/// Looks only in the first layer, since all are alike.
fn has_tensor(source: &Checkpoint, name_in_layer: &str) -> bool {
    source.tensors.contains(&in_layer(0, name_in_layer))
}

fn has_qk_norm(source: &Checkpoint) -> bool {
    source.model_type == "qwen3"
}

/// This is read from the JSON, since the parsed f32 would be written with other digits.
fn norm_eps(original: &Value) -> f64 {
    original["rms_norm_eps"]
        .as_f64()
        .unwrap_or(DEFAULT_NORM_EPS)
}

/// Versions of `transformers` keep these under different keys.
fn rope_settings(original: &Value) -> &Value {
    ["rope_scaling", "rope_parameters"]
        .into_iter()
        .map(|key| &original[key])
        .find(|settings| settings.is_object())
        .unwrap_or(&Value::Null)
}

fn rope_theta(original: &Value) -> f64 {
    let places = [
        rope_settings(original),
        original,
        &original["rope_parameters"],
    ];
    places
        .into_iter()
        .find_map(|place| place["rope_theta"].as_f64())
        .unwrap_or(DEFAULT_ROPE_THETA)
}

fn is_scaled(rope: &Value) -> bool {
    ["rope_type", "type"]
        .into_iter()
        .filter_map(|key| rope[key].as_str())
        .any(|kind| kind != "default")
}
