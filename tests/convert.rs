//! `reflexd convert`, on the tiny checkpoints. `tests/python/test_convert.py` has a real one.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Expected, Server, binary, copy_of, edit_json, outcome, repository, serve, tiny,
};

fn convert(architecture: &str, text: &Path, out: &Path, flags: &[&str]) -> Result<String, String> {
    let mut command = binary();
    command
        .arg("convert")
        .arg(tiny(architecture))
        .arg("--text")
        .arg(text)
        .arg("--out")
        .arg(out)
        .args(flags);
    outcome(command.env("REFLEXD_LOG", "off"))
}

fn converted(architecture: &str, flags: &[&str]) -> (TempDir, String) {
    let out = TempDir::new().unwrap();
    let report = convert(
        architecture,
        &repository().join("LICENSE"),
        out.path(),
        flags,
    )
    .unwrap();
    (out, report)
}

/// Between them they have biases, a window, scaled rotations, normalized heads, shards and each type of weights.
#[test]
fn the_first_layer_converts_exactly() {
    for (architecture, extensions) in [
        ("llama", "memory_layers, rope_scaling, further biases."),
        ("mistral", "memory_layers, head_dim, rope_scaling."),
        ("qwen2", "memory_layers."),
        ("qwen3", "memory_layers, head_dim, qk_norm_eps."),
    ] {
        let source = copy_of(architecture);
        edit_json(
            &source.path().join("config.json"),
            json!({"use_sliding_window": false}),
        );
        let (out, report) = converted(
            source.path().to_str().unwrap(),
            &["--layers", "1", "--max-tokens", "1000"],
        );
        assert!(
            report.contains("1 of 2 layers (numbers [0])") && report.contains("(1.00 times)"),
            "{report}"
        );
        assert!(
            report.contains(extensions) && !report.contains("must begin"),
            "{report}"
        );
        let body = json!({"prompt": Expected::of(architecture).tokens, "echo": true, "max_tokens": 0, "logprobs": 0});
        let [ours, original] = [out.path(), source.path()].map(|model| {
            let scores = Server::start(&mut serve(model, &[])).complete(body.clone())["choices"][0]
                ["logprobs"]
                .take();
            scores["token_logprobs"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(Value::as_f64)
                .collect::<Vec<_>>()
        });
        assert_eq!(original.len(), 599);
        let worst = ours
            .iter()
            .zip(&original)
            .map(|(a, b)| (a - b).abs())
            .fold(0.0, f64::max);
        assert!(
            ours.len() == 599 && worst < 0.02,
            "{architecture} is off by {worst}"
        );
    }
}

#[test]
fn a_whole_conversion_has_no_value_projection_and_opens_every_prompt_alike() {
    let (out, report) = converted("qwen3", &[]);
    assert!(
        report.contains("Converted 2 of 2 layers, ")
            && report.contains("begin with \"<|im_start|>\""),
        "{report}"
    );
    let weights = fs::read(out.path().join("model.safetensors")).unwrap();
    let header = String::from_utf8_lossy(&weights);
    assert!(header.contains("model.layers.1.attn.m_proj.weight") && !header.contains("v_proj"));
    let server = Server::start(&mut serve(out.path(), &["--tables", "file"]));
    assert_eq!(
        server.post("/tokenize", json!({"prompt": "the"})).1["tokens"][0],
        1
    );
    let reply = server.chat(
        json!({"messages": Expected::of("qwen3").messages, "max_tokens": 2, "ignore_eos": true}),
    );
    assert_eq!(
        reply["usage"]["prompt_tokens"],
        Expected::of("qwen3").prompt.len()
    );
}

#[test]
fn what_cannot_be_converted_is_refused_and_leaves_nothing_behind() {
    let (folder, license) = (TempDir::new().unwrap(), repository().join("LICENSE"));
    let (out, text) = (folder.path().join("out"), folder.path().join("text"));
    let assert_refused = |architecture, text: &Path, out: &Path, flags: &[&str], cause: &str| {
        let line = convert(architecture, text, out, flags).unwrap_err();
        assert!(line.contains(cause), "{line}");
    };
    assert_refused("llama", &text, &out, &[], "text: No such file");
    fs::write(&text, b"one\ncaf\xe9").unwrap();
    assert_refused("llama", &text, &out, &[], "text: line 2: this is not UTF-8");
    fs::write(&text, b"o\0n\0e\0").unwrap();
    assert_refused("llama", &text, &out, &[], "it has NUL bytes");
    assert_refused("llama", &license, folder.path(), &[], "is not empty");
    assert_refused(
        "llama",
        &license,
        &out,
        &["--max-tokens", "999"],
        "--max-tokens gives 999 tokens; at least 1000 are needed",
    );
    assert_refused(
        "llama",
        &license,
        &out,
        &["--layers", "3"],
        "the model has 2",
    );
    assert_refused(
        "gemma4",
        &license,
        &out,
        &[],
        "only llama, mistral, qwen2 and qwen3",
    );
    assert_refused(
        "qwen3_moe",
        &license,
        &out,
        &[],
        "only llama, mistral, qwen2 and qwen3",
    );
    assert_refused(
        "llama/model-BF16.gguf",
        &license,
        &out,
        &[],
        "only safetensors",
    );
    assert_refused(
        "qwen2",
        &license,
        &out,
        &[],
        "only some of its layers have a sliding window",
    );
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
