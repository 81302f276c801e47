//! Calls, reasoning and JSON answers in each protocol. The tiny models are random, so grammars supply what is checked.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Server, copy_of, serve, with};

const CHAT: &str = "/v1/chat/completions";

/// Has one valid value, so the call is known whatever the model.
fn parameters() -> Value {
    json!({"type": "object", "properties": {"city": {"enum": ["Zürich 🦀"]}}, "required": ["city"]})
}

const ARGUMENTS: &str = r#"{"city": "Zürich 🦀"}"#;

fn server() -> Server {
    Server::tiny("llama", &["--context", "4096"])
}

fn hello() -> Value {
    json!([{"role": "user", "content": "Hello"}])
}

fn chat_calling(more: Value) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "visit", "parameters": parameters()}}, {"type": "web_search"}]);
    with(
        json!({"messages": hello(), "tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "seed": 1}),
        more,
    )
}

fn joined<'a>(values: impl IntoIterator<Item = &'a Value>) -> String {
    values.into_iter().filter_map(Value::as_str).collect()
}

#[test]
fn parallel_calls_stream_with_their_own_ids_and_indices() {
    // The model never wants to end, so it calls until the limit cuts a call off.
    let body =
        chat_calling(json!({"parallel_tool_calls": true, "ignore_eos": true, "max_tokens": 200}));
    let server = server();
    let (whole, chunks) = (server.chat(body.clone()), server.stream(CHAT, body));
    let (choice, calls) = (
        &whole["choices"][0],
        whole["choices"][0]["message"]["tool_calls"]
            .as_array()
            .unwrap(),
    );
    assert_eq!(
        (&choice["finish_reason"], &choice["message"]["content"]),
        (&json!("length"), &Value::Null)
    );
    assert!(
        calls.len() >= 2
            && calls[0]["id"] != calls[1]["id"]
            && calls[1]["function"]["arguments"] == ARGUMENTS
    );
    for (index, call) in calls.iter().enumerate() {
        let parts = || {
            chunks
                .iter()
                .map(|chunk| &chunk["choices"][0]["delta"]["tool_calls"][0])
                .filter(|part| part["index"] == index)
        };
        assert_eq!(
            joined(parts().map(|part| &part["function"]["arguments"])),
            call["function"]["arguments"]
        );
        assert_eq!(
            joined(parts().map(|part| &part["function"]["name"])),
            "visit"
        );
        assert!(joined(parts().map(|part| &part["id"])).starts_with("call_"));
    }
}

#[test]
fn a_call_that_the_limit_cuts_off_is_never_done_and_never_text() {
    let (server, tools) = (
        server(),
        json!([{"type": "function", "name": "visit", "parameters": parameters()}]),
    );
    let body = json!({"input": "Hello", "tools": tools, "tool_choice": {"type": "function", "name": "visit"}, "seed": 1});
    let tokens = server.post("/v1/responses", &body).1["usage"]["output_tokens"]
        .as_u64()
        .unwrap();
    for (limit, items) in [(4, 0), (tokens - 20, 1)] {
        let events = server.stream(
            "/v1/responses",
            with(body.clone(), json!({"max_output_tokens": limit})),
        );
        let last = &events[events.len() - 1];
        assert!(
            last["type"] == "response.incomplete"
                && last["response"]["output"].as_array().unwrap().len() == items,
            "{last}"
        );
        assert!(
            events
                .iter()
                .all(|event| !event["type"].as_str().unwrap().ends_with(".done"))
        );
    }
    let capped = Server::tiny(
        "llama",
        &[
            "--context",
            "4096",
            "--max-output-tokens",
            &(tokens - 20).to_string(),
        ],
    );
    let last = capped.stream("/v1/responses", body).pop().unwrap();
    assert_eq!(
        [&last["type"], &last["response"]["status"]],
        ["response.incomplete", "incomplete"]
    );
    assert_eq!(last["response"]["output"], json!([]));
}

