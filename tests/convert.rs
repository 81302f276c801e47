//! `reflexd convert`, on the tiny checkpoints. `tests/python/test_convert.py` has a real one.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assertions::assert_contains;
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

/// Converts a model on the text of the licence. Returns the new folder and the printed report.
fn converted(architecture: &str, flags: &[&str]) -> (TempDir, String) {
    let out = TempDir::new().unwrap();
    let text = repository().join("LICENSE");
    let report = convert(architecture, &text, out.path(), flags).unwrap();
    (out, report)
}

/// The log-probability that a model gives to each of these tokens but the first.
fn token_logprobs(model: &Path, tokens: &[u32]) -> Vec<f64> {
    let server = Server::start(&mut serve(model, &[]));
    let body = json!({"prompt": tokens, "echo": true, "max_tokens": 0, "logprobs": 0});
    let reply = server.complete(body);
    let logprobs = reply["choices"][0]["logprobs"]["token_logprobs"]
        .as_array()
        .unwrap();
    logprobs.iter().filter_map(Value::as_f64).collect()
}

/// Between them, these models have biases, a window, scaled rotations, normalized heads, shards and
/// each type of weights.
#[test]
fn the_first_layer_converts_exactly() {
    let cases = [
        ("llama", "memory_layers, rope_scaling, further biases."),
        ("mistral", "memory_layers, head_dim, rope_scaling."),
        ("qwen2", "memory_layers."),
        ("qwen3", "memory_layers, head_dim, qk_norm_eps."),
    ];
    for (architecture, extensions) in cases {
        let source = copy_of(architecture);
        edit_json(
            &source.path().join("config.json"),
            json!({"use_sliding_window": false}),
        );
        let (out, report) = converted(
            source.path().to_str().unwrap(),
            &["--layers", "1", "--max-tokens", "1000"],
        );
        assert_contains(&report, "1 of 2 layers (numbers [0])");
        assert_contains(&report, "(1.00 times)");
        assert_contains(&report, extensions);
        assert!(!report.contains("must begin"), "{report}");

        let tokens = Expected::of(architecture).tokens;
        let ours = token_logprobs(out.path(), &tokens);
        let original = token_logprobs(source.path(), &tokens);
        assert_eq!(ours.len(), 599);
        assert_eq!(original.len(), 599);

        let worst = ours
            .iter()
            .zip(&original)
            .map(|(a, b)| (a - b).abs())
            .fold(0.0, f64::max);
        assert!(worst < 0.02, "{architecture} is off by {worst}");
    }
}

#[test]
fn a_whole_conversion_has_no_value_projection_and_opens_every_prompt_alike() {
    let (out, report) = converted("qwen3", &[]);
    assert_contains(&report, "Converted 2 of 2 layers, ");
    assert_contains(&report, "begin with \"<|im_start|>\"");

    let weights = fs::read(out.path().join("model.safetensors")).unwrap();
    let header = String::from_utf8_lossy(&weights);
    assert_contains(&header, "model.layers.1.attn.m_proj.weight");
    assert!(!header.contains("v_proj"));

    let server = Server::start(&mut serve(out.path(), &["--tables", "file"]));
    let tokenized = server.post_ok("/tokenize", json!({"prompt": "the"}));
    assert_eq!(tokenized["tokens"][0], 1);

    let expected = Expected::of("qwen3");
    let body = json!({"messages": expected.messages, "max_tokens": 2, "ignore_eos": true});
    assert_eq!(
        server.chat(body)["usage"]["prompt_tokens"],
        expected.prompt.len()
    );
}

#[test]
fn what_cannot_be_converted_is_refused_and_leaves_nothing_behind() {
    let folder = TempDir::new().unwrap();
    let license = repository().join("LICENSE");
    let out = folder.path().join("out");
    let text = folder.path().join("text");
    let assert_refused = |architecture, text: &Path, out: &Path, flags: &[&str], cause: &str| {
        let line = convert(architecture, text, out, flags).unwrap_err();
        assert_contains(&line, cause);
    };

    assert_refused("llama", &text, &out, &[], "text: No such file");
    fs::write(&text, b"one\ncaf\xe9").unwrap();
    assert_refused("llama", &text, &out, &[], "text: line 2: this is not UTF-8");

    fs::write(&text, b"o\0n\0e\0").unwrap();
    assert_refused("llama", &text, &out, &[], "it has NUL bytes");
    assert_refused("llama", &license, folder.path(), &[], "is not empty");

    let cases: [(&str, &[&str], &str); 6] = [
        (
            "llama",
            &["--max-tokens", "999"],
            "--max-tokens gives 999 tokens; at least 1000 are needed",
        ),
        ("llama", &["--layers", "3"], "the model has 2"),
        ("gemma4", &[], "only llama, mistral, qwen2 and qwen3"),
        ("qwen3_moe", &[], "only llama, mistral, qwen2 and qwen3"),
        ("llama/model-BF16.gguf", &[], "only safetensors"),
        (
            "qwen2",
            &[],
            "only some of its layers have a sliding window",
        ),
    ];
    for (architecture, flags, cause) in cases {
        assert_refused(architecture, &license, &out, flags, cause);
    }

    // Only the text is there.
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
