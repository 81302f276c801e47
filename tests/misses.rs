//! What a reply says about the tokens that were not reused.

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{Server, eventually, merged, probe, random_prompt};

const RULES: &str = "You work in a repository. Read a file before you change it, \
                     and run the tests after each change.";

/// Sends a conversation, and returns the reply's report on the cache.
fn chat(server: &Server, messages: &[(&str, &str)], more: Value) -> Value {
    let messages: Vec<Value> = messages
        .iter()
        .map(|(role, text)| json!({"role": role, "content": text}))
        .collect();
    let body = merged(json!({"messages": messages, "max_tokens": 1}), more);
    server.chat(body)["reflexd"]["cache"].take()
}

/// Why a prompt missed, and in which message or tool.
fn place(miss: &Value) -> Value {
    json!([miss["reason"], miss["message"], miss["role"], miss["tool"]])
}

/// A system prompt that starts with the time of day.
fn stamped(minute: u32) -> String {
    format!("The time is 09:{minute}. {}", RULES.repeat(3))
}

#[test]
fn a_timestamp_in_the_system_prompt_shows_in_one_reply() {
    let server = Server::tiny("qwen3", &[]);
    let ask = |minute| {
        let system = stamped(minute);
        chat(&server, &[("system", &system), ("user", "Go.")], json!({}))
    };

    let first = ask(41);
    let second = ask(42);
    assert_eq!(first["device"], 0);
    assert_eq!(first["miss"], Value::Null);

    let miss = &second["miss"];
    assert_eq!(place(miss), json!(["diverged", 0, "system", null]));
    assert_eq!(miss["token"], second["device"]);

    let before = miss["before"].as_str().unwrap();
    let sent = miss["sent"].as_str().unwrap();
    assert!(before.ends_with("The time is 09:4"), "{miss}");
    assert!(sent.starts_with("2. You work"), "{miss}");
}

#[test]
fn every_protocol_says_it_streamed_or_not() {
    let server = Server::tiny("qwen3", &[]);
    let body = |path: &str, system: String| match path {
        "/v1/completions" => json!({"prompt": system, "max_tokens": 1}),
        "/v1/responses" => json!({"instructions": system, "input": "Go.", "max_output_tokens": 16}),
        "/v1/messages" => {
            json!({
                "system": system,
                "messages": [{"role": "user", "content": "Go."}],
                "max_tokens": 1,
            })
        }
        _ => json!({"messages": [{"role": "system", "content": system}], "max_tokens": 1}),
    };

    let cases = [
        ("/v1/completions", 10),
        ("/v1/chat/completions", 20),
        ("/v1/responses", 30),
        ("/v1/messages", 40),
    ];
    for (path, minute) in cases {
        server.post_ok(path, body(path, stamped(minute)));
        let whole = server.post_ok(path, body(path, stamped(minute + 1)));
        let events = server.stream(path, body(path, stamped(minute + 2)));
        let streamed = events
            .iter()
            .flat_map(|event| [event, &event["response"], &event["message"]])
            .find(|holder| holder["reflexd"]["cache"].is_object())
            .expect(path);

        for (reply, expected) in [(&whole, "1. You"), (streamed, "2. You")] {
            let sent = reply["reflexd"]["cache"]["miss"]["sent"]
                .as_str()
                .expect(path);
            assert!(sent.starts_with(expected), "{path}: {reply}");
        }
    }
}

#[test]
fn it_names_the_message_or_the_tool_that_changed() {
    let server = Server::tiny("qwen3", &[]);
    let tool = |name, description| {
        json!({
            "type": "function",
            "function": {"name": name, "description": description},
        })
    };

    let ask = |description, answer| {
        let messages = [
            ("system", RULES),
            ("user", "List them."),
            ("assistant", answer),
            ("user", RULES),
        ];
        let tools = json!({
            "tools": [
                tool("read", "Reads a file."),
                tool("search", description),
                tool("run", RULES),
            ],
        });
        place(&chat(&server, &messages, tools)["miss"])
    };

    ask("Searches 12 files.", "There are two.");
    assert_eq!(
        ask("Searches 12 files.", "There are three."),
        json!(["diverged", 2, "assistant", null])
    );
    assert_eq!(
        ask("Searches 13 files.", "There are three."),
        json!(["diverged", null, null, "search"])
    );
}

