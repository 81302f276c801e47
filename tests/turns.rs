//! The model `auto` in each protocol. The tiny model is random, so grammars and biases script its drafts.

use serde_json::{Value, json};

use crate::support::{CALL_USD, FROM_ABOVE, Says, Server, Setup, Upstream, with};

const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const PATHS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];

/// Any draft without a fault would stay.
fn trusting(upstream: &Upstream, arguments: &[&str]) -> Server {
    Setup::new(&format!("threshold = 0\n{}", upstream.tier("frontier", ""))).start(arguments)
}

/// Each protocol ignores the others' fields.
fn turn(messages: Value, max_tokens: usize) -> Value {
    json!({
        "model": "auto", "messages": messages, "input": messages, "max_tokens": max_tokens,
        "max_output_tokens": max_tokens, "temperature": 0,
    })
}

fn hello(max_tokens: usize) -> Value {
    turn(json!([{"role": "user", "content": "Hello"}]), max_tokens)
}

/// The only draft is one call to `visit` with `{"city": "Zürich"}`.
fn calling(path: &str, more_schema: Value) -> Value {
    let schema = json!({"type": "object", "properties": {"city": {"enum": ["Zürich"]}}, "required": ["city"]});
    let schema = with(
        with(schema, json!({"additionalProperties": false})),
        more_schema,
    );
    let (tool, choice) = match path {
        CHAT => (
            json!({"type": "function", "function": {"name": "visit", "parameters": schema}}),
            json!("required"),
        ),
        RESPONSES => (
            json!({"type": "function", "name": "visit", "parameters": schema}),
            json!("required"),
        ),
        _ => (
            json!({"name": "visit", "input_schema": schema}),
            json!({"type": "any"}),
        ),
    };
    with(
        hello(200),
        json!({"tools": [tool], "tool_choice": choice, "parallel_tool_calls": false}),
    )
}

/// The only draft is `~~~…`.
fn droning(server: &Server, max_tokens: usize) -> Value {
    let tilde = server.post("/tokenize", json!({"prompt": "~"})).1["tokens"][0].to_string();
    with(hello(max_tokens), json!({"logit_bias": {tilde: 100}}))
}

/// A reply's events, or its one body, without keep-alives and what differs between equal replies; and its route.
fn ask(server: &Server, path: &str, body: &Value, is_streamed: bool) -> (Value, Value) {
    fn strip(value: &mut Value, route: &mut Value) {
        if let Value::Object(members) = value {
            *route = members.remove("reflexd").unwrap_or(route.take());
            let varying = [
                "id",
                "item_id",
                "call_id",
                "created",
                "created_at",
                "completed_at",
                "model",
                "usage",
                "sequence_number",
            ];
            members.retain(|name, _| !varying.contains(&name.as_str()));
            members.values_mut().for_each(|member| strip(member, route));
        } else if let Value::Array(items) = value {
            items.retain(|item| item["type"] != "ping" && item["type"] != "response.in_progress");
            items.iter_mut().for_each(|item| strip(item, route));
        }
    }
    let mut reply = if is_streamed {
        server.stream(path, body.clone()).into()
    } else {
        server.post_ok(path, body)
    };
    let mut route = Value::Null;
    strip(&mut reply, &mut route);
    (reply, route)
}

fn by(model: &str, body: &Value) -> Value {
    with(body.clone(), json!({"model": model}))
}

#[test]
fn a_good_draft_is_kept_down_to_its_own_probability() {
    let upstream = Upstream::proper();
    let server = trusting(&upstream, &[]);
    for (path, is_streamed) in PATHS
        .into_iter()
        .flat_map(|path| [(path, false), (path, true)])
    {
        let body = calling(path, json!({}));
        let probability = ask(&server, path, &body, is_streamed).1["probability"]
            .as_f64()
            .unwrap();
        let at = |factor: f64| {
            let body = with(
                body.clone(),
                json!({"reflexd": {"threshold": probability * factor}}),
            );
            ask(&server, path, &body, is_streamed)
        };
        let (calls, (reply, route)) = (upstream.heard().len(), at(0.99));
        assert_eq!(
            json!([route["tier"], route["reason"], route["cost_usd"]]),
            json!(["local", "confident", 0.0])
        );
        assert_eq!(
            reply,
            ask(&server, path, &by("local", &body), is_streamed).0
        );
        assert!(reply.to_string().contains("visit") && upstream.heard().len() == calls);
        assert_eq!(
            [&at(1.01).1["reason"], &at(1.01).1["tier"]],
            ["doubtful", "frontier"]
        );
    }
}

