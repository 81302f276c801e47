//! Decisions that go up: the gate, the tiers, and what reaches them.

use std::sync::{Mutex, mpsc};
use std::thread;

use serde_json::{Value, json};

use crate::support::{
    CALL_USD, Says, Server, Setup, Upstream, failure, one_question, serve, tiny, with,
};

fn route(reply: &Value) -> [&str; 2] {
    ["tier", "reason"].map(|name| reply["answers"]["q"]["reflexd"][name].as_str().unwrap())
}

fn wishing(wishes: Value) -> Value {
    with(one_question("It failed."), json!({"reflexd": wishes}))
}

#[test]
fn only_the_doubtful_questions_go_up_and_in_one_call() {
    let upstream = Upstream::proper();
    let server = Setup::new(&upstream.tier("frontier", "")).start(&[]);
    let noul = |n| {
        (
            format!("id{n}"),
            json!({"type": "noul", "instructions": format!("Is it {n}?")}),
        )
    };
    let ask = |wishes| {
        let body = json!({"state": "It failed.", "questions": (0..5).map(noul).collect::<Value>(), "reflexd": wishes});
        server.decide(body)["answers"]
            .as_object()
            .unwrap()
            .values()
            .cloned()
            .collect::<Vec<_>>()
    };
    let (local, top) = (ask(json!({"policy": "local"})), |answer: &Value| {
        answer["reflexd"]["probability"].as_f64().unwrap()
    });
    let mut tops: Vec<f64> = local.iter().map(top).collect();
    tops.sort_by(f64::total_cmp);
    let threshold = (tops[1] + tops[2]) / 2.0;
    let mut doubted = Vec::new();
    for (n, (before, after)) in local
        .iter()
        .zip(ask(json!({"threshold": threshold})))
        .enumerate()
    {
        let route = &after["reflexd"];
        let expected = if top(before) < threshold {
            doubted.push(format!("Is it {n}?"));
            json!([0.0, "frontier", "doubtful", CALL_USD / 2.0, top(before)])
        } else {
            json!([before["noul"], "local", "confident", 0.0, top(before)])
        };
        assert_eq!(
            json!([
                after["noul"],
                route["tier"],
                route["reason"],
                route["cost_usd"],
                route["probability"]
            ]),
            expected
        );
    }
    let [call] = &upstream.heard()[..] else {
        panic!("not one call")
    };
    assert_eq!(
        call.questions()
            .values()
            .map(|asked| asked["question"].clone())
            .collect::<Vec<_>>(),
        doubted
    );
    assert_eq!(
        call.body["response_format"]["json_schema"]["schema"]["properties"]["q2"]["enum"],
        json!(["yes", "no"])
    );
}

fn system_one(stop: f64) -> Says {
    let answer = json!({"type": "choice", "choice": "stop", "probabilities": {"retry": 1.0 - stop, "stop": stop}});
    Says::json(
        json!({"answers": {"q": answer}, "usage": {"input_tokens": 100, "output_tokens": 0}}),
    )
}

#[test]
fn a_middle_tier_is_gated_by_each_policys_threshold() {
    let (middle, top) = (
        Upstream::start(|heard, _| system_one(heard.body["state"][0].as_f64().unwrap())),
        Upstream::proper(),
    );
    let setup = Setup::new(
        &(middle.tier("jev", "kind = \"systemone\"") + &top.tier("frontier", "learn = false")),
    );
    // The judge cannot take a state this long, so the middle tier alone is in question.
    let server = setup.start(&["--context", "32"]);
    for (policy, threshold) in [
        (json!("fast"), 0.7),
        (json!("balanced"), 0.9),
        (json!(null), 0.9),
        (json!("quality"), 0.99),
    ] {
        let ask = |stop: f64| {
            server.decide(with(
                wishing(json!({"policy": policy})),
                json!({"state": [stop]}),
            ))
        };
        let (kept, passed) = (ask(threshold + 0.001), ask(threshold - 0.001));
        assert_eq!(
            [route(&kept), route(&passed)],
            [["jev", "too_long"], ["frontier", "too_long"]]
        );
        assert_eq!(
            passed["answers"]["q"]["reflexd"]["cost_usd"],
            0.001 + CALL_USD
        );
    }
    assert_eq!([middle.heard().len(), top.heard().len()], [8, 4]);
}

