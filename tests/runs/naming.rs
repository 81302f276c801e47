//! The ways to name a run, what a reply says of it, and its reward.

use serde_json::{Value, json};

use super::{
    CHAT, FEEDBACK, MESSAGES, RESPONSES, assistant, column, command, lines, listed, run_of,
    storing, user,
};
use crate::assertions::assert_contains;
use crate::support::{
    CALL_USD, MockResponse, Setup, UPSTREAM_TEXT, Upstream, eventually, merged, one_question,
};

fn hello() -> Value {
    json!({"messages": [user("Hi")], "max_tokens": 2})
}

#[test]
fn a_run_is_named_in_the_body_in_headers_or_in_the_url() {
    let setup = storing(&Upstream::healthy().config("frontier", ""));
    let server = setup.start(&[]);
    let name = "ep/1 é%";
    let encoded = "ep%2F1%20%C3%A9%25";
    let named = json!({"reflexd": {"run": name, "task": "maze"}});

    let first = server.chat(merged(hello(), named.clone()));
    assert_eq!(first["reflexd"]["run"], name);
    assert_eq!(first["reflexd"]["task"], "maze");
    let pinned = merged(hello(), json!({"model": "frontier"})).to_string();
    let response = server.send("POST", MESSAGES, &[("x-reflexd-run", encoded)], pinned);
    assert_eq!(response.headers()["x-reflexd-run"], "ep/1%20%C3%A9%25");
    let prefix = format!("/tasks/maze/runs/{encoded}");
    let body = json!({"input": "Hi", "max_output_tokens": 2});
    let events = server.stream(&format!("{prefix}{RESPONSES}?beta=true"), body);
    assert_eq!(events.last().unwrap()["response"]["reflexd"]["step"], 3);
    let decision = merged(one_question("x"), json!({"model": "local"}));
    assert_eq!(run_of(&server.decide(merged(decision, named))), name);

    let score = json!({"reward": -0.5, "note": "Lost.\u{1b}[2J"});
    server.post_ok(&format!("{prefix}{FEEDBACK}"), score);
    let run = server.get_ok(&format!("/v1/runs/{encoded}"));
    let timeline = run["timeline"].as_array().unwrap();
    assert_eq!(
        column(timeline, "path"),
        json!([CHAT, MESSAGES, RESPONSES, "/v1/systemone"])
    );
    assert_eq!(
        column(timeline, "tier"),
        json!(["local", "frontier", "local", "local"])
    );
    assert_eq!(timeline[0]["input_tokens"], first["usage"]["prompt_tokens"]);
    assert_eq!(timeline[1]["cached_tokens"], 400);
    assert_eq!(run["cost_usd"], CALL_USD);
    assert_eq!(column(&listed(&setup), "reward"), json!([-0.5]));

    let shown = command(&setup, &["show", name]).unwrap();
    assert_contains(&shown, "Lost.\\u{1b}[2J");
    assert_contains(&shown, &format!("assistant:\n  {UPSTREAM_TEXT}"));
    assert_contains(&command(&setup, &["list"]).unwrap(), "$0.0069");
}

#[test]
fn every_route_works_under_a_prefix_which_no_log_or_metric_shows() {
    let setup = storing("operator_key = 'sk-ops'");
    let server = setup.start(&[]);
    let prefixes = [
        "/runs/secret-run",
        "/tasks/secret-task",
        "/runs/secret-2/tasks/secret-task",
    ];
    for prefix in prefixes {
        let at = |path: &str| format!("{prefix}{path}");
        assert_eq!(server.get(&at("/health")).0, 200);
        assert_eq!(server.send("HEAD", prefix, &[], "").status(), 200);
        assert_eq!(server.get(&at("/v1/models")).0, 401);
        assert_eq!(server.post(&at(CHAT), hello()).0, 401);
        assert_eq!(server.get_as("sk-ops", &at("/v1/nothing")).0, 404);
        server.get_ok_as("sk-ops", &at("/v1/models/local"));
        server.post_ok_as("sk-ops", &at("/v1/messages/count_tokens"), hello());
        server.post_ok_as("sk-ops", &at(CHAT), hello());
    }
    let runs = listed(&setup);
    assert_eq!(
        column(&runs, "task"),
        json!(["secret-task", "secret-task", null])
    );
    assert_eq!(runs[0]["run"], "secret-2");

    let metrics = server.send("GET", "/metrics", &[("x-api-key", "sk-ops")], "");
    let seen = metrics.text().unwrap() + &server.stop();
    assert_contains(&seen, "route=/v1/chat/completions");
    assert_contains(&seen, "route=\"/v1/chat/completions\"");
    assert!(!seen.contains("secret"), "{seen}");
}

