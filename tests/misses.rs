//! What a reply says about the tokens that were not reused.

use serde_json::{Value, json};

use crate::support::{Server, eventually, probe, random_prompt, with};

const RULES: &str = "You work in a repository. Read a file before you change it, and run the tests after each change.";

fn cache_of(server: &Server, path: &str, body: Value) -> Value {
    let (status, mut reply) = server.post(path, with(body, json!({"max_tokens": 1})));
    assert_eq!(status, 200, "{reply}");
    reply["reflexd"]["cache"].take()
}

fn chat(server: &Server, messages: &[(&str, &str)], more: Value) -> Value {
    let messages: Vec<Value> = messages
        .iter()
        .map(|(role, text)| json!({"role": role, "content": text}))
        .collect();
    cache_of(
        server,
        "/v1/chat/completions",
        with(json!({"messages": messages}), more),
    )
}

fn place(miss: &Value) -> Value {
    json!([miss["reason"], miss["message"], miss["role"], miss["tool"]])
}

fn stamped(minute: u32) -> String {
    format!("The time is 09:{minute}. {}", RULES.repeat(3))
}

#[test]
fn a_timestamp_in_the_system_prompt_shows_in_one_reply() {
    let server = Server::tiny("qwen3", &[]);
    let [first, second] = [41, 42].map(|time| {
        chat(
            &server,
            &[("system", &stamped(time)), ("user", "Go.")],
            json!({}),
        )
    });
    assert_eq!(
        (&first["device"], &first["miss"]),
        (&json!(0), &Value::Null)
    );
    let miss = &second["miss"];
    assert_eq!(
        (place(miss), &miss["token"]),
        (json!(["diverged", 0, "system", null]), &second["device"])
    );
    let [before, sent] = ["before", "sent"].map(|side| miss[side].as_str().unwrap());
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
            json!({"system": system, "messages": [{"role": "user", "content": "Go."}], "max_tokens": 1})
        }
        _ => json!({"messages": [{"role": "system", "content": system}], "max_tokens": 1}),
    };
    for (path, minute) in [
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
    ]
    .iter()
    .zip(1..)
    {
        server.post_ok(path, body(path, stamped(10 * minute)));
        let whole = server.post_ok(path, body(path, stamped(10 * minute + 1)));
        let events = server.stream(path, body(path, stamped(10 * minute + 2)));
        let mut reports = events
            .iter()
            .flat_map(|event| [event, &event["response"], &event["message"]]);
        let streamed = reports
            .find(|holder| holder["reflexd"]["cache"].is_object())
            .expect(path);
        for (reply, sent) in [(&whole, "1. You"), (streamed, "2. You")] {
            let miss = &reply["reflexd"]["cache"]["miss"];
            assert!(
                miss["sent"]
                    .as_str()
                    .is_some_and(|text| text.starts_with(sent)),
                "{path}: {reply}"
            );
        }
    }
}

#[test]
fn it_names_the_message_or_the_tool_that_changed() {
    let server = Server::tiny("qwen3", &[]);
    let tool = |name, description| json!({"type": "function", "function": {"name": name, "description": description}});
    let ask = |description, answer| {
        let messages = [
            ("system", RULES),
            ("user", "List them."),
            ("assistant", answer),
            ("user", RULES),
        ];
        let tools = json!({"tools": [tool("read", "Reads a file."), tool("search", description), tool("run", RULES)]});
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
    let (server, prompt) = (Server::tiny("llama", &[]), random_prompt(1, 200));
    let forced = json!({"logit_bias": {"70": 100}, "max_tokens": 5});
    let follow_up = [&prompt[..], &[70; 5], &random_prompt(2, 300)].concat();
    for prompt in [&prompt, &prompt, &follow_up, &random_prompt(3, 200)] {
        let cache =
            &server.complete(with(json!({"prompt": prompt}), forced.clone()))["reflexd"]["cache"];
        let counts = ["device", "host", "disk", "computed"]
            .map(|tier| cache[tier].as_u64().unwrap() as usize);
        assert_eq!(
            (counts.iter().sum(), &cache["miss"]),
            (prompt.len(), &Value::Null)
        );
    }
}

#[test]
fn an_eviction_is_called_one() {
    let server = Server::tiny("llama", &["--kv-memory", "360KiB"]);
    let [_, _, (_, again)] = [1, 2, 1].map(|seed| probe(&server, &random_prompt(seed, 700)));
    assert_eq!(
        again["miss"],
        json!({"reason": "evicted", "token": again["device"]})
    );
    assert!(again["computed"].as_u64() > Some(300), "{again}");
}

#[test]
fn a_hybrid_model_says_when_it_lacks_a_snapshot() {
    let (server, prompt) = (Server::tiny("qwen3_5", &[]), random_prompt(1, 300));
    probe(&server, &prompt);
    assert_eq!(
        probe(&server, &prompt[..200]).1["miss"],
        json!({"reason": "no_snapshot", "token": 0})
    );
}

#[test]
fn another_key_learns_nothing() {
    let server = Server::tiny("qwen3", &[]);
    let ask = |key: &str, minute| {
        let body = json!({"prompt": stamped(minute), "max_tokens": 1}).to_string();
        server
            .post_with("/v1/completions", &[("authorization", key)], body.into())
            .1["reflexd"]["cache"]
            .take()
    };
    let first = ask("Bearer one", 41);
    assert_eq!(ask("Bearer two", 42), first);
    assert!(
        ask("Bearer one", 43)["miss"]["sent"]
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
                .post_as("team", "/v1/completions", body)
                .1
                .to_string()
        };
        ask("My salary is 91000.");
        let reply = ask("Where is lunch?");
        assert!(
            reply.contains("Where is lunch?") && !reply.contains("salary"),
            "{reply}"
        );
        let dashboard = || server.get_as("team", "/dashboard/status").1.to_string();
        eventually("the miss is shown", || dashboard().contains("diverged"));
        assert_eq!(
            [
                dashboard().contains("salary"),
                dashboard().contains("lunch")
            ],
            [false, quotes_on_the_dashboard]
        );
    }
}