#[test]
fn a_system_one_tier_gets_the_clients_own_text_and_the_servers_key_alone() {
    let upstream = Upstream::always(system_one(1.0));
    let setup =
        Setup::new(&upstream.tier("jev", "kind = \"systemone\"\napi_key_env = \"JEV_KEY\""));
    let server = Server::start(setup.command(&["--threshold", "1"]).env("JEV_KEY", "ours"));
    let state = r#"{"z": 123456789012345678901234567890, "a": 1.10}"#;
    let question = r#"{"criteria": {"stop": {"why": [1]}, "retry": null}, "type": "choice"}"#;
    let body = format!(
        r#"{{"state": {state}, "questions": {{"q": {question}}}, "user": "theirs", "reflexd": {{}}}}"#
    );
    let headers = [
        ("authorization", "Bearer theirs"),
        ("content-encoding", "zstd"),
    ];
    let reply = server
        .post_with(
            "/v1/systemone",
            &headers,
            zstd::encode_all(body.as_bytes(), 1).unwrap(),
        )
        .1;
    assert_eq!(route(&reply), ["jev", "doubtful"]);
    let heard = &upstream.heard()[0];
    assert_eq!(
        heard.text,
        format!(r#"{{"model":"big","state":{state},"questions":{{"q":{question}}}}}"#)
    );
    assert!(
        heard.head.starts_with("post /v1/systemone ")
            && heard.head.contains("authorization: bearer ours\r\n")
    );
    assert!(!heard.head.contains("theirs") && !heard.head.contains("content-encoding"));
}

#[test]
fn under_the_local_policy_nothing_leaves_whatever_a_request_asks() {
    let upstream = Upstream::proper();
    let setup = Setup::new(&upstream.tier("frontier", ""));
    let (shut, open) = (
        setup.start(&["--policy", "local"]),
        setup.start(&["--threshold", "1"]),
    );
    let image = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]);
    for (server, wishes) in [
        (&shut, json!({"policy": "quality", "threshold": 1})),
        (&open, json!({"policy": "local"})),
    ] {
        let decide = |more| server.post("/v1/systemone", with(wishing(wishes.clone()), more));
        assert_eq!(route(&decide(json!({})).1), ["local", "policy"]);
        assert_eq!(
            [
                decide(json!({"state": "~".repeat(5000)})).0,
                decide(json!({"model": "frontier"})).0
            ],
            [400, 403]
        );
        let chat = |model, content: Value| {
            let messages = json!([{"role": "user", "content": content}]);
            let body =
                json!({"model": model, "messages": messages, "max_tokens": 2, "reflexd": wishes});
            server.post("/v1/chat/completions", body)
        };
        assert_eq!(chat("auto", "Hi".into()).1["reflexd"]["reason"], "policy");
        let refused = [
            chat("auto", image.clone()),
            chat("auto", "~".repeat(5000).into()),
            chat("frontier", "Hi".into()),
        ];
        assert_eq!(refused.map(|(status, _)| status), [400, 400, 403]);
    }
    for model in [json!("local"), json!("Local "), json!(tiny("llama"))] {
        assert_eq!(
            route(&open.decide(with(one_question("x"), json!({"model": model})))),
            ["local", "policy"]
        );
    }
    assert_eq!(upstream.heard().len(), 0);
    assert_eq!(
        route(&open.decide(one_question("x"))),
        ["frontier", "doubtful"]
    );
}

#[test]
fn a_retry_joins_the_call_that_its_first_attempt_began() {
    let ((begun, has_begun), (answer, may_answer)) = (mpsc::channel(), mpsc::channel::<()>());
    let may_answer = Mutex::new(may_answer);
    let upstream = Upstream::start(move |heard, _| {
        begun.send(()).ok();
        may_answer.lock().unwrap().recv().ok();
        Says::properly(heard)
    });
    let server = Setup::new(&upstream.tier("frontier", "")).start(&["--threshold", "1"]);
    let first_attempt = server.begin_post("/v1/systemone", &one_question("It failed."));
    has_begun.recv().unwrap();
    drop(first_attempt);
    // Once this is answered, the server has seen the first client leave.
    server.decide(wishing(json!({"policy": "local"})));
    drop(answer);
    let retry = server.decide(one_question("It failed."));
    assert_eq!(
        (
            &retry["answers"]["q"]["reflexd"]["cost_usd"],
            upstream.heard().len()
        ),
        (&json!(CALL_USD), 1)
    );
}