#[test]
fn a_truncated_an_invalid_and_a_looping_draft_go_up_and_leave_no_trace() {
    let upstream = Upstream::proper();
    let server = trusting(&upstream, &[]);
    for (path, is_streamed) in PATHS
        .into_iter()
        .flat_map(|path| [(path, false), (path, true)])
    {
        // No grammar enforces `not`.
        let invalid = calling(path, json!({"not": {"required": ["city"]}}));
        for (body, reason) in [
            (droning(&server, 9), "truncated"),
            (invalid, "invalid"),
            (droning(&server, 900), "looping"),
        ] {
            let (reply, route) = ask(&server, path, &body, is_streamed);
            assert_eq!(
                json!([route["tier"], route["reason"], route["cost_usd"]]),
                json!(["frontier", reason, CALL_USD])
            );
            let (never_drafted, route) = ask(&server, path, &by("frontier", &body), is_streamed);
            assert!(reply.to_string().contains("above.") && route["reason"] == "pinned");
            assert_eq!(reply, never_drafted);
        }
    }
}

#[test]
fn the_verdict_is_read_from_the_drafts_own_cache() {
    let setup = Setup::new(&Upstream::proper().tier("frontier", ""));
    let server = setup.start(&["--threshold", "0"]);
    let prompt = server.chat(calling(CHAT, json!({})))["usage"]["prompt_tokens"]
        .as_u64()
        .unwrap();
    let entry = &setup.export("--jsonl")[0];
    let [cached, generated] =
        ["local_cached_tokens", "local_output_tokens"].map(|name| entry[name].as_u64().unwrap());
    assert!(cached >= prompt + generated - 1, "{entry}");
}

#[test]
fn what_the_local_model_cannot_take_goes_straight_up() {
    let (upstream, url) = (Upstream::proper(), "data:image/png;base64,AA==");
    let server = trusting(&upstream, &[]);
    let images = [
        json!({"type": "image_url", "image_url": {"url": url}}),
        json!({"type": "input_image", "image_url": url}),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}),
    ];
    for (path, image) in PATHS.into_iter().zip(images) {
        let reason = |content: Value| {
            ask(
                &server,
                path,
                &turn(json!([{"role": "user", "content": content}]), 9),
                true,
            )
            .1["reason"]
                .take()
        };
        assert_eq!(
            [reason("~".repeat(5000).into()), reason(json!([image]))],
            ["too_long", "images"]
        );
        assert_eq!(
            upstream.heard().pop().unwrap().body["messages"][0]["content"][0]["image_url"]["url"],
            url
        );
    }
}

#[test]
fn a_conversation_stays_up_for_a_few_turns_and_others_do_not() {
    let server = trusting(&Upstream::proper(), &["--sticky-turns", "2"]);
    assert_eq!(
        server.chat(droning(&server, 9))["reflexd"]["reason"],
        "truncated"
    );
    let reasons = |opening: &str| {
        let mut messages = vec![json!({"role": "user", "content": opening})];
        [(); 3].map(|()| {
            messages.extend([
                json!({"role": "assistant", "content": FROM_ABOVE}),
                json!({"role": "user", "content": "On."}),
            ]);
            server.chat(with(
                calling(CHAT, json!({})),
                json!({"messages": messages}),
            ))["reflexd"]["reason"]
                .take()
        })
    };
    assert_eq!(
        [reasons("Goodbye"), reasons("Hello")],
        [["confident"; 3], ["sticky", "sticky", "confident"]]
    );
}

