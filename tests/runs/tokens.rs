//! The exact tokens of local replies, in replies and in the export for reinforcement learning.

use serde_json::{Value, json};

use super::{CHAT, FEEDBACK, assistant, column, lines, run_of, storing, user};
use crate::accuracy::assert_within;
use crate::support::{Expected, MockResponse, Server, Setup, Upstream, merged};

const COMPLETIONS: &str = "/v1/completions";

fn items(list: &Value) -> Vec<Value> {
    list.as_array().cloned().unwrap_or_default()
}

fn numbers(values: &[Value]) -> Vec<f32> {
    values
        .iter()
        .map(|each| each.as_f64().unwrap() as f32)
        .collect()
}

/// One member of the chunks of a choice, joined.
fn streamed(chunks: &[Value], index: usize, member: &str) -> Value {
    let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
    let own = choices.filter(|choice| choice["index"] == index);
    own.flat_map(|choice| items(&choice[member])).collect()
}

/// The entries of a segment's list where its loss mask is one.
fn drawn(segment: &Value, member: &str) -> Vec<Value> {
    let entries = items(&segment[member]);
    let mask = items(&segment["loss_mask"]);
    assert_eq!(entries.len(), mask.len());
    let masked = entries.into_iter().zip(mask).filter(|(_, bit)| *bit == 1);
    masked.map(|(entry, _)| entry).collect()
}

#[test]
fn return_token_ids_gives_those_of_transformers_where_vllm_has_them() {
    let expected = Expected::of("llama");
    let server = Server::tiny("llama", &[]);
    let options = json!({"temperature": 0, "max_tokens": expected.reply.len(), "n": 2});
    let plain = merged(options.clone(), json!({"messages": expected.messages}));
    assert!(!server.chat(plain.clone()).to_string().contains("token_ids"));

    let chat = merged(plain, json!({"return_token_ids": true}));
    let reply = server.chat(chat.clone());
    assert_eq!(reply["prompt_token_ids"], json!(expected.prompt));
    let chunks = server.stream(CHAT, chat);
    assert_eq!(chunks[0]["prompt_token_ids"], json!(expected.prompt));
    assert_eq!(chunks[0]["choices"][0]["delta"]["role"], "assistant");

    let text = merged(
        options,
        json!({"prompt": expected.prompt, "return_token_ids": true}),
    );
    let completion = server.complete(text.clone());
    let text_chunks = server.stream(COMPLETIONS, text);
    for index in 0..2 {
        let choice = &completion["choices"][index];
        assert_eq!(choice["prompt_token_ids"], json!(expected.prompt));
        assert_eq!(
            streamed(&text_chunks, index, "prompt_token_ids"),
            json!(expected.prompt)
        );
        for ids in [
            &reply["choices"][index]["token_ids"],
            &choice["token_ids"],
            &streamed(&chunks, index, "token_ids"),
            &streamed(&text_chunks, index, "token_ids"),
        ] {
            assert_eq!(*ids, json!(expected.reply));
        }
    }
}

#[test]
fn exported_logprobs_are_those_of_transformers_whatever_the_sampling() {
    let expected = Expected::of("llama");
    let setup = storing("");
    let server = setup.start(&[]);
    let mut references = Vec::new();
    for length in (1..expected.tokens.len()).step_by(expected.tokens.len() / 8) {
        // The bias forces the token that the model finds only third likeliest.
        let (token, logprob) = expected.top[length - 1][2];
        references.push(logprob);
        server.complete(json!({
            "prompt": expected.tokens[..length],
            "max_tokens": 1,
            "temperature": 0.3,
            "logit_bias": {token.to_string(): 100},
            "reflexd": {"run": "r"},
        }));
    }

    let rollouts = lines(&setup, &["export", "--format", "rl"]);
    let segments = items(&rollouts[0]["segments"]);
    let exported: Vec<Value> = segments
        .iter()
        .flat_map(|each| drawn(each, "logprobs"))
        .collect();
    assert_within(0.02, &numbers(&exported), &references, "the export");
}

#[test]
fn a_run_has_a_segment_for_each_history_with_every_token_that_was_drawn() {
    let setup = storing("");
    let server = setup.start(&[]);
    let token = |text: &str| server.post_ok("/tokenize", json!({"prompt": text}))["tokens"].take();
    let letter = items(&token("x")).pop().unwrap();
    let end = items(&token("<|im_end|>")).pop().unwrap();
    // The model writes the letter, and with that penalized it ends its turn.
    let script = json!({
        "logit_bias": {letter.to_string(): 100, end.to_string(): 60},
        "frequency_penalty": 2,
        "temperature": 0,
        "return_token_ids": true,
        "logprobs": true,
        "reflexd": {"run": "r", "task": "letters"},
    });
    let ask = |messages: Value| server.chat(merged(script.clone(), json!({"messages": messages})));

    let first = ask(json!([user("Hi")]));
    let text = first["choices"][0]["message"]["content"].as_str().unwrap();
    let second = ask(json!([user("Hi"), assistant(text), user("On.")]));
    let third = ask(json!([user("A summary."), user("On.")]));
    server.post_ok(FEEDBACK, json!({"run": "r", "reward": 0.5}));

    let rollouts = lines(&setup, &["export", "--format", "rl"]);
    assert_eq!(column(&rollouts, "reward"), json!([0.5]));
    assert_eq!(rollouts[0]["version"], 1);
    let segments = items(&rollouts[0]["segments"]);
    assert_eq!(column(&segments, "truncated"), json!([false, false]));
    for (segment, replies) in segments.iter().zip([vec![&first, &second], vec![&third]]) {
        let last = replies.last().unwrap();
        let whole = [
            items(&last["prompt_token_ids"]),
            items(&last["choices"][0]["token_ids"]),
        ];
        assert_eq!(items(&segment["token_ids"]), whole.concat());

        let choices = || replies.iter().map(|reply| &reply["choices"][0]);
        let ids: Vec<Value> = choices()
            .flat_map(|each| items(&each["token_ids"]))
            .collect();
        assert_eq!(ids.last(), Some(&end));
        assert_eq!(drawn(segment, "token_ids"), ids);
        let scores: Vec<Value> = choices()
            .flat_map(|each| items(&each["logprobs"]["content"]))
            .collect();
        let shown = items(&column(&scores, "logprob"));
        assert_eq!(numbers(&drawn(segment, "logprobs")), numbers(&shown));

        assert_eq!(segment["weights"]["model"], first["model"]);
        assert_eq!(
            segment["weights"]["fingerprint"].as_str().unwrap().len(),
            64
        );
    }

    let quantized = setup.start(&["--quant", "q8_0"]);
    quantized.chat(json!({"messages": [user("Hi")], "max_tokens": 1}));
    let other = &lines(&setup, &["export", "--format", "rl"])[1]["segments"][0];
    assert_ne!(other["weights"], segments[0]["weights"]);
    assert_eq!(other["truncated"], true);
}