#[test]
fn neither_a_repeat_nor_a_follow_up_nor_a_stranger_is_a_miss() {
    let server = Server::tiny("llama", &[]);
    let prompt = random_prompt(1, 200);
    let forced = json!({"logit_bias": {"70": 100}, "max_tokens": 5});
    let follow_up = [&prompt[..], &[70; 5], &random_prompt(2, 300)].concat();
    for prompt in [&prompt, &prompt, &follow_up, &random_prompt(3, 200)] {
        let reply = server.complete(merged(json!({"prompt": prompt}), forced.clone()));
        let cache = &reply["reflexd"]["cache"];
        let counts = ["device", "host", "disk", "computed"]
            .map(|source| cache[source].as_u64().unwrap() as usize);
        assert_eq!(counts.iter().sum::<usize>(), prompt.len());
        assert_eq!(cache["miss"], Value::Null);
    }
}

#[test]
fn an_eviction_is_called_one() {
    let server = Server::tiny("llama", &["--kv-memory", "360KiB"]);
    probe(&server, &random_prompt(1, 700));
    probe(&server, &random_prompt(2, 700));

    let (_, again) = probe(&server, &random_prompt(1, 700));
    assert_eq!(
        again["miss"],
        json!({"reason": "evicted", "token": again["device"]})
    );
    assert!(again["computed"].as_u64().unwrap() > 300, "{again}");
}

#[test]
fn a_hybrid_model_says_when_it_lacks_a_snapshot() {
    let server = Server::tiny("qwen3_5", &[]);
    let prompt = random_prompt(1, 300);
    probe(&server, &prompt);
    let (_, cache) = probe(&server, &prompt[..200]);
    assert_eq!(cache["miss"], json!({"reason": "no_snapshot", "token": 0}));
}

#[test]
fn another_key_learns_nothing() {
    let server = Server::tiny("qwen3", &[]);
    let ask = |key: &str, minute| {
        let body = json!({"prompt": stamped(minute), "max_tokens": 1}).to_string();
        let headers = [("authorization", key)];
        let (status, mut reply) = server.post_with("/v1/completions", &headers, body.into());
        assert_eq!(status, 200, "{reply}");
        reply["reflexd"]["cache"].take()
    };

    let first = ask("Bearer one", 41);
    assert_eq!(ask("Bearer two", 42), first);

    let again = ask("Bearer one", 43);
    assert!(
        again["miss"]["sent"]
            .as_str()
            .unwrap()
            .starts_with("3. You")
    );
}

#[test]
fn people_who_share_a_key_are_not_quoted_to_each_other() {
    for (flags, quotes_on_the_dashboard) in [(&["--api-key", "team"][..], false), (&[], true)] {
        let server = Server::tiny("qwen3", flags);
        let ask = |words: &str| {
            let body = json!({"prompt": format!("{RULES} {words} {RULES}"), "max_tokens": 1});
            server
                .post_ok_as("team", "/v1/completions", body)
                .to_string()
        };

        ask("My salary is 91000.");
        let reply = ask("Where is lunch?");
        assert_contains(&reply, "Where is lunch?");
        assert!(!reply.contains("salary"), "{reply}");

        let dashboard = || server.get_ok_as("team", "/dashboard/status").to_string();
        eventually("the miss is shown", || dashboard().contains("diverged"));
        assert!(!dashboard().contains("salary"));
        assert_eq!(dashboard().contains("lunch"), quotes_on_the_dashboard);
    }
}