#[test]
fn without_a_name_a_conversation_is_a_run_also_after_a_restart() {
    let setup = storing(&Upstream::healthy().config("frontier", ""));
    let server = setup.start(&[]);
    let first = json!({"model": "frontier", "input": "Hi", "messages": [user("Hi")]});
    let stored = server.post_ok(RESPONSES, &first);
    let next = json!({"model": "frontier", "input": "On.", "previous_response_id": stored["id"]});
    assert_eq!(run_of(&server.post_ok(RESPONSES, next)), run_of(&stored));
    server.stream(CHAT, first.clone());
    server.post_ok(MESSAGES, &first);

    drop(server);
    let server = setup.start(&[]);
    for (path, input) in [(CHAT, "Left."), (MESSAGES, "Right.")] {
        let messages = json!([user("Hi"), assistant(UPSTREAM_TEXT), user(input)]);
        server.post_ok(path, json!({"model": "frontier", "messages": messages}));
    }
    assert_eq!(column(&listed(&setup), "steps"), json!([2, 2, 2]));
}

#[test]
fn a_step_whose_client_left_is_kept_and_its_retry_joins_it() {
    let upstream = Upstream::start(|request, before| match before {
        0 => MockResponse::Nothing,
        _ => MockResponse::healthy(request),
    });
    let setup = storing(&upstream.config("frontier", ""));
    let server = setup.start(&[]);
    let body = json!({"model": "frontier", "messages": [user("Hi")]});
    let connection = server.begin_post(CHAT, &body);
    eventually("the call has begun", || !upstream.requests().is_empty());
    drop(connection);
    eventually("it is stored", || setup.export("--trajectories").len() == 1);

    let reply = server.chat(body);
    let run = &lines(&setup, &["show", run_of(&reply), "--json"])[0];
    let timeline = run["timeline"].as_array().unwrap();
    assert_eq!(
        column(timeline, "outcome"),
        json!(["cancelled", "answered"])
    );
    assert_eq!(
        run["messages"],
        json!([user("Hi"), assistant(UPSTREAM_TEXT)])
    );
}

#[test]
fn bad_names_and_rewards_are_refused_by_their_cause() {
    let setup = storing("");
    let server = setup.start(&[]);
    server.post_ok(&format!("/runs/r/tasks/maze{CHAT}"), hello());

    let named = |names: Value| merged(hello(), json!({"reflexd": names}));
    let long_note = json!({"run": "r", "reward": 1, "note": "n".repeat(20_000)});
    let cases = [
        (
            CHAT,
            named(json!({"run": ""})),
            "`reflexd.run` must have 1 to 256 bytes",
        ),
        (
            CHAT,
            named(json!({"task": "a\nb"})),
            "no control characters",
        ),
        (
            CHAT,
            named(json!({"run": 7})),
            "`reflexd.run` must be a string",
        ),
        (
            CHAT,
            named(json!({"run": "r", "task": "race"})),
            "is of the task \"maze\"",
        ),
        (
            "/runs/%FF/v1/messages",
            hello(),
            "The run in the URL must be UTF-8",
        ),
        (FEEDBACK, json!({"run": "r"}), "`reward` is required"),
        (FEEDBACK, json!({"reward": 1}), "`run` is required"),
        (
            FEEDBACK,
            json!({"run": "r", "reward": "1"}),
            "`reward` must be a number",
        ),
        (
            FEEDBACK,
            json!({"id": "dec_1", "reward": 1}),
            "goes with `run`",
        ),
        (FEEDBACK, long_note, "`note` may have at most 16384 bytes"),
    ];
    for (path, body, cause) in cases {
        let (status, reply) = server.post(path, body);
        assert_eq!(status, 400, "{reply}");
        assert_contains(reply["error"]["message"].as_str().unwrap(), cause);
    }
    assert_eq!(
        server.post(FEEDBACK, json!({"run": "s", "reward": 1})).0,
        404
    );
    let runs = listed(&setup);
    assert_eq!(column(&runs, "steps"), json!([1]));
    assert_eq!(runs[0]["reward"], Value::Null);
}

#[test]
fn a_server_that_stores_nothing_says_so() {
    let setup = Setup::new("");
    let server = setup.start(&[]);
    let refusals = [
        server.post(CHAT, merged(hello(), json!({"reflexd": {"task": "maze"}}))),
        server.post(&format!("/runs/r{MESSAGES}"), hello()),
        server.post("/runs/r/v1/systemone", one_question("x")),
        server.post(FEEDBACK, json!({"run": "r", "reward": 1})),
        server.get("/v1/runs"),
    ];
    for (status, reply) in refusals {
        assert_eq!(status, 409);
        assert_contains(&reply.to_string(), "--store-trajectories");
    }
    assert_eq!(server.chat(hello())["reflexd"].get("run"), None);
    assert_contains(
        &command(&setup, &["list"]).unwrap_err(),
        "--store-trajectories",
    );
}
