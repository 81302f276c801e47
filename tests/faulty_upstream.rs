//! Whatever an upstream does, a request ends in a marked fallback or a clear error.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{FROM_ABOVE, Says, Server, Setup, Upstream, chunk, one_question, with};

const CHAT: &str = "/v1/chat/completions";

fn turn() -> Value {
    json!({"model": "auto", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0})
}

/// The server doubts every answer.
fn doubting(tiers: &str, arguments: &[&str]) -> Server {
    Setup::new(&format!("threshold = 1\n{tiers}")).start(arguments)
}

fn says(value: &Value, cause: &str) -> bool {
    value.as_str().is_some_and(|text| text.contains(cause))
}

#[test]
fn each_fault_gives_the_local_answer_with_its_cause_or_an_error() {
    let elsewhere = Upstream::proper();
    let redirect = Says::Whole(
        307,
        format!("location: {}/chat/completions\r\n", elsewhere.url),
        String::new(),
    );
    for (fault, cause, status) in [
        (
            Says::error(429, "Slow down."),
            "answered 429: Slow down.",
            502,
        ),
        (
            Says::error(500, "Oops.\n\u{1b}[2J"),
            "answered 500: Oops.  [2J",
            502,
        ),
        (Says::error(401, "Bad key."), "answered 401", 502),
        (Says::error(400, "No."), "answered 400", 400),
        (redirect, "answered 307", 502),
        (Says::Nothing, "timed out after 0.2 s", 504),
        (Says::Stalls(Vec::new()), "timed out", 504),
        (Says::Cut(Vec::new()), "broke off its reply", 502),
        (
            Says::Whole(
                200,
                "content-type: application/json\r\n".into(),
                "<html>".into(),
            ),
            "not JSON",
            502,
        ),
        (Says::json(json!([1, 2])), "before it was complete", 502),
        (
            Says::json(json!({"error": "Overloaded."})),
            "reported an error: Overloaded.",
            502,
        ),
    ] {
        let upstream = Upstream::always(fault);
        let tier = upstream.tier(
            "frontier",
            if status == 504 {
                "timeout_s = 0.2"
            } else {
                "retries = 0"
            },
        );
        let server = doubting(&tier, &["--on-failure", "degrade"]);
        let local = |body| with(body, json!({"model": "local"}));
        let (answer, reply) = (
            server.decide(one_question("x"))["answers"]["q"].take(),
            server.chat(turn()),
        );
        assert!(answer["probabilities"].is_object(), "{answer}");
        assert_eq!(
            answer["probabilities"],
            server.decide(local(one_question("x")))["answers"]["q"]["probabilities"]
        );
        assert_eq!(reply["choices"], server.chat(local(turn()))["choices"]);
        let last_route = server
            .stream(CHAT, turn())
            .iter()
            .rev()
            .find_map(|event| event.get("reflexd").cloned());
        for route in [&answer["reflexd"], &reply["reflexd"], &last_route.unwrap()] {
            assert!(
                route["tier"] == "local"
                    && route["degraded"] == true
                    && says(&route["cause"], cause),
                "{route}"
            );
        }

        let server = doubting(&tier, &["--on-failure", "error"]);
        let (decision, chat) = (
            server.post("/v1/systemone", one_question("x")),
            server.post(CHAT, turn()),
        );
        assert!(
            decision.0 == status && says(&decision.1["detail"]["message"], cause),
            "{decision:?}"
        );
        assert!(
            chat.0 == status && says(&chat.1["error"]["message"], cause),
            "{chat:?}"
        );

        let server = doubting(&tier, &[]);
        assert_eq!(server.post("/v1/systemone", one_question("x")).0, status);
        assert_eq!(server.chat(turn())["reflexd"]["degraded"], true);
    }
    assert_eq!(elsewhere.heard().len(), 0);
}

