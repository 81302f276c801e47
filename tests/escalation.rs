//! Decisions that escalate: the gate, the upstreams, and what reaches them.

use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{
    CALL_USD, MockResponse, Server, Setup, Upstream, eventually, failure, merged, one_question,
    serve, tiny,
};

/// Who answered the question `q`, and why.
fn route(reply: &Value) -> [&str; 2] {
    ["tier", "reason"].map(|name| reply["answers"]["q"]["reflexd"][name].as_str().unwrap())
}

/// A decision with these options in its `reflexd` field.
fn with_options(options: Value) -> Value {
    merged(one_question("It failed."), json!({"reflexd": options}))
}

#[test]
fn only_the_doubtful_questions_go_up_and_in_one_call() {
    let upstream = Upstream::healthy();
    let server = Setup::new(&upstream.config("frontier", "")).start(&[]);
    let mut questions = json!({});
    for n in 0..5 {
        questions[format!("id{n}")] = json!({
            "type": "noul",
            "instructions": format!("Is it {n}?"),
        });
    }

    let ask = |options: Value| -> Vec<Value> {
        let body = json!({"state": "It failed.", "questions": questions, "reflexd": options});
        let reply = server.decide(body);
        reply["answers"]
            .as_object()
            .unwrap()
            .values()
            .cloned()
            .collect()
    };

    let probability = |answer: &Value| answer["reflexd"]["probability"].as_f64().unwrap();

    // Two of the five answers are below this threshold.
    let local = ask(json!({"policy": "local"}));
    let mut probabilities: Vec<f64> = local.iter().map(probability).collect();
    probabilities.sort_by(f64::total_cmp);
    let threshold = (probabilities[1] + probabilities[2]) / 2.0;

    let gated = ask(json!({"threshold": threshold}));
    let mut doubted = Vec::new();
    for (n, before) in local.iter().enumerate() {
        let after = &gated[n];
        let route = &after["reflexd"];
        assert_eq!(route["probability"], probability(before));
        if probability(before) < threshold {
            doubted.push(format!("Is it {n}?"));
            assert_eq!(after["noul"], json!(0.0));
            assert_eq!(route["tier"], "frontier");
            assert_eq!(route["reason"], "doubtful");
            assert_eq!(route["cost_usd"], CALL_USD / 2.0);
        } else {
            assert_eq!(after["noul"], before["noul"]);
            assert_eq!(route["tier"], "local");
            assert_eq!(route["reason"], "confident");
            assert_eq!(route["cost_usd"], json!(0.0));
        }
    }

    let [call] = &upstream.requests()[..] else {
        panic!("not one call")
    };
    let sent = call.questions();
    let texts: Vec<_> = sent
        .values()
        .map(|asked| asked["question"].clone())
        .collect();
    assert_eq!(texts, doubted);

    let schema = &call.body["response_format"]["json_schema"]["schema"];
    assert_eq!(schema["properties"]["q2"]["enum"], json!(["yes", "no"]));
}

/// The reply of a System One upstream that gives `stop` this probability.
fn system_one(stop: f64) -> MockResponse {
    let answer = json!({
        "type": "choice",
        "choice": "stop",
        "probabilities": {"retry": 1.0 - stop, "stop": stop},
    });
    let usage = json!({"input_tokens": 100, "output_tokens": 0});
    MockResponse::json(json!({"answers": {"q": answer}, "usage": usage}))
}

#[test]
fn a_middle_upstream_is_gated_by_each_policys_threshold() {
    // The middle upstream takes the probability of its answer from the state.
    let middle =
        Upstream::start(|request, _| system_one(request.body["state"][0].as_f64().unwrap()));
    let top = Upstream::healthy();
    let tables = [
        middle.config("jev", "kind = \"systemone\""),
        top.config("frontier", "learn = false"),
    ];

    // No question fits in the judge's context, so only the middle upstream's answers are gated.
    let setup = Setup::new(&tables.concat());
    let server = setup.start(&["--context", "32"]);

    let cases = [
        (json!("fast"), 0.7),
        (json!("balanced"), 0.9),
        (json!(null), 0.9),
        (json!("quality"), 0.99),
    ];
    for (policy, threshold) in cases {
        let ask = |stop: f64| {
            let body = with_options(json!({"policy": policy}));
            server.decide(merged(body, json!({"state": [stop]})))
        };

        let kept = ask(threshold + 0.001);
        let passed = ask(threshold - 0.001);
        assert_eq!(route(&kept), ["jev", "too_long"]);
        assert_eq!(route(&passed), ["frontier", "too_long"]);
        assert_eq!(
            passed["answers"]["q"]["reflexd"]["cost_usd"],
            0.001 + CALL_USD
        );
    }
    assert_eq!(middle.requests().len(), 8);
    assert_eq!(top.requests().len(), 4);
}

