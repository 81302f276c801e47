//! Calls, reasoning and JSON answers in each protocol. The tiny models are random, so grammars
//! supply what is checked.

use std::fs;

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{Server, copy_of, merged, serve};

const CHAT: &str = "/v1/chat/completions";

/// This schema has only one valid value, so the call is known whatever the model.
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

/// A chat that must call the tool `visit`.
fn chat_calling(more: Value) -> Value {
    let tools = json!([
        {"type": "function", "function": {"name": "visit", "parameters": parameters()}},
        {"type": "web_search"},
    ]);
    let body = json!({
        "messages": hello(),
        "tools": tools,
        "tool_choice": "required",
        "parallel_tool_calls": false,
        "seed": 1,
    });
    merged(body, more)
}

/// Joins those of the values that are strings.
fn joined<'a>(values: impl IntoIterator<Item = &'a Value>) -> String {
    values.into_iter().filter_map(Value::as_str).collect()
}

#[test]
fn parallel_calls_stream_with_their_own_ids_and_indices() {
    // The model never wants to end, so it calls until the limit cuts a call off.
    let body =
        chat_calling(json!({"parallel_tool_calls": true, "ignore_eos": true, "max_tokens": 200}));
    let server = server();
    let whole = server.chat(body.clone());
    let chunks = server.stream(CHAT, body);
    let choice = &whole["choices"][0];
    let calls = choice["message"]["tool_calls"].as_array().unwrap();
    assert_eq!(choice["finish_reason"], "length");
    assert_eq!(choice["message"]["content"], Value::Null);
    assert!(calls.len() >= 2);
    assert_ne!(calls[0]["id"], calls[1]["id"]);
    assert_eq!(calls[1]["function"]["arguments"], ARGUMENTS);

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
    let server = server();
    let tools = json!([{"type": "function", "name": "visit", "parameters": parameters()}]);
    let body = json!({
        "input": "Hello",
        "tools": tools,
        "tool_choice": {"type": "function", "name": "visit"},
        "seed": 1,
    });
    let whole = server.post_ok("/v1/responses", &body);
    let tokens = whole["usage"]["output_tokens"].as_u64().unwrap();
    for (limit, items) in [(4, 0), (tokens - 20, 1)] {
        let limited = merged(body.clone(), json!({"max_output_tokens": limit}));
        let events = server.stream("/v1/responses", limited);
        let last = &events[events.len() - 1];
        assert_eq!(last["type"], "response.incomplete", "{last}");
        assert_eq!(
            last["response"]["output"].as_array().unwrap().len(),
            items,
            "{last}"
        );

        for event in &events {
            assert!(
                !event["type"].as_str().unwrap().ends_with(".done"),
                "{event}"
            );
        }
    }

    let limit = (tokens - 20).to_string();
    let flags = ["--context", "4096", "--max-output-tokens", &limit];
    let capped = Server::tiny("llama", &flags);
    let last = capped.stream("/v1/responses", body).pop().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["status"], "incomplete");
    assert_eq!(last["response"]["output"], json!([]));
}

#[test]
fn namespaces_and_custom_tools_are_mapped_back_and_a_stored_response_continues() {
    let grammar = json!({
        "type": "grammar",
        "syntax": "lark",
        "definition": "start: \"say \\\"a\\\"\\nb\"",
    });
    let tools = json!([
        {
            "type": "namespace",
            "name": "maps",
            "tools": [{"type": "function", "name": "visit", "parameters": parameters()}],
        },
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search"},
    ]);
    let server = server();
    let ask = |more| {
        let body = json!({"tools": tools, "instructions": "Be brief."});
        server.post_ok("/v1/responses", merged(body, more))
    };

    let first = ask(json!({
        "input": "Hello",
        "tool_choice": {"type": "function", "namespace": "maps", "name": "visit"},
    }));
    let call = &first["output"][0];
    assert_eq!(call["namespace"], "maps");
    assert_eq!(call["name"], "visit");
    assert_eq!(call["arguments"], ARGUMENTS);

    let result = json!({
        "type": "function_call_output",
        "call_id": call["call_id"],
        "output": "Rain",
    });
    let patch = json!({"tool_choice": {"type": "custom", "name": "patch"}});
    let second = ask(merged(
        patch.clone(),
        json!({"input": [result], "previous_response_id": first["id"]}),
    ));
    assert_eq!(second["output"][0]["type"], "custom_tool_call");
    assert_eq!(second["output"][0]["input"], "say \"a\"\nb");

    let resent = ask(merged(
        patch,
        json!({"input": [hello()[0], call, result], "store": false}),
    ));
    let usage = &resent["usage"];
    assert_eq!(
        usage["input_tokens_details"]["cached_tokens"],
        second["usage"]["input_tokens"].as_u64().unwrap() - 1
    );

    let stored = |response: &Value| {
        let id = response["id"].as_str().unwrap();
        server.get(&format!("/v1/responses/{id}"))
    };

    assert_eq!(stored(&second), (200, second.clone()));
    assert_eq!(stored(&resent).0, 404);
}

