//! Filling in the middle, on a tiny model that is given the tokens for it.
//! `tests/python/test_infill.py` compares a released model with llama.cpp.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assertions::assert_contains;
use crate::support::{Server, Setup, copy_of, merged, serve};

/// As in Qwen's files, these are not marked as special.
const MARKERS: [&str; 5] = [
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|repo_name|>",
    "<|file_sep|>",
];

fn start() -> (Server, TempDir) {
    let folder = copy_of("llama");
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (index, content) in MARKERS.into_iter().enumerate() {
        let changes = json!({"id": 400 + index, "content": content, "special": false});
        added.push(merged(added[0].clone(), changes));
    }
    fs::write(&path, tokenizer.to_string()).unwrap();
    (Server::start(&mut serve(folder.path(), &[])), folder)
}

fn infill(more: Value) -> Value {
    let body =
        json!({"input_prefix": "def a(", "input_suffix": "):", "n_predict": 12, "temperature": 0});
    merged(body, more)
}

#[test]
fn both_routes_write_the_prompt_that_llama_cpp_does() {
    let (server, _folder) = start();
    let by_hand = |files: &str| {
        let prompt = format!(
            "<|repo_name|>myproject\n{files}<|file_sep|>filename\n\
             <|fim_prefix|>def a(<|fim_suffix|>):<|fim_middle|>"
        );
        server
            .complete(json!({"prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 3}))
    };

    let body = json!({"prompt": "def a(", "suffix": "):", "max_tokens": 12, "temperature": 0, "logprobs": 3});
    assert_eq!(server.complete(body)["choices"], by_hand("")["choices"]);

    let extra = json!({"input_extra": [{"filename": "b.py", "text": "b"}, {"text": "c"}]});
    let expected = by_hand("<|file_sep|>b.py\nb<|file_sep|>tmp\nc");
    let reply = server.post_ok("/infill", infill(extra.clone()));
    let prompt_tokens = expected["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(reply["content"], expected["choices"][0]["text"]);
    assert_eq!(reply["tokens_evaluated"], prompt_tokens);
    assert_eq!(reply["tokens_cached"], prompt_tokens - 1);

    let chunks = server.stream("/infill", infill(extra));
    let streamed: String = chunks
        .iter()
        .map(|chunk| chunk["content"].as_str().unwrap())
        .collect();
    assert_eq!(reply["content"], streamed);
    assert_eq!(chunks.last().unwrap()["stop_type"], "limit");
}

#[test]
fn the_start_of_another_file_ends_the_middle() {
    let (server, _folder) = start();
    let reply = server.post_ok("/infill", infill(json!({"logit_bias": {"404": 100}})));
    assert_eq!(reply["content"], "");
    assert_eq!(reply["stop_type"], "eos");
}

#[test]
fn a_request_that_names_none_of_several_models_gets_the_first_that_can_fill_in() {
    let (_, folder) = start();
    let table = format!("[[models]]\nname = 'filler'\nmodel = {:?}", folder.path());
    let server = Setup::new(&table).start(&[]);
    assert_eq!(
        server.post_ok("/infill", infill(json!({})))["model"],
        "filler"
    );
}

#[test]
fn a_marker_in_the_file_is_text() {
    let (server, _folder) = start();
    let tokens = |prefix: &str| {
        let reply = server.post_ok(
            "/infill",
            infill(json!({"input_prefix": prefix, "n_predict": 0})),
        );
        reply["tokens_evaluated"].as_u64().unwrap()
    };
    for marker in MARKERS.into_iter().chain(["<|im_end|>"]) {
        assert!(tokens(marker) > tokens("") + 4, "{marker}");
    }
}

#[test]
fn other_files_make_room_and_the_edited_one_is_never_cut() {
    let (server, _folder) = start();
    let long = "a ".repeat(2000);
    let tokens = |extra: Value| {
        let mut reply = server.post_ok("/infill", infill(json!({"input_extra": extra})));
        reply["tokens_evaluated"].take()
    };
    assert_eq!(
        tokens(json!([{"text": long}, {"text": "c"}])),
        tokens(json!([{"text": "c"}]))
    );

    let (status, error) = server.post("/infill", infill(json!({"input_prefix": long})));
    assert_eq!(status, 400);
    assert_eq!(error["error"]["code"], "context_length_exceeded");
}

#[test]
fn what_cannot_be_filled_in_is_refused_with_its_cause() {
    let server = Server::tiny("llama", &[]);
    for (path, body, cause) in [
        ("/infill", infill(json!({})), "has no tokens for filling in"),
        ("/infill", json!({"input_prefix": "a"}), "input_suffix"),
        (
            "/infill",
            infill(json!({"input_extra": [{}]})),
            "input_extra[0].text",
        ),
        ("/infill", infill(json!({"n_predict": -3})), "n_predict"),
        (
            "/v1/completions",
            json!({"prompt": ["a", "b"], "suffix": "c"}),
            "one text",
        ),
        (
            "/v1/completions",
            json!({"prompt": "a", "suffix": "c", "echo": true}),
            "`echo`",
        ),
    ] {
        let (status, error) = server.post(path, body);
        assert_eq!(status, 400);
        assert_contains(&error.to_string(), cause);
    }
}