#[test]
fn a_system_one_upstream_gets_the_clients_own_text_and_the_servers_key_alone() {
    let upstream = Upstream::always(system_one(1.0));
    let setup =
        Setup::new(&upstream.config("jev", "kind = \"systemone\"\napi_key_env = \"JEV_KEY\""));
    let server = Server::start(setup.command(&["--threshold", "1"]).env("JEV_KEY", "ours"));
    let state = r#"{"z": 123456789012345678901234567890, "a": 1.10}"#;
    let question = r#"{"criteria": {"stop": {"why": [1]}, "retry": null}, "type": "choice"}"#;
    let body = format!(
        concat!(
            r#"{{"state": {}, "questions": {{"q": {}}}, "#,
            r#""user": "theirs", "reflexd": {{}}}}"#,
        ),
        state, question
    );
    let headers = [
        ("authorization", "Bearer theirs"),
        ("content-encoding", "zstd"),
    ];
    let compressed = zstd::encode_all(body.as_bytes(), 1).unwrap();
    let (_, reply) = server.post_with("/v1/systemone", &headers, compressed);
    assert_eq!(route(&reply), ["jev", "doubtful"]);

    let request = &upstream.requests()[0];
    assert_eq!(
        request.text,
        format!(r#"{{"model":"big","state":{state},"questions":{{"q":{question}}}}}"#)
    );
    assert!(request.head.starts_with("post /v1/systemone "));
    assert_contains(&request.head, "authorization: bearer ours\r\n");
    assert!(!request.head.contains("theirs"));
    assert!(!request.head.contains("content-encoding"));
}

#[test]
fn under_the_local_policy_nothing_leaves_whatever_a_request_asks() {
    let upstream = Upstream::healthy();
    let setup = Setup::new(&upstream.config("frontier", ""));
    let local_only = setup.start(&["--policy", "local"]);
    let escalating = setup.start(&["--threshold", "1"]);
    let image = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]);

    // It is enough that either the server or the request has the local policy.
    let cases = [
        (&local_only, json!({"policy": "quality", "threshold": 1})),
        (&escalating, json!({"policy": "local"})),
    ];
    for (server, options) in cases {
        let decide =
            |more| server.post("/v1/systemone", merged(with_options(options.clone()), more));
        assert_eq!(route(&decide(json!({})).1), ["local", "policy"]);
        assert_eq!(decide(json!({"state": "~".repeat(5000)})).0, 400);
        assert_eq!(decide(json!({"model": "frontier"})).0, 403);

        let chat = |model, content: Value| {
            let messages = json!([{"role": "user", "content": content}]);
            let body = json!({
                "model": model,
                "messages": messages,
                "max_tokens": 2,
                "reflexd": options,
            });
            server.post("/v1/chat/completions", body)
        };

        assert_eq!(chat("auto", "Hi".into()).1["reflexd"]["reason"], "policy");
        assert_eq!(chat("auto", image.clone()).0, 400);
        assert_eq!(chat("auto", "~".repeat(5000).into()).0, 400);
        assert_eq!(chat("frontier", "Hi".into()).0, 403);
    }
    for model in [json!("local"), json!("Local "), json!(tiny("llama"))] {
        let reply = escalating.decide(merged(one_question("x"), json!({"model": model})));
        assert_eq!(route(&reply), ["local", "policy"]);
    }
    assert_eq!(upstream.requests().len(), 0);

    let reply = escalating.decide(one_question("x"));
    assert_eq!(route(&reply), ["frontier", "doubtful"]);
}

#[test]
fn a_retry_joins_the_call_that_its_first_attempt_began() {
    let gate = Arc::new(Mutex::new(()));
    let shut = gate.lock().unwrap();
    let upstream = Upstream::gated(&gate);
    let server = Setup::new(&upstream.config("frontier", "")).start(&["--threshold", "1"]);

    let first_attempt = server.begin_post("/v1/systemone", &one_question("It failed."));
    eventually("the call has begun", || !upstream.requests().is_empty());
    drop(first_attempt);
    // Once this is answered, the server has seen the first client leave.
    server.decide(with_options(json!({"policy": "local"})));
    drop(shut);

    let retry = server.decide(one_question("It failed."));
    assert_eq!(
        retry["answers"]["q"]["reflexd"]["cost_usd"],
        json!(CALL_USD)
    );
    assert_eq!(upstream.requests().len(), 1);
}

