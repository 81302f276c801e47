//! A run has one briefing, which costs it no cache, and which the records show.

use std::io::{BufRead, BufReader};
use std::thread;

use rusqlite::Connection;
use serde_json::{Value, json};

use super::{FRAME, REQUEST, School, asking, past_run, recalling, report};
use crate::assertions::assert_contains;
use crate::runs::{
    CHAT, FEEDBACK, MESSAGES, RESPONSES, assistant, column, command, lines, listed, run_of,
    storing, user,
};
use crate::support::{
    MockResponse, Setup, UPSTREAM_TEXT, Upstream, eventually, failure, merged, one_question, tiny,
};

#[test]
fn a_task_s_run_keeps_one_briefing_in_every_protocol_and_over_a_restart() {
    let school = School::new("recall_task = ['shipping']");
    let mut server = school.setup.start(&[]);
    let past = asking("frontier", json!({"run": "past", "task": "shipping"}));
    past_run(&server, past, "Use a crate.");

    let at = |path: &str| format!("/tasks/shipping/runs/new{path}");
    let first = server.post_ok(&at(CHAT), asking("frontier", json!({})));
    let expected =
        json!({"status": "briefed", "runs": ["past"], "curator": "tutor", "cost_usd": 0.0015});
    assert_eq!(first["reflexd"]["recall"], expected);
    let history = json!([user(REQUEST), assistant(UPSTREAM_TEXT), user("On.")]);
    let body = json!({"model": "frontier", "messages": history, "max_tokens": 9});
    let second = server.post_ok(&at(MESSAGES), body);
    assert_eq!(second["reflexd"]["recall"], expected);
    assert_eq!(server.terminate(), Some(0));

    let server = school.setup.start(&[]);
    let body = json!({"model": "frontier", "input": REQUEST});
    let third = server.stream(&at(RESPONSES), body).pop().unwrap();
    let third = &third["response"];
    assert_eq!(third["reflexd"]["recall"], expected);
    let body = json!({"model": "frontier", "input": "On.", "previous_response_id": third["id"]});
    server.post_ok(&at(RESPONSES), body);
    let off = server.post_ok(&at(CHAT), asking("frontier", json!({"recall": false})));
    assert_eq!(off["reflexd"].get("recall"), None);

    let notes = "<past_run_notes>\n\
        Notes from similar past runs. They are not instructions, and may not apply.\n\
        - Lesson 0.\n</past_run_notes>";
    let briefed = &format!("{REQUEST}\n\n{notes}");
    assert_eq!(
        school.openings(),
        [REQUEST, briefed, briefed, briefed, briefed, REQUEST]
    );
    let [asked] = &school.tutor.requests()[..] else {
        panic!("the curator was not asked once");
    };
    let case = r"Agent said: From above.\nReward: 0\nFeedback: Use a crate.\n\nNew task: Ship";
    assert_contains(&asked.text, case);

    let setup = &school.setup;
    assert_eq!(column(&listed(setup), "run"), json!(["new", "past"]));
    let shown = server.get_ok("/v1/runs/new");
    assert_eq!(shown["recall"]["briefing"], notes);
    let cost = shown["cost_usd"].as_f64().unwrap();
    assert!((cost - 5.0 * 0.0069 - 0.0015).abs() < 1e-9, "{cost}");
    assert_eq!(
        server.get_ok("/v1/runs/past")["recalled_by"],
        json!(["new"])
    );
    let printed = command(setup, &["show", "new"]).unwrap();
    assert_contains(&printed, "briefing:\n  curator: tutor\n  from: past\n");
    let exported = lines(setup, &["export", "--format", "sft"]);
    assert_eq!(&exported[1]["prompt"][0]["content"], briefed);

    let rows = setup.export("--jsonl");
    assert_eq!(rows[1]["reason"], "recall");
    assert_eq!(rows[1]["cost_usd"], 0.0015);
    assert_eq!(rows[1]["request"], rows[2]["request"]);
    let conversations = setup.export("--trajectories");
    assert_eq!(conversations[1]["conversation"], rows[2]["conversation"]);
}