#[test]
fn storing_changes_neither_the_reply_nor_the_cache_nor_the_drafting() {
    let setups = [storing("disk_cache = 0"), Setup::new("disk_cache = 0")];
    let [stored, plain] = setups.map(|setup| {
        let server = setup.start(&[]);
        let messages = json!([user(&"Say this again. ".repeat(8))]);
        let body = json!({"messages": messages, "max_tokens": 40, "seed": 1, "ignore_eos": true});
        let chunks = server.stream(CHAT, body.clone());
        let whole = server.chat(body);
        let echoed = json!({"prompt": "Say this again. ".repeat(8), "echo": true, "seed": 1});
        server.complete(echoed.clone());
        let echo = server.complete(echoed);
        assert!(server.metric("accepted_tokens") > 0.0);
        assert!(echo["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() > Some(0));
        let replies = [chunks, vec![whole, echo]].concat();
        (column(&replies, "choices"), column(&replies, "usage"))
    });
    assert_eq!(stored, plain);
}

#[test]
fn a_draft_is_stored_with_its_tokens_whether_it_is_kept_or_rejected() {
    let expected = Expected::of("llama");
    let setup = storing(&Upstream::healthy().config("frontier", ""));
    let server = setup.start(&[]);
    let step = |policy: &str| {
        let reply = server.chat(json!({
            "model": "auto",
            "messages": expected.messages,
            "temperature": 0,
            "max_tokens": expected.reply.len(),
            "reflexd": {"policy": policy},
        }));
        assert!(!reply.to_string().contains("token_ids"));
        lines(&setup, &["show", run_of(&reply), "--step", "1"]).remove(0)
    };

    let kept = step("local");
    assert_eq!(kept["rejected_drafts"], json!([]));
    let escalated = step("balanced");
    assert_eq!(escalated["tier"], "frontier");
    assert_eq!(escalated["choices"][0].get("token_ids"), None);
    for draft in [&kept["choices"][0], &escalated["rejected_drafts"][0]] {
        assert_eq!(draft["prompt_token_ids"], json!(expected.prompt));
        assert_eq!(draft["token_ids"], json!(expected.reply));
        assert_eq!(items(&draft["logprobs"]).len(), expected.reply.len());
    }
    // The rejected draft took no part in its run.
    assert_eq!(lines(&setup, &["export", "--format", "rl"]).len(), 1);
}

#[test]
fn a_draft_that_stands_in_for_an_upstream_is_stored_once_and_one_that_cannot_is_still_stored() {
    let upstream = Upstream::always(MockResponse::error(400, "No."));
    let setup = storing(&upstream.config("frontier", ""));
    let body = json!({"model": "auto", "messages": [user("Hi")], "max_tokens": 3, "stream": true});
    for (on_failure, status, choices, drafts) in [("degrade", 200, 1, 0), ("error", 400, 0, 1)] {
        let server = setup.start(&["--on-failure", on_failure]);
        let response = server.send("POST", CHAT, &[], body.to_string());
        assert_eq!(response.status(), status);
        let run = response.headers()["x-reflexd-run"]
            .to_str()
            .unwrap()
            .to_owned();
        response.text().unwrap();

        let step = &lines(&setup, &["show", &run, "--step", "1"])[0];
        assert_eq!(items(&step["choices"]).len(), choices);
        assert_eq!(items(&step["rejected_drafts"]).len(), drafts);
    }
}

#[test]
fn an_adapters_tokens_are_stored_under_its_name_and_content() {
    let setup = storing("");
    let server = setup.start(&["--lora", &crate::adapters::flag("tuned", "llama")]);
    for model in ["local", "tuned"] {
        let body = json!({"model": model, "messages": [user("Hello")], "max_tokens": 2});
        server.post_ok(&format!("/runs/both{CHAT}"), body);
    }

    let exported = lines(&setup, &["export", "--format", "rl"]);
    let [base, adapted] = [0, 1].map(|index| &exported[0]["segments"][index]["weights"]);
    assert_eq!(base["adapter"], Value::Null);
    assert_eq!(adapted["adapter"]["name"], "tuned");
    assert_eq!(adapted["adapter"]["digest"].as_str().unwrap().len(), 64);
    assert_eq!(adapted["model"], base["model"]);
    assert_eq!(adapted["fingerprint"], base["fingerprint"]);
}