#[test]
fn a_tier_gets_no_more_calls_at_once_than_its_limit() {
    let busy = Mutex::new(());
    let upstream = Upstream::start(move |heard, _| {
        let Ok(_alone) = busy.try_lock() else {
            return Says::error(400, "two at once");
        };
        thread::sleep(std::time::Duration::from_millis(100));
        Says::properly(heard)
    });
    let server = Setup::new(&upstream.tier("frontier", "concurrency = 1")).start(&[]);
    thread::scope(|scope| {
        for state in ["a", "b", "c", "d"] {
            let (server, body) = (
                &server,
                with(one_question(state), json!({"model": "frontier"})),
            );
            scope.spawn(move || assert_eq!(route(&server.decide(body)), ["frontier", "pinned"]));
        }
    });
    assert_eq!(upstream.heard().len(), 4);
}

#[test]
fn refused_fields_are_dropped_and_stay_dropped() {
    let upstream = Upstream::start(|heard, _| match &heard.body {
        body if !body["temperature"].is_null() => {
            Says::error(400, "'temperature' does not support 0 with this model")
        }
        body if !body["response_format"].is_null() => {
            Says::error(400, "This model cannot do that.")
        }
        _ => Says::completion("Let me think {about it}.\n```json\n{\"q1\": \"Retry\"}\n```"),
    });
    let mut command = serve(
        tiny("llama"),
        &[
            "--upstream",
            &upstream.url,
            "--upstream-model",
            "big",
            "--threshold",
            "1",
        ],
    );
    let server = Server::start(command.env("REFLEXD_UPSTREAM_API_KEY", "ours"));
    for (state, calls) in [("a", 3), ("b", 4)] {
        let reply = server.decide(one_question(state));
        assert_eq!(
            (route(&reply), &reply["answers"]["q"]["choice"]),
            (["upstream", "doubtful"], &json!("retry"))
        );
        assert_eq!(upstream.heard().len(), calls);
    }
    assert!(
        upstream
            .heard()
            .iter()
            .all(|call| call.head.contains("bearer ours") && call.body["model"] == "big")
    );
}

#[test]
fn a_bad_cascade_is_refused_before_the_model_loads() {
    let tier = |more: &str| {
        format!("[[upstreams]]\nname = \"a\"\nurl = \"http://127.0.0.1:1/v1\"\n{more}\n")
    };
    for (config, cause) in [
        (
            tier("kind = \"gemini\""),
            "line 5: unknown variant `gemini`",
        ),
        (tier("api_key = \"secret\""), "unknown field `api_key`"),
        (
            tier("api_key_env = \"UNSET\""),
            "UNSET, which should hold its key, is not set",
        ),
        (tier("api_key_env = \"sk-secret\""), "not the key"),
        (tier("timeout_s = 0"), "timeout_s must be above 0"),
        (
            tier("prices = {input = -1, output = 1}"),
            "prices must be from 0",
        ),
        (tier("extra_body = {stream = true}"), "cannot set stream"),
        (tier("").repeat(2), "two upstreams are named \"a\""),
        (
            tier("").replace("\"a\"", "\"auto\""),
            "neither local nor auto",
        ),
        (tier("").replace("http://", "secret@"), "URL must be like"),
        (
            tier("").replace("/v1", "/v1/chat/completions"),
            "must end before /chat/completions",
        ),
        (
            format!("daily_budget_usd = 1\n{}", tier("")),
            "which has no prices",
        ),
        (
            format!(
                "daily_budget_usd = 1\n{}{}",
                tier(""),
                Upstream::proper().tier("b", "")
            ),
            "cannot limit the upstream \"a\"",
        ),
        ("[upstreams]".into(), "a tier starts with [[upstreams]]"),
        ("threshold = 90".into(), "from 0 to 1"),
        ("upstream_model = \"big\"".into(), "needs --upstream"),
        ("judge_model = \"./nowhere\"".into(), "--judge-model: "),
    ] {
        let line = failure(&mut Setup::new(&config).command(&[]));
        assert!(line.contains(cause) && !line.contains("secret"), "{line}");
    }
}
