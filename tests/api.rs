//! What each request field does.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::support::{Expected, Server, copy_of, edit_json, merged, serve};

const END_TOKEN: &str = "2";

fn hello(more: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hello"}]);
    let body = json!({"messages": messages, "max_tokens": 20, "seed": 1});
    merged(body, more)
}

fn choices(reply: &Value) -> &[Value] {
    reply["choices"].as_array().unwrap()
}

fn content(reply: &Value) -> &str {
    reply["choices"][0]["message"]["content"].as_str().unwrap()
}

/// The reason that the first choice finished, and the number of tokens generated.
fn outcome(reply: &Value) -> (&str, u64) {
    let reason = reply["choices"][0]["finish_reason"].as_str().unwrap();
    let tokens = reply["usage"]["completion_tokens"].as_u64().unwrap();
    (reason, tokens)
}

#[test]
fn health_and_models_describe_the_server() {
    let server = Server::tiny("llama", &["--context", "100"]);
    assert_eq!(server.get("/health").0, 200);
    let list = server.get_ok("/v1/models");
    assert!(list["data"][0]["id"].as_str().unwrap().ends_with("llama"));
    assert_eq!(list["data"][1], server.get_ok("/v1/models/local"));
    assert_eq!(list["data"][1]["max_model_len"], 100);

    let (_, unknown) = server.get("/v1/models/other");
    assert_eq!(unknown["error"]["code"], "model_not_found");
}

#[test]
fn a_stream_adds_up_to_the_unstreamed_reply() {
    let server = Server::tiny("qwen3", &[]);
    let body = hello(json!({
        "n": 3,
        "logprobs": true,
        "top_logprobs": 2,
        "stream_options": {"include_usage": true},
    }));
    // The first request fills the cache, so that the other two report the same usage.
    server.chat(body.clone());
    let whole = server.chat(body.clone());
    let mut chunks = server.stream("/v1/chat/completions", body);
    let last = chunks.pop().unwrap();
    assert_eq!(last["usage"], whole["usage"]);
    assert_eq!(last["choices"], json!([]));
    assert_eq!(choices(&whole).len(), 3);

    for (index, choice) in choices(&whole).iter().enumerate() {
        let own: Vec<&Value> = chunks
            .iter()
            .map(|chunk| &chunk["choices"][0])
            .filter(|own| own["index"] == index)
            .collect();
        let text: String = own
            .iter()
            .filter_map(|own| own["delta"]["content"].as_str())
            .collect();
        let logprobs: Value = own
            .iter()
            .filter_map(|own| own["logprobs"]["content"].as_array())
            .flatten()
            .cloned()
            .collect();
        assert_eq!(own[0]["delta"]["role"], "assistant");
        assert_eq!(json!(text), choice["message"]["content"]);
        assert_eq!(logprobs, choice["logprobs"]["content"]);
        assert_eq!(own[own.len() - 1]["finish_reason"], choice["finish_reason"]);
    }

    for chunk in server.stream("/v1/completions", json!({"prompt": "a"})) {
        assert_eq!(chunk.get("usage"), None);
        assert_eq!(choices(&chunk).len(), 1);
    }
}

#[test]
fn a_seed_repeats_and_choices_differ() {
    let server = Server::tiny("llama", &[]);
    let forks = server.chat(hello(json!({"n": 4, "ignore_eos": true})));
    let single = server.chat(hello(json!({"ignore_eos": true})));
    assert_eq!(content(&forks), content(&single));

    let messages: HashSet<_> = choices(&forks)
        .iter()
        .map(|choice| &choice["message"])
        .collect();
    assert_eq!(messages.len(), 4);
    assert_eq!(
        forks["usage"]["prompt_tokens"],
        single["usage"]["prompt_tokens"]
    );
    assert_eq!(forks["usage"]["completion_tokens"], 80);

    let unseeded = || server.chat(hello(json!({"seed": null, "ignore_eos": true})));
    assert_ne!(content(&unseeded()), content(&unseeded()));

    let equal_prompts_get_equal_replies = |seed: Value| {
        let body = json!({"prompt": ["a", "a"], "seed": seed, "ignore_eos": true});
        let reply = server.complete(body);
        reply["choices"][0]["text"] == reply["choices"][1]["text"]
    };

    assert!(equal_prompts_get_equal_replies(json!(1)));
    assert!(!equal_prompts_get_equal_replies(json!(null)));
}