#[test]
fn an_upstream_gets_no_more_calls_at_once_than_its_limit() {
    let busy = Mutex::new(());
    let upstream = Upstream::start(move |request, _| {
        let Ok(_alone) = busy.try_lock() else {
            return MockResponse::error(400, "two at once");
        };
        thread::sleep(std::time::Duration::from_millis(100));
        MockResponse::healthy(request)
    });
    let server = Setup::new(&upstream.config("frontier", "concurrency = 1")).start(&[]);
    thread::scope(|scope| {
        for state in ["a", "b", "c", "d"] {
            let server = &server;
            let body = merged(one_question(state), json!({"model": "frontier"}));
            scope.spawn(move || assert_eq!(route(&server.decide(body)), ["frontier", "pinned"]));
        }
    });
    assert_eq!(upstream.requests().len(), 4);
}

#[test]
fn refused_fields_are_dropped_and_stay_dropped() {
    let upstream = Upstream::start(|request, _| match &request.body {
        body if !body["temperature"].is_null() => {
            MockResponse::error(400, "'temperature' does not support 0 with this model")
        }
        body if !body["response_format"].is_null() => {
            MockResponse::error(400, "This model cannot do that.")
        }
        _ => {
            MockResponse::completion("Let me think {about it}.\n```json\n{\"q1\": \"Retry\"}\n```")
        }
    });
    let mut command = serve(tiny("llama"), &["--threshold", "1"]);
    command.args(["--upstream", &upstream.url, "--upstream-model", "big"]);
    let server = Server::start(command.env("REFLEXD_UPSTREAM_API_KEY", "ours"));
    for (state, calls) in [("a", 3), ("b", 4)] {
        let reply = server.decide(one_question(state));
        assert_eq!(route(&reply), ["upstream", "doubtful"]);
        assert_eq!(reply["answers"]["q"]["choice"], "retry");
        assert_eq!(upstream.requests().len(), calls);
    }
    for call in upstream.requests() {
        assert_contains(&call.head, "bearer ours");
        assert_eq!(call.body["model"], "big");
    }
}

#[test]
fn a_bad_cascade_is_refused_before_the_model_loads() {
    let table = |more: &str| {
        format!("[[upstreams]]\nname = \"a\"\nurl = \"http://127.0.0.1:1/v1\"\n{more}\n")
    };
    let priced = Upstream::healthy().config("b", "");

    let cases = [
        (
            table("kind = \"gemini\""),
            "line 5: unknown variant `gemini`",
        ),
        (table("api_key = \"secret\""), "unknown field `api_key`"),
        (
            table("api_key_env = \"UNSET\""),
            "UNSET, which should hold its key, is not set",
        ),
        (table("api_key_env = \"sk-secret\""), "not the key"),
        (table("timeout_s = 0"), "timeout_s must be above 0"),
        (
            table("prices = {input = -1, output = 1}"),
            "prices must be from 0",
        ),
        (table("extra_body = {stream = true}"), "cannot set stream"),
        (table("").repeat(2), "two upstreams are named \"a\""),
        (
            table("").replace("\"a\"", "\"auto\""),
            "neither local nor auto",
        ),
        (table("").replace("http://", "secret@"), "URL must be like"),
        (
            table("").replace("/v1", "/v1/chat/completions"),
            "must end before /chat/completions",
        ),
        (
            format!("daily_budget_usd = 1\n{}", table("")),
            "which has no prices",
        ),
        (
            format!("daily_budget_usd = 1\n{}{priced}", table("")),
            "cannot limit the upstream \"a\"",
        ),
        (
            "[upstreams]".into(),
            "an upstream starts with [[upstreams]]",
        ),
        ("threshold = 90".into(), "from 0 to 1"),
        ("upstream_model = \"big\"".into(), "needs --upstream"),
        ("judge_model = \"./nowhere\"".into(), "--judge-model: "),
    ];
    for (config, cause) in cases {
        let line = failure(&mut Setup::new(&config).command(&[]));
        assert_contains(&line, cause);
        assert!(!line.contains("secret"), "{line}");
    }
}