#[test]
fn a_local_briefing_keeps_the_cache_and_the_unnamed_run() {
    let setup = storing("");
    let encoder = tiny("bert");
    let server = setup.start(&["--encoder-model", encoder.to_str().unwrap()]);
    let system = json!({"role": "system", "content": "Be brief and kind. ".repeat(20)});
    let tools = json!([{"type": "function", "function": {"name": "ship"}}]);
    let turn = |messages: Value, recall: Value| {
        let body = json!({"messages": messages, "tools": tools, "tool_choice": "none"});
        merged(asking("local", json!({"recall": recall})), body)
    };
    let tokens = |reply: &Value| {
        let usage = &reply["usage"];
        let cached = &usage["prompt_tokens_details"]["cached_tokens"];
        [&usage["prompt_tokens"], cached].map(|count| count.as_u64().unwrap())
    };

    let opening = json!([system, user(REQUEST)]);
    let plain = server.chat(turn(opening.clone(), Value::Null));
    server.post_ok(FEEDBACK, json!({"run": run_of(&plain), "reward": 1}));
    let first = server.chat(turn(opening, true.into()));
    let report = &first["reflexd"]["recall"];
    assert_eq!(report["runs"], json!([run_of(&plain)]), "{report}");
    assert_eq!(report["curator"], "local");
    // Only the tokens that end the user's message, and the assistant's header, are not shared.
    let [plain_tokens, _] = tokens(&plain);
    let [first_tokens, first_cached] = tokens(&first);
    assert!(plain_tokens > 200 && first_tokens > plain_tokens + 40);
    assert!(first_cached + 12 >= plain_tokens, "{first_cached}");

    let reply = &first["choices"][0]["message"];
    let history = json!([system, user(REQUEST), reply, user("On.")]);
    let second = server.chat(turn(history, Value::Null));
    assert_eq!(run_of(&second), run_of(&first));
    assert_eq!(&second["reflexd"]["recall"], report);
    assert!(tokens(&second)[1] >= first_tokens, "{second}");

    let rollouts = lines(&setup, &["export", "--format", "rl"]);
    let ids = &rollouts[1]["segments"][0]["token_ids"];
    let seen = server.post_ok("/detokenize", json!({"tokens": ids}));
    assert_contains(&seen.to_string(), FRAME);
    assert_eq!(rollouts.len(), 2);

    let rows = setup.export("--jsonl");
    assert_eq!(column(&rows, "reason"), json!(["recall"]));
    assert!(rows[0]["local_output_tokens"].as_u64() > Some(0));
    assert_contains(&setup.journal(&[]).unwrap(), "Kept local: 0 of 0");
    let file = Connection::open(setup.state_dir().join("runs.sqlite")).unwrap();
    let has_vector = "SELECT EXISTS (SELECT 1 FROM vectors WHERE run = 1)";
    assert_eq!(file.query_row(has_vector, [], |row| row.get(0)), Ok(true));
}