#[test]
fn each_sampling_field_reaches_the_sampler() {
    let server = Server::tiny("llama", &[]);
    let reply = |more| {
        let body = hello(json!({"max_tokens": 60, "ignore_eos": true}));
        content(&server.chat(merged(body, more))).to_owned()
    };

    let greedy = reply(json!({"temperature": 0}));
    assert_ne!(reply(json!({"top_k": -1})), greedy);
    let filters = [
        json!({"top_k": 1}),
        json!({"top_p": 0.001}),
        json!({"min_p": 1}),
    ];
    for filter in filters {
        assert_eq!(reply(filter), greedy);
    }

    let penalties = [
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
    ];
    for penalty in penalties {
        assert_ne!(
            reply(json!({"temperature": 0, penalty: 2})),
            greedy,
            "{penalty}"
        );
    }
}

#[test]
fn an_end_token_ends_the_reply_unless_it_is_ignored() {
    let server = Server::tiny("llama", &[]);
    let ended = server.chat(hello(json!({"logit_bias": {END_TOKEN: 100}})));
    assert_eq!(content(&ended), "");
    assert_eq!(outcome(&ended), ("stop", 1));

    let ignored = server.chat(hello(json!({
        "logit_bias": {END_TOKEN: 100},
        "ignore_eos": true,
        "logprobs": true,
    })));
    assert_eq!(outcome(&ignored), ("length", 20));
    assert!(!ignored.to_string().contains("<|im_end|>"));
}

#[test]
fn any_of_the_generation_configs_end_tokens_ends_the_reply() {
    let folder = copy_of("llama");
    let config = folder.path().join("generation_config.json");
    edit_json(&config, json!({"eos_token_id": [70, 71, 9999]}));
    let server = Server::start(&mut serve(folder.path(), &[]));

    let reply = server.chat(hello(json!({"logit_bias": {"71": 100}})));
    assert_eq!(content(&reply), "");
    assert_eq!(outcome(&reply), ("stop", 1));
}

#[test]
fn a_stop_string_is_cut_even_across_tokens() {
    let server = Server::tiny("qwen2", &[]);
    let expected = Expected::of("qwen2");
    let body = json!({
        "messages": expected.messages,
        "max_tokens": 24,
        "stop": ["never said", "o Deriv"],
    });
    assert!(expected.reply_text.starts_with(" to Derivative"));

    let reply = server.chat(body.clone());
    assert_eq!(content(&reply), " t");
    assert_eq!(outcome(&reply), ("stop", 2));

    let chunks = server.stream("/v1/chat/completions", body);
    let streamed: String = chunks
        .iter()
        .filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str())
        .collect();
    assert_eq!(streamed, " t");
}

#[test]
fn a_control_token_can_be_a_stop_string() {
    let server = Server::tiny("llama", &[]);
    let body = hello(json!({"logit_bias": {"1": 100}}));
    assert_eq!(outcome(&server.chat(body.clone())), ("length", 20));

    let stopped = server.chat(merged(body, json!({"stop": "<|im_start|>"})));
    assert_eq!(outcome(&stopped), ("stop", 1));
}

#[test]
fn reply_length_is_clamped_by_the_flag_and_the_context() {
    let server = Server::tiny("llama", &["--max-output-tokens", "6", "--context", "40"]);
    let length = |prompt_tokens: usize, max_tokens: Value| {
        let body = json!({
            "prompt": vec![5; prompt_tokens],
            "max_tokens": max_tokens,
            "ignore_eos": true,
        });
        let reply = server.complete(body);
        let (reason, tokens) = outcome(&reply);
        assert_eq!(reason, "length");
        tokens
    };

    assert_eq!(length(3, json!(2)), 2);
    assert_eq!(length(3, json!(null)), 6);
    assert_eq!(length(3, json!(1e30)), 6);
    assert_eq!(length(37, json!(5)), 3);
    assert_eq!(length(39, json!(5)), 1);
    assert_eq!(length(40, json!(0)), 0);

    let reply = server.chat(hello(
        json!({"max_completion_tokens": 4, "ignore_eos": true}),
    ));
    assert_eq!(reply["usage"]["completion_tokens"], 4);
}

