//! What a client gets from the cache on models that cannot resume just anywhere: recurrent ones, and those with windows.

use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::cache::cached;
use crate::support::{Expected, Server, with};

/// Like Qwen's, it drops the reasoning of replies before the last question, and opens a reply with what history lacks.
const TEMPLATE: &str = r#"
{%- set last = namespace(question=0) -%}
{%- for message in messages if message.role == "user" -%}{%- set last.question = message -%}{%- endfor -%}
{%- for message in messages -%}
{{- "<|im_start|>" + message.role + "\n" -}}
{%- if message == last.question -%}{%- set last.question = none -%}{%- endif -%}
{%- if message.role == "assistant" and last.question is none -%}{{- "(thought it over) " -}}{%- endif -%}
{{- message.content + "<|im_end|>\n" -}}
{%- endfor -%}
{{- "<|im_start|>assistant\n(thinking) " -}}"#;

/// Each cache holds only a fraction of the longest conversation here in its side pool.
const MODELS: [(&str, &str); 2] = [("qwen3_5", "8MiB"), ("gemma4_unified", "1MiB")];

fn start((model, memory): (&str, &str)) -> Server {
    let template = NamedTempFile::new().unwrap();
    fs::write(template.path(), TEMPLATE).unwrap();
    Server::tiny(
        model,
        &[
            "--context",
            "6000",
            "--kv-memory",
            memory,
            "--chat-template",
            template.path().to_str().unwrap(),
        ],
    )
}

fn message(role: &str, seed: u64, words: usize) -> Value {
    let mut rng = fastrand::Rng::with_seed(seed);
    let words: Vec<_> = (0..words)
        .map(|_| {
            rng.choice(["the", "of", "or", "Work", "License", "You"])
                .unwrap()
        })
        .collect();
    json!({"role": role, "content": format!("{seed} {}", words.join(" "))})
}

fn conversation(turns: u64) -> Vec<Value> {
    let turn = |turn: u64| {
        [
            message("assistant", 2 * turn, 60),
            message("user", 2 * turn + 1, 150),
        ]
    };
    [message("system", 100, 400), message("user", 101, 20)]
        .into_iter()
        .chain((0..turns).flat_map(turn))
        .collect()
}

fn ask(server: &Server, messages: &[Value]) -> Value {
    server.chat(json!({"messages": messages, "max_tokens": 8, "temperature": 0, "logprobs": true}))
}

/// The position of a message's header.
fn start_of(server: &Server, messages: &[Value], index: usize) -> u64 {
    let tokens = server.post("/tokenize", json!({"messages": messages})).1["tokens"].clone();
    (0..)
        .zip(tokens.as_array().unwrap())
        .filter(|(_, token)| *token == 1)
        .nth(index)
        .unwrap()
        .0
}

/// A snapshot is exactly there. A window may go on to where the texts part.
#[track_caller]
fn assert_resumes_after(server: &Server, model: (&str, &str), messages: &[Value], kept: usize) {
    let (warm, boundary) = (ask(server, messages), start_of(server, messages, kept));
    let slack = if model == MODELS[0] { 0 } else { 32 };
    assert!(
        (boundary..=boundary + slack).contains(&cached(&warm)),
        "{model:?} resumed at {}, not {boundary}",
        cached(&warm)
    );
    assert_eq!(warm["choices"], ask(&start(model), messages)["choices"]);
}

#[test]
fn an_edit_of_the_last_message_recomputes_only_from_that_message() {
    for model in MODELS {
        let (server, mut messages) = (start(model), conversation(16));
        assert!(ask(&server, &messages)["usage"]["prompt_tokens"].as_u64() > Some(4000));
        *messages.last_mut().unwrap() = message("user", 999, 30);
        assert_resumes_after(&server, model, &messages, messages.len() - 1);
        assert_resumes_after(
            &server,
            model,
            &[messages[0].clone(), message("user", 998, 30)],
            1,
        );
    }
}

#[test]
fn a_reply_that_history_renders_differently_costs_only_itself() {
    for model in MODELS {
        let server = start(model);
        ask(&server, &conversation(2));
        assert_resumes_after(&server, model, &conversation(3), conversation(2).len());
    }
}

#[test]
fn dropped_reasoning_costs_only_what_followed_the_previous_question() {
    for model in MODELS {
        let (server, mut messages) = (start(model), conversation(1));
        for call in 50..58 {
            ask(&server, &messages);
            messages.push(message("assistant", call, 100));
        }
        messages.push(message("user", 999, 30));
        assert_resumes_after(&server, model, &messages, conversation(1).len());
    }
}

#[test]
fn prompts_that_part_leave_a_snapshot_there() {
    let (server, tokens) = (start(MODELS[0]), Expected::of("qwen3_5").tokens);
    let hit =
        |own: u32| {
            cached(&server.complete(
                json!({"prompt": ([&tokens[..21], &[own; 50]].concat()), "max_tokens": 1}),
            ))
        };
    assert_eq!([10, 11, 12, 13].map(hit), [0, 0, 21, 21]);
}

#[test]
fn a_follow_up_resumes_at_the_end_of_the_reply() {
    let (server, prompt) = (start(MODELS[0]), vec![9; 50]);
    let forced = json!({"logit_bias": {"70": 100}, "max_tokens": 20});
    server.complete(with(json!({"prompt": prompt}), forced));
    assert_eq!(
        cached(&server.complete(json!({"prompt": ([&prompt[..], &[70; 20], &[9; 5]].concat())}))),
        69
    );
}

#[test]
fn eight_cold_requests_compute_their_trunk_once() {
    for model in MODELS {
        let (server, trunk) = (&start(model), &conversation(4));
        let hit = move |own| {
            cached(&ask(
                server,
                &[
                    &trunk[..],
                    &[message("assistant", 77, 5), message("user", own, 10)],
                ]
                .concat(),
            ))
        };
        let mut hits = thread::scope(|scope| {
            [200, 300, 400, 500, 600, 700, 800, 900]
                .map(|own| scope.spawn(move || hit(own)))
                .map(|hit| hit.join().unwrap())
        });
        hits.sort_unstable();
        assert!(
            hits[0] == 0 && hits[1] > start_of(server, trunk, trunk.len()),
            "{model:?}: {hits:?}"
        );
    }
}

#[test]
fn layers_with_a_window_hold_far_fewer_tokens_than_the_context() {
    let log = start(MODELS[1]).log.clone();
    let held = log
        .split(" in the layers with a window")
        .next()
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap();
    assert!(held.parse::<usize>().unwrap() < 2400, "{log}");
}
