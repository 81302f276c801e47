//! Which configurations are served, and which are refused by name before any weight is needed.

use std::fs;
use std::path::Path;

use reflexd_model::Checkpoint;
use serde_json::{Value, json};
use tempfile::TempDir;

/// A tiny checkpoint's weights, with some fields of its text model's configuration changed.
fn changed(model: &str, changes: Value) -> TempDir {
    let tiny = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../models/tiny")
        .join(model);
    let whole: Value =
        serde_json::from_slice(&fs::read(tiny.join("config.json")).unwrap()).unwrap();
    let mut config = whole.get("text_config").unwrap_or(&whole).clone();
    for (field, value) in changes.as_object().unwrap() {
        config[field] = value.clone();
    }
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let weights = "model.safetensors";
    fs::copy(tiny.join(weights), folder.path().join(weights)).unwrap();
    folder
}

#[track_caller]
fn assert_refused(folder: &TempDir, cause: &str) {
    let error = Checkpoint::check_config(folder.path()).unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn only_a_dense_granite_with_rope_is_served() {
    let partial = json!({"rope_type": "proportional", "partial_rotary_factor": 0.5});
    for (changes, cause) in [
        (
            json!({"layer_types": ["mamba", "attention"]}),
            "Mamba layers",
        ),
        (json!({"num_local_experts": 64}), "with experts"),
        (json!({"num_local_experts": null}), "with experts"),
        (json!({"position_embedding_type": "nope"}), "without RoPE"),
        (json!({"rope_scaling": partial}), "partial RoPE"),
        (json!({"logits_scaling": 0}), "`logits_scaling` cannot be 0"),
    ] {
        assert_refused(&changed("granitemoehybrid", changes), cause);
    }
}

#[test]
fn a_smollm3_with_a_window_or_too_few_marks_is_refused() {
    let windowed = json!({"use_sliding_window": true, "sliding_window": 64});
    assert_refused(
        &changed("smollm3", windowed),
        "`sliding_window` is not supported",
    );
    let short = json!({"no_rope_layers": [1, 0]});
    assert_refused(&changed("smollm3", short), "`no_rope_layers` is too short");
}

#[test]
fn a_configuration_that_is_a_list_is_refused() {
    let folder = TempDir::new().unwrap();
    fs::write(
        folder.path().join("config.json"),
        r#"["llama", null, null]"#,
    )
    .unwrap();
    assert_refused(&folder, "must hold a JSON object");
}

#[test]
fn fields_that_change_nothing_are_not_refused() {
    for (model, changes) in [
        ("smollm3", json!({"use_sliding_window": true})),
        ("gemma4", json!({"sliding_window": i32::MAX})),
        (
            "qwen3_moe",
            json!({"use_sliding_window": true, "layer_types": []}),
        ),
        (
            "qwen3",
            json!({"rope_parameters": {"full_attention": null}}),
        ),
    ] {
        Checkpoint::open(changed(model, changes).path()).unwrap();
    }
}

#[test]
fn yarn_applies_beside_parameters_for_each_type_of_layer() {
    let changes = json!({
        "rope_parameters": {"full_attention": {"rope_theta": 1e6}},
        "rope_scaling": {"rope_type": "yarn", "factor": 4},
    });
    let checkpoint = Checkpoint::open(changed("qwen3", changes).path()).unwrap();
    assert_eq!(checkpoint.config.trained_context, 4 * 1024);
}

#[test]
fn a_negative_epsilon_is_refused() {
    let folder = changed("llama", json!({"rms_norm_eps": -1}));
    assert_refused(&folder, "`rms_norm_eps` cannot be -1");
}

#[test]
fn tensors_that_the_family_does_not_read_are_listed() {
    let folder = changed("qwen3", json!({"model_type": "llama"}));
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let unused = checkpoint.unused_tensors();
    assert_eq!(unused.len(), 4);
    assert_eq!(unused[0], "model.layers.0.self_attn.k_norm.weight");
}