#[test]
fn content_arrays_the_developer_role_and_unknown_fields_change_nothing() {
    let server = Server::tiny("llama", &[]);
    let parts = json!([
        {"type": "text", "text": "Be brief."},
        {"type": "text", "text": "Be kind.", "cache_control": {}},
    ]);
    let plain = hello(json!({
        "messages": [{"role": "system", "content": "Be brief.\nBe kind."}],
        "logprobs": true,
    }));
    let fancy = json!({
        "messages": [{"role": "developer", "content": parts, "name": "x"}],
        "model": "any-name",
        "store": false,
        "prompt_cache_key": "k",
        "tools": [],
        "stop": null,
        "response_format": {"type": "text"},
    });
    assert_eq!(
        server.chat(merged(plain.clone(), fancy))["choices"],
        server.chat(plain)["choices"]
    );
}

#[test]
fn completions_take_text_ids_and_batches() {
    let server = Server::tiny("llama", &[]);
    let expected = Expected::of("llama");
    let greedy =
        |prompt| server.complete(json!({"prompt": prompt, "temperature": 0, "max_tokens": 24}));
    assert_eq!(
        greedy(json!(expected.prompt))["choices"][0]["text"],
        expected.reply_text
    );

    // In a raw prompt a control token is one token.
    assert_eq!(
        greedy(json!("<|im_start|>"))["choices"],
        greedy(json!([1]))["choices"]
    );

    let batch = greedy(json!([[1], expected.prompt]));
    assert_eq!(batch["choices"][1]["index"], 1);
    assert_eq!(batch["choices"][1]["text"], expected.reply_text);
    assert_eq!(batch["usage"]["prompt_tokens"], 1 + expected.prompt.len());
}

#[test]
fn echo_scores_the_prompt_and_gives_offsets_into_the_text() {
    let server = Server::tiny("mistral", &[]);
    let reply = server.complete(json!({
        "prompt": "the 🦀 of",
        "echo": true,
        "logprobs": 1,
        "max_tokens": 1,
        "logit_bias": {"70": 100},
    }));
    let choice = &reply["choices"][0];
    let logprobs = &choice["logprobs"];
    assert_eq!(choice["text"], "the 🦀 ofA");

    let crab = ["f0", "9f", "a6", "80"].map(|byte| format!("bytes:\\x{byte}"));
    assert_eq!(
        logprobs["tokens"],
        json!([
            "<s>", " the", " ", crab[0], crab[1], crab[2], crab[3], " of", "A"
        ])
    );
    assert_eq!(logprobs["text_offset"], json!([0, 0, 3, 4, 4, 4, 4, 5, 8]));
    assert!(logprobs["token_logprobs"][0].is_null());
    assert!(logprobs["token_logprobs"][8].as_f64().unwrap() < -1.0);
    assert_eq!(
        logprobs["top_logprobs"][8]["A"],
        logprobs["token_logprobs"][8]
    );
}

#[test]
fn streamed_text_is_the_decoding_of_all_its_bytes_together() {
    // Byte tokens start at id 5 here. Drawn at random, these make whole emoji, broken ones and
    // stray bytes.
    let bias: Value = [0xf0, 0x9f, 0xa6]
        .into_iter()
        .map(|byte| ((5 + byte).to_string(), json!(100)))
        .collect();
    let body =
        hello(json!({"max_tokens": 400, "temperature": 2, "logit_bias": bias, "logprobs": true}));
    let chunks = Server::tiny("mistral", &[]).stream("/v1/chat/completions", body);
    let deltas: Vec<&Value> = chunks.iter().map(|chunk| &chunk["choices"][0]).collect();
    let text: String = deltas
        .iter()
        .filter_map(|own| own["delta"]["content"].as_str())
        .collect();
    let bytes: Vec<u8> = deltas
        .iter()
        .filter_map(|own| own["logprobs"]["content"][0]["bytes"][0].as_u64())
        .map(|byte| byte as u8)
        .collect();
    assert_eq!(text, String::from_utf8_lossy(&bytes));
    assert!(text.contains('\u{fffd}'), "{text}");
    assert!(
        text.chars().any(|character| character.len_utf8() == 4),
        "{text}"
    );
}