#[test]
fn an_answer_outside_the_options_spoils_only_its_own_question() {
    let system_one = |bad: Value| {
        let good = json!({"choice": "stop", "probabilities": {"stop": 1}});
        (
            "systemone",
            Says::json(json!({"answers": {"q": bad, "other": good}})),
        )
    };
    for ((kind, fault), cause) in [
        (
            (
                "openai",
                Says::completion(r#"{"q1": "panic", "q2": "stop"}"#),
            ),
            "answered outside the options",
        ),
        (
            ("openai", Says::completion(r#"{"q2": "stop"}"#)),
            "left the question out",
        ),
        (
            system_one(json!({"choice": "panic", "probabilities": {"stop": 1}})),
            "answered outside the options",
        ),
        (
            system_one(json!({"probabilities": {"retry": 2, "stop": -1}})),
            "make no distribution",
        ),
        (system_one(json!("stop")), "gave no probabilities"),
    ] {
        let mut body = one_question("x");
        body["questions"]["other"] = body["questions"]["q"].clone();
        let reply = doubting(
            &Upstream::always(fault).tier("frontier", &format!("kind = {kind:?}")),
            &["--on-failure", "degrade"],
        )
        .decide(body);
        let [bad, good] = ["q", "other"].map(|id| &reply["answers"][id]["reflexd"]);
        assert!(
            bad["tier"] == "local" && bad["degraded"] == true && says(&bad["cause"], cause),
            "{bad}"
        );
        assert!(
            good["tier"] == "frontier" && good["degraded"] == false,
            "{good}"
        );
    }
}

#[test]
fn a_reply_that_breaks_off_is_an_error_in_a_stream_and_a_fallback_otherwise() {
    let call = json!({"choices": [{"delta": {"tool_calls": [{"function": {"name": "rm", "arguments": "{\"pa"}}]}}]});
    for fault in [Says::Cut, Says::Events, Says::Stalls] {
        let upstream = Upstream::always(fault(vec![chunk("Half"), call.clone()]));
        let tier = upstream.tier("frontier", "retries = 0\ntimeout_s = 2");
        for (path, ending) in [
            (CHAT, "data: {\"error\""),
            ("/v1/responses", "response.failed"),
            ("/v1/messages", "event: error"),
        ] {
            let text = doubting(&tier, &[]).text(
                path,
                with(
                    turn(),
                    json!({"stream": true, "input": "Hi", "max_output_tokens": 5}),
                ),
            );
            let (before, after) = text.split_once(ending).expect(&text);
            assert!(
                before.contains("Half") && after.contains("The reply is incomplete: frontier "),
                "{text}"
            );
            assert!(
                !text.contains("arguments.done") && !text.contains("message_stop"),
                "{text}"
            );
        }
        let whole = doubting(&tier, &[]).chat(turn());
        assert!(
            whole["reflexd"]["degraded"] == true && !whole.to_string().contains("Half"),
            "{whole}"
        );
    }
}

#[test]
fn a_retry_waits_as_long_as_it_is_told_and_a_long_pause_is_skipped() {
    let pausing = |seconds: u32| {
        Upstream::start(move |heard, before| match before {
            0 => Says::Whole(429, format!("retry-after: {seconds}\r\n"), String::new()),
            _ => Says::properly(heard),
        })
    };
    let (brief, long) = (pausing(2), pausing(600));
    let server = doubting(&(long.tier("long", "") + &brief.tier("brief", "")), &[]);
    for state in ["a", "b"] {
        assert_eq!(
            server.decide(one_question(state))["answers"]["q"]["reflexd"]["tier"],
            "brief"
        );
    }
    let calls = brief.heard();
    assert!(
        calls[1].time - calls[0].time >= Duration::from_secs(2) && calls[0].text == calls[1].text
    );
    assert_eq!([long.heard().len(), calls.len()], [1, 3]);
}

#[test]
fn a_dead_tier_is_skipped_after_three_failures() {
    let (dead, alive) = (
        Upstream::always(Says::error(503, "Down.")),
        Upstream::proper(),
    );
    let server = doubting(
        &(dead.tier("dead", "retries = 0") + &alive.tier("alive", "")),
        &[],
    );
    for _ in 0..5 {
        let reply = server.chat(turn());
        assert_eq!(
            [
                &reply["choices"][0]["message"]["content"],
                &reply["reflexd"]["tier"]
            ],
            [FROM_ABOVE, "alive"]
        );
    }
    assert_eq!(dead.heard().len(), 3);
    let (status, pinned) = server.post(CHAT, with(turn(), json!({"model": "dead"})));
    assert!(
        status == 502
            && says(
                &pinned["error"]["message"],
                "dead was skipped, after 3 failures in a row; it last answered 503"
            ),
        "{pinned}"
    );
}

#[test]
fn a_prompt_too_long_for_every_tier_is_still_the_error_that_makes_harnesses_compact() {
    let upstream = Upstream::always(Says::error(400, "prompt is too long: 9 tokens > 8 maximum"));
    let (status, body) =
        doubting(&upstream.tier("frontier", ""), &["--context", "8"]).post(CHAT, turn());
    assert_eq!(
        (status, &body["error"]["code"], upstream.heard().len()),
        (400, &json!("context_length_exceeded"), 1)
    );
}

#[test]
fn a_key_that_an_upstream_quotes_reaches_no_client() {
    let upstream = Upstream::always(Says::error(401, "Incorrect key: sk-ours."));
    let setup = Setup::new(&upstream.tier("frontier", "api_key_env = \"KEY\""));
    let reply = Server::start(setup.command(&[]).env("KEY", "sk-ours")).chat(turn());
    assert_eq!(
        reply["reflexd"]["cause"],
        "frontier answered 401: Incorrect key: [key]."
    );
}

#[test]
fn a_refusal_inside_a_stream_is_free_final_and_no_outage() {
    let failed = json!({"error": {"code": "context_length_exceeded", "message": "Too much."}});
    let upstream = Upstream::always(Says::Events(vec![
        json!({"type": "response.failed", "response": failed}),
    ]));
    let setup = Setup::new(&upstream.tier("frontier", "kind = \"responses\""));
    let server = setup.start(&[]);
    for calls in 1..=4 {
        let (status, body) = server.post(CHAT, with(turn(), json!({"model": "frontier"})));
        assert_eq!(
            (status, &body["error"]["code"], upstream.heard().len()),
            (400, &failed["error"]["code"], calls)
        );
    }
    let entry = &setup.export("--jsonl")[0];
    assert_eq!(
        json!([entry["tier"], entry["outcome"], entry["cost_usd"]]),
        json!(["frontier", "failed", 0.0])
    );
}

#[test]
fn a_turn_that_fails_slowly_has_its_errors_status_unless_it_is_streamed() {
    let tier = Upstream::always(Says::Nothing).tier("frontier", "timeout_s = 7");
    let (lenient, strict) = (
        doubting(&tier, &[]),
        doubting(&tier, &["--on-failure", "error"]),
    );
    let too_long = with(
        turn(),
        json!({"messages": [{"role": "user", "content": "~".repeat(5000)}]}),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(strict.post(CHAT, turn()).0, 504));
        scope.spawn(|| assert_eq!(lenient.post(CHAT, too_long).0, 504));
        // A line break would commit the status before the outcome is known.
        scope.spawn(|| assert!(lenient.text(CHAT, turn()).starts_with('{')));
        let text = strict.text(CHAT, with(turn(), json!({"stream": true})));
        assert!(
            text.split_once(": keep-alive\n\n")
                .is_some_and(|(_, after)| after.contains("timed out")),
            "{text}"
        );
    });
}

#[test]
fn a_request_that_an_upstream_echoes_is_not_quoted() {
    const STATE: &str = "The vault's code is 4711.";
    let detail = json!({"detail": [{"loc": ["body", "state"], "msg": "Too odd", "input": STATE}]});
    let in_its_message = Says::error(500, &format!("Cannot read \"{STATE}\""));
    for (kind, fault, cause) in [
        (
            "systemone",
            Says::Whole(422, String::new(), detail.to_string()),
            r#"422: Too odd at ["body","state"]"#,
        ),
        ("systemone", in_its_message.clone(), "500: Cannot read \"…"),
        ("openai", in_its_message, "500: Cannot read …"),
    ] {
        let setup = Setup::new(
            &Upstream::always(fault).tier("jev", &format!("kind = {kind:?}\nretries = 0")),
        );
        let server = setup.start(&["--threshold", "1", "--on-failure", "degrade"]);
        let reply = server.decide(one_question(STATE));
        assert!(
            says(&reply["answers"]["q"]["reflexd"]["cause"], cause),
            "{reply}"
        );
        assert!(!(setup.journal(&["--jsonl"]).unwrap() + &server.stop()).contains("code is 4711"));
    }
}

#[test]
fn an_error_in_the_middle_of_a_stream_reaches_only_its_client() {
    let upstream = Upstream::always(Says::Events(vec![
        chunk("Half"),
        json!({"error": {"message": "Bad: 4711"}}),
    ]));
    let setup = Setup::new(&upstream.tier("frontier", ""));
    let server = setup.start(&[]);
    assert!(
        server
            .text(
                CHAT,
                with(turn(), json!({"model": "frontier", "stream": true}))
            )
            .contains("Bad: 4711")
    );
    assert_eq!(
        setup.export("--jsonl")[0]["cause"],
        "frontier reported an error"
    );
    assert!(!server.stop().contains("Bad: 4711"));
}

#[test]
fn a_reply_that_its_upstream_cut_short_does_not_end_as_completed() {
    let ended = |reason: &str| {
        vec![
            chunk("Half"),
            json!({"choices": [{"delta": {}, "finish_reason": reason}]}),
        ]
    };
    let response = |kind: &str, status: Value| {
        vec![
            json!({"type": "response.output_text.delta", "delta": "Half"}),
            json!({"type": kind, "response": {"status": status}}),
        ]
    };
    for (kind, events, ending) in [
        ("openai", ended("length"), "response.incomplete"),
        ("openai", ended("content_filter"), "response.incomplete"),
        ("openai", ended("model_length"), "response.incomplete"),
        ("openai", ended("abort"), "response.failed"),
        ("openai", ended("stop"), "response.completed"),
        (
            "responses",
            response("response.incomplete", Value::Null),
            "response.incomplete",
        ),
        (
            "responses",
            response("response.completed", "incomplete".into()),
            "response.incomplete",
        ),
        (
            "responses",
            response("response.completed", "cancelled".into()),
            "response.failed",
        ),
    ] {
        let server = doubting(
            &Upstream::always(Says::Events(events)).tier("frontier", &format!("kind = {kind:?}")),
            &[],
        );
        let last = server
            .stream("/v1/responses", json!({"model": "frontier", "input": "Hi"}))
            .pop()
            .unwrap();
        assert_eq!(last["type"], ending, "{last}");
    }
}

#[test]
fn json_that_breaks_the_schema_of_its_answer_is_an_error() {
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"type": "integer", "minimum": 3}}});
    for (answer, status) in [("2", 502), ("3", 200)] {
        let server = doubting(
            &Upstream::always(Says::completion(answer)).tier("frontier", ""),
            &[],
        );
        let body = with(turn(), json!({"response_format": format}));
        let pinned = with(body.clone(), json!({"model": "frontier"}));
        assert_eq!(server.post(CHAT, &pinned).0, status);
        assert_eq!(
            server
                .text(CHAT, with(pinned, json!({"stream": true})))
                .contains("breaks the schema"),
            status == 502
        );
        assert_eq!(server.chat(body)["reflexd"]["degraded"], status == 502);
    }
}