#[test]
fn messages_counts_cached_tokens_apart_and_ignores_the_billing_hash() {
    let server = server();
    let body = |hash: &str| {
        let system = json!([
            {"type": "text", "text": format!("x-anthropic-billing-header: cch={hash};")},
            {"type": "text", "text": "Go."},
        ]);
        let tools = json!([{"name": "visit", "input_schema": parameters()}]);
        let choice = json!({"type": "tool", "name": "visit"});
        json!({
            "system": system,
            "messages": hello(),
            "tools": tools,
            "tool_choice": choice,
            "max_tokens": 200,
        })
    };

    let cold = server.post_ok("/v1/messages?beta=true", body("1a"));
    let warm = server.post_ok("/v1/messages?beta=true", body("2b"));
    let counted = server.post_ok("/v1/messages/count_tokens", body("3c"));
    let count = counted["input_tokens"].as_u64().unwrap();
    let input = |reply: &Value| {
        ["input_tokens", "cache_read_input_tokens"]
            .map(|name| reply["usage"][name].as_u64().unwrap())
    };

    assert_eq!(input(&cold), [count, 0]);
    assert_eq!(input(&warm), [1, count - 1]);
    assert_eq!(warm["stop_reason"], "tool_use");
    assert_eq!(warm["content"][0]["input"]["city"], "Zürich 🦀");
}

#[test]
fn reasoning_is_kept_apart_in_every_protocol_and_fires_no_stop_string() {
    let folder = copy_of("qwen3");
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}\
                    {% if enable_thinking %}<think>\n{% endif %}";
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(&mut serve(folder.path(), &[]));
    let letter = server.post_ok("/tokenize", json!({"prompt": "x"}))["tokens"][0].to_string();
    let body = |more| {
        let body = json!({
            "messages": hello(),
            "logit_bias": {&letter: 100},
            "max_tokens": 3,
            "stop": "x",
            "stop_sequences": ["x"],
        });
        merged(body, more)
    };

    let cases = [
        json!({"reasoning_effort": "low"}),
        json!({"chat_template_kwargs": {"enable_thinking": true}}),
    ];
    for thinking in cases {
        let reply = server.chat(body(thinking));
        assert_eq!(reply["choices"][0]["message"]["reasoning_content"], "xxx");
        assert_eq!(reply["choices"][0]["message"]["content"], "");
        assert_eq!(
            reply["usage"]["completion_tokens_details"]["reasoning_tokens"],
            3
        );
    }

    let reply = server.chat(body(json!({"reasoning_effort": "none"})));
    assert_eq!(reply["choices"][0]["finish_reason"], "stop");

    let events = server.stream(
        "/v1/responses",
        body(json!({"input": "Hello", "reasoning": {"effort": "high"}, "max_output_tokens": 3})),
    );
    let deltas = events
        .iter()
        .filter(|event| event["type"] == "response.reasoning_text.delta")
        .map(|event| &event["delta"]);
    assert_eq!(joined(deltas), "xxx");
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

    let plain = server.post_ok("/v1/messages", body(json!({})));
    assert_eq!(plain["stop_reason"], "stop_sequence");
    assert_eq!(plain["stop_sequence"], "x");
}

#[test]
fn every_choice_follows_the_answers_schema() {
    let schema = merged(parameters(), json!({"additionalProperties": false}));
    let format = json!({"type": "json_schema", "json_schema": {"name": "place", "schema": schema}});
    let body = json!({
        "messages": hello(),
        "response_format": format,
        "n": 4,
        "logprobs": true,
        "temperature": 2,
    });
    let reply = server().chat(body);
    let choices = reply["choices"].as_array().unwrap();
    assert_eq!(choices.len(), 4);

    for choice in choices {
        let answer: Value =
            serde_json::from_str(choice["message"]["content"].as_str().unwrap()).unwrap();
        assert_eq!(answer["city"], "Zürich 🦀");
        assert_eq!(choice["finish_reason"], "stop");
    }
}

#[test]
fn tokenize_gives_what_would_be_served_and_detokenize_undoes_it() {
    let server = server();
    let body = chat_calling(json!({}));
    let tokens = server.post_ok("/tokenize", &body);
    let reply = server.chat(body);
    assert_eq!(tokens["count"], reply["usage"]["prompt_tokens"]);
    assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls");

    let detokenized = server.post_ok("/detokenize", tokens);
    let text = detokenized["prompt"].as_str().unwrap();
    assert_contains(text, r#"{"name": "visit""#);
    assert!(
        text.ends_with("Hello<|im_end|>\n<|im_start|>assistant\n"),
        "{text}"
    );

    let mistral = Server::tiny("mistral", &[]);
    let count = |special: bool| {
        let body = json!({"prompt": "the", "add_special_tokens": special});
        mistral.post_ok("/tokenize", body)["count"].take()
    };

    assert_eq!(count(true), 2);
    assert_eq!(count(false), 1);
}
