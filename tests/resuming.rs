//! What a client gets from the cache on models that cannot resume just anywhere: recurrent ones,
//! and those with windows.

use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::cache::cached;
use crate::support::{Expected, Server, merged};

/// Like Qwen's templates, this one drops the reasoning of the replies before the last question, and
/// opens a new reply with text that the history lacks.
const TEMPLATE: &str = r#"
{%- set last = namespace(question=0) -%}
{%- for message in messages if message.role == "user" -%}
{%- set last.question = message -%}
{%- endfor -%}
{%- for message in messages -%}
{{- "<|im_start|>" + message.role + "\n" -}}
{%- if message == last.question -%}{%- set last.question = none -%}{%- endif -%}
{%- if message.role == "assistant" and last.question is none -%}
{{- "(thought it over) " -}}
{%- endif -%}
{{- message.content + "<|im_end|>\n" -}}
{%- endfor -%}
{{- "<|im_start|>assistant\n(thinking) " -}}"#;

/// A model, with so little memory that its side pool holds only a fraction of the longest
/// conversation here.
#[derive(Clone, Copy, Debug)]
struct Model {
    name: &'static str,
    kv_memory: &'static str,
    /// How many tokens past a message's start it may resume. A snapshot is exactly at the start,
    /// but a window may go on to where the texts part.
    slack: u64,
}

const RECURRENT: Model = Model {
    name: "qwen3_5",
    kv_memory: "8MiB",
    slack: 0,
};
const WINDOWED: Model = Model {
    name: "gemma4_unified",
    kv_memory: "1MiB",
    slack: 32,
};
const MODELS: [Model; 2] = [RECURRENT, WINDOWED];

fn start(model: Model) -> Server {
    let template = NamedTempFile::new().unwrap();
    fs::write(template.path(), TEMPLATE).unwrap();

    let mut flags = vec!["--context", "6000", "--kv-memory", model.kv_memory];
    flags.extend(["--chat-template", template.path().to_str().unwrap()]);
    Server::tiny(model.name, &flags)
}

/// A message of random words. Messages with different seeds differ from their start.
fn message(role: &str, seed: u64, words: usize) -> Value {
    const WORDS: [&str; 6] = ["the", "of", "or", "Work", "License", "You"];
    let mut rng = fastrand::Rng::with_seed(seed);
    let words: Vec<_> = (0..words).map(|_| rng.choice(WORDS).unwrap()).collect();
    json!({"role": role, "content": format!("{seed} {}", words.join(" "))})
}

fn conversation(turns: u64) -> Vec<Value> {
    let mut messages = vec![message("system", 100, 400), message("user", 101, 20)];
    for turn in 0..turns {
        messages.push(message("assistant", 2 * turn, 60));
        messages.push(message("user", 2 * turn + 1, 150));
    }
    messages
}

fn ask(server: &Server, messages: &[Value]) -> Value {
    server.chat(json!({"messages": messages, "max_tokens": 8, "temperature": 0, "logprobs": true}))
}

/// The position of the token that opens the message with this index.
fn start_of(server: &Server, messages: &[Value], index: usize) -> u64 {
    const IM_START: u32 = 1;
    let reply = server.post_ok("/tokenize", json!({"messages": messages}));
    let tokens = reply["tokens"].as_array().unwrap();
    let mut starts = (0..tokens.len()).filter(|&position| tokens[position] == IM_START);
    starts.nth(index).unwrap() as u64
}

/// The first `kept` messages come from the cache, and the reply is that of a cold server.
#[track_caller]
fn assert_resumes_after(server: &Server, model: Model, messages: &[Value], kept: usize) {
    let warm = ask(server, messages);
    let resumed = cached(&warm);
    let boundary = start_of(server, messages, kept);
    assert!(
        (boundary..=boundary + model.slack).contains(&resumed),
        "{model:?} resumed at {resumed}, not {boundary}"
    );

    let cold = ask(&start(model), messages);
    assert_eq!(warm["choices"], cold["choices"]);
}

#[test]
fn an_edit_of_the_last_message_recomputes_only_from_that_message() {
    for model in MODELS {
        let server = start(model);
        let mut messages = conversation(16);
        assert!(
            ask(&server, &messages)["usage"]["prompt_tokens"]
                .as_u64()
                .unwrap()
                > 4000
        );
        *messages.last_mut().unwrap() = message("user", 999, 30);
        assert_resumes_after(&server, model, &messages, messages.len() - 1);

        let new_conversation = [messages[0].clone(), message("user", 998, 30)];
        assert_resumes_after(&server, model, &new_conversation, 1);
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
        let server = start(model);
        let mut messages = conversation(1);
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
    let server = start(RECURRENT);
    let tokens = Expected::of("qwen3_5").tokens;
    let hit = |own: u32| {
        let prompt = [&tokens[..21], &[own; 50]].concat();
        cached(&server.complete(json!({"prompt": prompt, "max_tokens": 1})))
    };

    assert_eq!([10, 11, 12, 13].map(hit), [0, 0, 21, 21]);
}

#[test]
fn a_follow_up_resumes_at_the_end_of_the_reply() {
    let server = start(RECURRENT);
    let prompt = vec![9; 50];
    let forced = json!({"logit_bias": {"70": 100}, "max_tokens": 20});
    server.complete(merged(json!({"prompt": prompt}), forced));

    let follow_up = [&prompt[..], &[70; 20], &[9; 5]].concat();
    assert_eq!(cached(&server.complete(json!({"prompt": follow_up}))), 69);
}

#[test]
fn eight_cold_requests_compute_their_trunk_once() {
    for model in MODELS {
        let server = &start(model);
        let trunk = &conversation(4);
        let hit = move |own| {
            let mut messages = trunk.clone();
            messages.push(message("assistant", 77, 5));
            messages.push(message("user", own, 10));
            cached(&ask(server, &messages))
        };

        let mut hits = thread::scope(|scope| {
            let seeds = [200, 300, 400, 500, 600, 700, 800, 900];
            let clients = seeds.map(|own| scope.spawn(move || hit(own)));
            clients.map(|client| client.join().unwrap())
        });
        hits.sort_unstable();
        assert_eq!(hits[0], 0, "{model:?}: {hits:?}");
        assert!(
            hits[1] > start_of(server, trunk, trunk.len()),
            "{model:?}: {hits:?}"
        );
    }
}

#[test]
fn layers_with_a_window_hold_far_fewer_tokens_than_the_context() {
    let log = start(WINDOWED).log.clone();
    let (before, _) = log.split_once(" in the layers with a window").expect(&log);
    let (_, held) = before.rsplit_once(' ').unwrap();
    assert!(held.parse::<usize>().unwrap() < 2400, "{log}");
}
