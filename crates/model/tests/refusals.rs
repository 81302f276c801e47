//! Relatives of a family that it cannot compute are refused by name, before any weight is needed.

use std::fs;
use std::path::Path;

use reflexd_model::Checkpoint;
use serde_json::{Value, json};

/// The error for a tiny checkpoint's configuration with one field changed.
fn refusal(model: &str, field: &str, value: Value) -> String {
    let tiny = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../models/tiny")
        .join(model);
    Checkpoint::check_config(&tiny).unwrap();
    let mut config: Value =
        serde_json::from_slice(&fs::read(tiny.join("config.json")).unwrap()).unwrap();
    config[field] = value;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Checkpoint::check_config(folder.path())
        .unwrap_err()
        .to_string()
}

#[test]
fn only_a_dense_granite_with_rope_is_served() {
    let partial = json!({"rope_type": "proportional", "partial_rotary_factor": 0.5});
    for (field, value, cause) in [
        ("layer_types", json!(["mamba", "attention"]), "Mamba layers"),
        ("num_local_experts", json!(64), "with experts"),
        ("position_embedding_type", json!("nope"), "without RoPE"),
        ("rope_scaling", partial, "partial RoPE"),
        ("logits_scaling", json!(0), "`logits_scaling` cannot be 0"),
    ] {
        let error = refusal("granitemoehybrid", field, value);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_smollm3_with_a_window_or_too_few_marks_is_refused() {
    for (field, value, cause) in [
        ("use_sliding_window", json!(true), "is not supported"),
        ("no_rope_layers", json!([1, 0]), "is too short"),
    ] {
        let error = refusal("smollm3", field, value);
        assert!(error.contains(field) && error.contains(cause), "{error}");
    }
}