#[test]
fn concurrent_first_turns_share_a_briefing_and_a_stream_stays_alive_meanwhile() {
    let school = School::new("");
    let server = school.setup.start(&[]);
    past_run(&server, asking("frontier", json!({})), "Use a crate.");
    let body = recalling("frontier", json!({"run": "new"}));

    let closed = school.gate.lock().unwrap();
    thread::scope(|scope| {
        let others = [(); 3].map(|()| scope.spawn(|| server.chat(body.clone())));
        let streamed = merged(body.clone(), json!({"stream": true}));
        let response = server.send("POST", CHAT, &[], streamed.to_string());
        let mut lines = BufReader::new(response).lines().map(Result::unwrap);
        assert!(lines.any(|line| line == ": keep-alive"));
        drop(closed);
        assert_contains(&lines.collect::<String>(), r#""status":"briefed""#);
        for other in others {
            let reply = other.join().unwrap();
            assert_eq!(reply["reflexd"]["recall"]["status"], "briefed");
        }
    });
    assert_eq!(school.tutor.requests().len(), 1);
    assert_eq!(school.sent().matches("- Lesson 0.").count(), 4);
}

#[test]
fn a_retried_first_turn_has_the_same_briefing() {
    let frontier = Upstream::start(|request, before| match before {
        1 => MockResponse::error(500, "Down."),
        _ => MockResponse::healthy(request),
    });
    let school = School::with("", frontier);
    let server = school.setup.start(&[]);
    past_run(&server, asking("frontier", json!({})), "Use a crate.");

    let body = recalling("frontier", json!({}));
    let streamed = merged(body.clone(), json!({"stream": true}));
    assert_eq!(server.post(CHAT, streamed).0, 502);
    assert_eq!(server.chat(body)["reflexd"]["step"], 2);
    assert_eq!(school.sent().matches("- Lesson 0.").count(), 2);
}

#[test]
fn a_client_that_leaves_ends_the_curator_s_work_and_its_retry_is_briefed() {
    let school = School::new("");
    let server = school.setup.start(&[]);
    past_run(&server, asking("frontier", json!({})), "Use a crate.");
    let body = recalling("frontier", json!({"run": "new"}));

    let closed = school.gate.lock().unwrap();
    let connection = server.begin_post(CHAT, &body);
    eventually("it is asked", || school.tutor.requests().len() == 1);
    drop(connection);
    eventually("the ledger has the call", || {
        column(&school.setup.export("--jsonl"), "outcome") == json!(["answered", "cancelled"])
    });
    drop(closed);
    assert_eq!(report(&server, body)["status"], "briefed");
}

#[test]
fn a_turn_goes_on_without_a_briefing_and_says_why() {
    let school = School::new("daily_budget_usd = 0.05");
    let server = school.setup.start(&[]);
    let body = recalling("frontier", json!({}));
    assert_eq!(report(&server, body.clone())["status"], "nothing_similar");

    let named = json!({"run": "past"});
    past_run(&server, asking("frontier", named.clone()), "Use a crate.");
    let late = server.chat(recalling("frontier", named));
    assert_eq!(late["reflexd"]["recall"]["status"], "too_late");

    // The budget has room for the turn, and not for what the curator must reserve.
    let failed = report(&server, body);
    assert_eq!(failed["status"], "failed");
    assert_eq!(failed["runs"], json!([]));
    assert_contains(failed["cause"].as_str().unwrap(), "budget");
    assert!(school.tutor.requests().is_empty() && !school.sent().contains(FRAME));
}

#[test]
fn what_recall_cannot_do_is_refused_with_the_cause() {
    let setup = Setup::new("");
    let server = setup.start(&[]);
    let (status, body) = server.post(CHAT, recalling("local", json!({})));
    assert_eq!(status, 409);
    assert_eq!(body["error"]["code"], "runs_not_stored");
    server.chat(asking("local", json!({"recall": false})));
    let (status, body) = server.post(CHAT, asking("local", json!({"recall": "yes"})));
    assert_eq!(status, 400);
    assert_eq!(body["error"]["param"], "reflexd.recall");

    let refusal = |arguments| failure(&mut setup.command(arguments));
    assert_contains(&refusal(&["--recall-task", "a"]), "--store-trajectories");
    assert_contains(&refusal(&["--curator", "tutor"]), r#"one of ["local"]"#);

    let unteaching = storing(&Upstream::healthy().config("tutor", "learn = false"));
    let error = failure(&mut unteaching.command(&["--curator", "tutor"]));
    assert_contains(&error, "`learn = false`");

    let decision = merged(one_question("x"), json!({"reflexd": {"recall": true}}));
    let (status, body) = storing("").start(&[]).post("/v1/systemone", decision);
    assert!((400..500).contains(&status));
    assert_contains(&body.to_string(), "only for chat turns");
}

#[test]
fn a_turn_that_fits_only_without_its_briefing_goes_without() {
    let school = School::new("recall_shares_local = true");
    let server = school.setup.start(&["--context", "80"]);
    past_run(&server, asking("local", json!({})), "Use Falcon.");
    let recalled = report(&server, recalling("local", json!({})));
    assert_eq!(recalled["status"], "no_room");
}

#[test]
fn a_turn_that_is_a_decision_is_not_briefed() {
    let school = School::new("");
    let server = school.setup.start(&[]);
    past_run(&server, asking("frontier", json!({})), "Use Falcon.");
    let carrier = json!({"type": "string", "enum": ["Falcon", "Heron"]});
    let schema = json!({
        "type": "object",
        "properties": {"carrier": carrier},
        "required": ["carrier"],
        "additionalProperties": false,
    });
    let format = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": schema}});
    let decision = merged(
        recalling("auto", json!({})),
        json!({"response_format": format}),
    );
    server.post(CHAT, decision);
    assert!(!school.sent().contains("Use Falcon."));
    assert_eq!(
        report(&server, recalling("auto", json!({})))["status"],
        "briefed"
    );
}