#[test]
fn a_conversation_that_goes_round_in_circles_goes_up() {
    let server = trusting(&Upstream::proper(), &["--sticky-turns", "0"]);
    let reason = |rounds: &[(&str, &str)]| {
        let round = |(city, result): &(&str, &str)| {
            let function = json!({"name": "visit", "arguments": json!({"city": city}).to_string()});
            let call =
                json!({"role": "assistant", "tool_calls": [{"id": city, "function": function}]});
            [
                call,
                json!({"role": "tool", "tool_call_id": city, "content": result}),
            ]
        };
        let opening = std::iter::once(json!({"role": "user", "content": "Go."}));
        let messages: Value = opening.chain(rounds.iter().flat_map(round)).collect();
        server.chat(with(
            calling(CHAT, json!({})),
            json!({"messages": messages}),
        ))["reflexd"]["reason"]
            .take()
    };
    let failing = [
        ("Rome", "Error: shut"),
        ("Bern", "Error: shut"),
        ("Oslo", "Error: shut"),
    ];
    assert_eq!(
        [
            reason(&failing[..2]),
            reason(&failing),
            reason(&[("Zürich", "Rain")])
        ],
        ["confident", "stuck", "looping"]
    );
}

#[test]
fn a_draft_over_its_own_limit_is_written_in_full_if_no_upstream_answers() {
    let server = trusting(
        &Upstream::always(Says::error(401, "")),
        &["--draft-tokens", "4"],
    );
    let reply = server.chat(calling(CHAT, json!({})));
    assert_eq!(
        [
            &reply["reflexd"]["reason"],
            &reply["choices"][0]["finish_reason"]
        ],
        ["truncated", "tool_calls"]
    );
    assert_eq!(reply["reflexd"]["degraded"], true);
}

#[test]
fn an_unsound_draft_stands_in_for_an_upstream_only_if_that_is_asked_for() {
    let down = Upstream::always(Says::error(401, ""));
    let invalid = calling(CHAT, json!({"not": {"required": ["city"]}}));
    for (flags, status) in [
        (&[][..], 502),
        (&["--draft-tokens", "4"], 502),
        (&["--on-failure", "degrade"], 200),
    ] {
        let server = trusting(&down, flags);
        assert_eq!(
            [invalid.clone(), droning(&server, 900)].map(|body| server.post(CHAT, body).0),
            [status; 2]
        );
    }
}

#[test]
fn credentials_and_metadata_stay_here() {
    let upstream = Upstream::proper();
    let server = trusting(&upstream, &[]);
    let system = json!([{"type": "text", "text": "x-anthropic-billing-header: cch=private;"}, {"type": "text", "text": "Go."}]);
    let metadata = json!({
        "model": "frontier", "system": system, "user": "private", "metadata": {"user_id": "private"},
        "prompt_cache_key": "private", "safety_identifier": "private", "client_metadata": {"a": "private"},
    });
    let headers = [
        "authorization",
        "x-api-key",
        "cookie",
        "session_id",
        "user-agent",
    ]
    .map(|name| (name, "private"));
    for path in PATHS {
        assert_eq!(
            server
                .post_with(
                    path,
                    &headers,
                    with(hello(9), metadata.clone()).to_string().into()
                )
                .0,
            200
        );
        let heard = upstream.heard().pop().unwrap();
        assert!(!(heard.head + &heard.text).contains("private") && heard.text.contains("Hello"));
    }
}