#[test]
fn namespaces_and_custom_tools_are_mapped_back_and_a_stored_response_continues() {
    let grammar =
        json!({"type": "grammar", "syntax": "lark", "definition": "start: \"say \\\"a\\\"\\nb\""});
    let tools = json!([
        {"type": "namespace", "name": "maps", "tools": [{"type": "function", "name": "visit", "parameters": parameters()}]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]);
    let server = server();
    let ask = |more| {
        server
            .post(
                "/v1/responses",
                with(json!({"tools": tools, "instructions": "Be brief."}), more),
            )
            .1
    };
    let first = ask(
        json!({"input": "Hello", "tool_choice": {"type": "function", "namespace": "maps", "name": "visit"}}),
    );
    let call = &first["output"][0];
    assert_eq!(
        [&call["namespace"], &call["name"], &call["arguments"]],
        ["maps", "visit", ARGUMENTS]
    );

    let result =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"});
    let patch = json!({"tool_choice": {"type": "custom", "name": "patch"}});
    let second = ask(with(
        patch.clone(),
        json!({"input": [result], "previous_response_id": first["id"]}),
    ));
    assert_eq!(
        [&second["output"][0]["type"], &second["output"][0]["input"]],
        ["custom_tool_call", "say \"a\"\nb"]
    );
    let resent = ask(with(
        patch,
        json!({"input": [hello()[0], call, result], "store": false}),
    ));
    let usage = &resent["usage"];
    assert_eq!(
        usage["input_tokens_details"]["cached_tokens"],
        second["usage"]["input_tokens"].as_u64().unwrap() - 1
    );
    let stored = |response: &Value| {
        server.get(&format!(
            "/v1/responses/{}",
            response["id"].as_str().unwrap()
        ))
    };
    assert_eq!(
        (stored(&second), stored(&resent).0),
        ((200, second.clone()), 404)
    );
}

#[test]
fn messages_counts_cached_tokens_apart_and_ignores_the_billing_hash() {
    let server = server();
    let body = |hash: &str| {
        let system = json!([{"type": "text", "text": format!("x-anthropic-billing-header: cch={hash};")}, {"type": "text", "text": "Go."}]);
        let (tools, choice) = (
            json!([{"name": "visit", "input_schema": parameters()}]),
            json!({"type": "tool", "name": "visit"}),
        );
        json!({"system": system, "messages": hello(), "tools": tools, "tool_choice": choice, "max_tokens": 200})
    };
    let [cold, warm] = ["1a", "2b"].map(|hash| server.post("/v1/messages?beta=true", body(hash)).1);
    let count = server.post("/v1/messages/count_tokens", body("3c")).1["input_tokens"]
        .as_u64()
        .unwrap();
    let input = |reply: &Value| {
        ["input_tokens", "cache_read_input_tokens"]
            .map(|name| reply["usage"][name].as_u64().unwrap())
    };
    assert_eq!([input(&cold), input(&warm)], [[count, 0], [1, count - 1]]);
    assert_eq!(
        [&warm["stop_reason"], &warm["content"][0]["input"]["city"]],
        ["tool_use", "Zürich 🦀"]
    );
}

#[test]
fn reasoning_is_kept_apart_in_every_protocol_and_fires_no_stop_string() {
    let folder = copy_of("qwen3");
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}<think>\n{% endif %}";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(&mut serve(folder.path(), &[]));
    let letter = server.post("/tokenize", json!({"prompt": "x"})).1["tokens"][0].to_string();
    let body = |more| {
        with(
            json!({"messages": hello(), "logit_bias": {&letter: 100}, "max_tokens": 3, "stop": "x", "stop_sequences": ["x"]}),
            more,
        )
    };

    for thinking in [
        json!({"reasoning_effort": "low"}),
        json!({"chat_template_kwargs": {"enable_thinking": true}}),
    ] {
        let reply = server.chat(body(thinking));
        assert_eq!(
            [
                &reply["choices"][0]["message"]["reasoning_content"],
                &reply["choices"][0]["message"]["content"]
            ],
            ["xxx", ""]
        );
        assert_eq!(
            reply["usage"]["completion_tokens_details"]["reasoning_tokens"],
            3
        );
    }
    assert_eq!(
        server.chat(body(json!({"reasoning_effort": "none"})))["choices"][0]["finish_reason"],
        "stop"
    );

    let events = server.stream(
        "/v1/responses",
        body(json!({"input": "Hello", "reasoning": {"effort": "high"}, "max_output_tokens": 3})),
    );
    assert_eq!(
        joined(
            events
                .iter()
                .filter(|event| event["type"] == "response.reasoning_text.delta")
                .map(|event| &event["delta"])
        ),
        "xxx"
    );
    assert_eq!(
        events[events.len() - 1]["response"]["output"][0]["content"][0]["text"],
        "xxx"
    );

    let events = server.stream(
        "/v1/messages",
        body(json!({"thinking": {"type": "enabled", "budget_tokens": 1024}})),
    );
    assert_eq!(
        joined(events.iter().map(|event| &event["delta"]["thinking"])),
        "xxx"
    );
    let plain = server.post("/v1/messages", body(json!({}))).1;
    assert_eq!(
        [&plain["stop_reason"], &plain["stop_sequence"]],
        ["stop_sequence", "x"]
    );
}

#[test]
fn every_choice_follows_the_answers_schema() {
    let schema = with(parameters(), json!({"additionalProperties": false}));
    let format = json!({"type": "json_schema", "json_schema": {"name": "place", "schema": schema}});
    let reply = server()
        .chat(json!({"messages": hello(), "response_format": format, "n": 4, "logprobs": true, "temperature": 2}));
    let choices = reply["choices"].as_array().unwrap();
    assert_eq!(choices.len(), 4);
    for choice in choices {
        let answer: Value =
            serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
        assert_eq!(
            [&answer["city"], &choice["finish_reason"]],
            ["Zürich 🦀", "stop"]
        );
    }
}

#[test]
fn tokenize_gives_what_would_be_served_and_detokenize_undoes_it() {
    let server = server();
    let body = chat_calling(json!({}));
    let (tokens, reply) = (server.post("/tokenize", &body).1, server.chat(body));
    assert_eq!(
        (&tokens["count"], &reply["choices"][0]["finish_reason"]),
        (&reply["usage"]["prompt_tokens"], &json!("tool_calls"))
    );
    let text = server.post("/detokenize", tokens).1["prompt"]
        .as_str()
        .unwrap()
        .to_owned();
    assert!(
        text.contains(r#"{"name": "visit""#)
            && text.ends_with("Hello<|im_end|>\n<|im_start|>assistant\n"),
        "{text}"
    );

    let mistral = Server::tiny("mistral", &[]);
    let count = |special: bool| {
        mistral
            .post(
                "/tokenize",
                json!({"prompt": "the", "add_special_tokens": special}),
            )
            .1["count"]
            .clone()
    };
    assert_eq!([count(true), count(false)], [2, 1]);
}