#[test]
fn a_call_and_its_result_cross_from_each_protocol_to_each_kind_of_upstream() {
    // This one is greedy by default, and Anthropic's kind gets no temperature.
    let above = Server::tiny("qwen2", &["--context", "4096"]);
    let tier = |kind| {
        format!(
            "[[upstreams]]\nname = {kind:?}\nkind = {kind:?}\nurl = \"http://{}/v1\"\n",
            above.address
        )
    };
    let kinds = ["openai", "responses", "anthropic"];
    let server = Setup::new(&kinds.map(tier).concat()).start(&[]);
    for (kind, path) in kinds
        .into_iter()
        .flat_map(|kind| PATHS.map(|path| (kind, path)))
    {
        let mut body = by(kind, &calling(path, json!({})));
        let call =
            json!({"id": "c1", "function": {"name": "visit", "arguments": "{\"city\": \"Rome\"}"}});
        let (field, history) = match path {
            CHAT => (
                "messages",
                [
                    json!({"role": "assistant", "tool_calls": [call]}),
                    json!({"role": "tool", "tool_call_id": "c1", "content": "Rain"}),
                ],
            ),
            RESPONSES => (
                "input",
                [
                    with(
                        json!({"type": "function_call", "call_id": "c1"}),
                        call["function"].clone(),
                    ),
                    json!({"type": "function_call_output", "call_id": "c1", "output": "Rain"}),
                ],
            ),
            _ => (
                "messages",
                [
                    json!({"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "visit", "input": {"city": "Rome"}}]}),
                    json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Rain"}]}),
                ],
            ),
        };
        body[field].as_array_mut().unwrap().extend(history);
        assert_eq!(
            ask(&server, path, &body, false).0,
            ask(&above, path, &body, false).0,
            "{path} to {kind}"
        );
        // The upstream has just cached this prompt, so equal counts show that it was given the same one.
        let usage = server.post_ok(path, &body)["usage"].take();
        assert!(usage.is_object(), "{path} to {kind}");
        assert_eq!(
            usage,
            above.post_ok(path, &body)["usage"],
            "{path} to {kind}"
        );
    }
}

#[test]
fn what_the_cascade_cannot_do_is_refused_by_name() {
    let server = trusting(&Upstream::proper(), &[]);
    for (path, more, field) in [
        (CHAT, json!({"n": 2}), "n"),
        (CHAT, json!({"logprobs": true}), "logprobs"),
        (
            CHAT,
            json!({"reflexd": {"policy": "cheap"}}),
            "reflexd.policy",
        ),
        ("/v1/completions", json!({"prompt": "a"}), "model"),
    ] {
        let (status, body) = server.post(path, with(hello(9), more));
        assert_eq!((status, &body["error"]["param"]), (400, &json!(field)));
    }
}

#[test]
fn unlikely_tokens_bound_a_drafts_probability() {
    let (server, body) = (trusting(&Upstream::proper(), &[]), calling(CHAT, json!({})));
    let scored = server.chat(with(by("local", &body), json!({"logprobs": true})));
    let tokens = scored["choices"][0]["logprobs"]["content"]
        .as_array()
        .unwrap();
    let mean = tokens
        .iter()
        .map(|token| token["logprob"].as_f64().unwrap())
        .sum::<f64>()
        / tokens.len() as f64;
    let probability = server.chat(body)["reflexd"]["probability"]
        .as_f64()
        .unwrap();
    assert!(
        (probability / (2.0 * mean.exp()) - 1.0).abs() < 1e-4,
        "{probability}"
    );
}

#[test]
fn a_request_for_no_tokens_only_warms_the_cache() {
    let reply = trusting(&Upstream::proper(), &[])
        .post(MESSAGES, hello(0))
        .1;
    assert_eq!(
        [&reply["reflexd"]["tier"], &reply["stop_reason"]],
        ["local", "max_tokens"]
    );
}

#[test]
fn a_schema_that_an_upstream_refuses_goes_up_in_words_for_that_turn_alone() {
    let upstream = Upstream::start(|heard, _| {
        match heard.body["response_format"]
            .to_string()
            .contains("minimum")
        {
            true => Says::error(
                400,
                "Invalid schema for response_format: 'minimum' is not permitted.",
            ),
            false => Says::properly(heard),
        }
    });
    let server = trusting(&upstream, &[]);
    for schema in [json!({"minimum": 3}), json!({"type": "integer"})] {
        let format =
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
        assert_eq!(
            server.chat(with(by("frontier", &hello(9)), format))["reflexd"]["degraded"],
            false
        );
    }
    let [_, in_words, other] = &upstream.heard()[..] else {
        panic!("not three calls")
    };
    assert!(
        in_words.body["messages"][0]["content"]
            .as_str()
            .unwrap()
            .ends_with(r#"{"minimum":3}"#)
    );
    assert_eq!(other.body["response_format"]["type"], "json_schema");
}

#[test]
fn an_upstreams_filter_is_not_taken_for_a_length_limit() {
    let filtered = Says::Events(vec![
        json!({"choices": [{"finish_reason": "content_filter"}]}),
    ]);
    let server = trusting(&Upstream::always(filtered), &[]);
    let [chat, responses, messages] =
        PATHS.map(|path| server.post(path, by("frontier", &hello(9))).1);
    assert_eq!(
        [
            &chat["choices"][0]["finish_reason"],
            &responses["incomplete_details"]["reason"],
            &messages["stop_reason"]
        ],
        ["content_filter", "content_filter", "refusal"]
    );
}
