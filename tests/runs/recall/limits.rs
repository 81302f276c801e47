//! Whose runs are recalled, and where their text may go.

use std::fs;

use rusqlite::Connection;
use serde_json::{Value, json};

use super::{FRAME, REQUEST, School, asking, past_run, recalling, report};
use crate::assertions::assert_contains;
use crate::formats::stored;
use crate::runs::access::KEYS;
use crate::runs::storage::is_in_a_file;
use crate::runs::{CHAT, assistant, command, storing, user};
use crate::support::{Server, Upstream, merged};

#[track_caller]
fn recalled(server: &Server, body: Value) -> Value {
    report(server, body)["runs"].clone()
}

#[test]
fn no_key_recalls_another_s_runs() {
    let school = School::new(KEYS);
    let server = school.setup.start(&[]);
    let recall_as = |key, run| {
        let reply = server.post_ok_as(key, CHAT, recalling("frontier", json!({"run": run})));
        reply["reflexd"]["recall"]["runs"].clone()
    };
    assert_eq!(recall_as("sk-ana", "first"), json!([]));
    assert_eq!(recall_as("sk-ana", "second"), json!(["first"]));
    assert_eq!(recall_as("sk-ben", "second"), json!([]));
    assert_eq!(recall_as("sk-ops", "third"), json!([]));

    let path = "/v1/runs/second?key=ana";
    assert_contains(&server.get_ok_as("sk-ana", path).to_string(), "Lesson");
    assert!(
        !server
            .get_ok_as("sk-ops", path)
            .to_string()
            .contains("Lesson")
    );
}

#[test]
fn recall_crosses_no_salt_and_no_task() {
    let school = School::new("");
    let server = school.setup.start(&[]);
    let salted = |body, salt| merged(body, json!({"cache_salt": salt}));
    let past = |run| asking("frontier", json!({"run": run, "task": "shipping"}));
    past_run(&server, salted(past("of-ana"), "ana"), "");
    past_run(&server, past("plain"), "");

    let new = |task: Value| recalling("frontier", json!({"task": task}));
    assert_eq!(recalled(&server, new("shipping".into())), json!(["plain"]));
    assert_eq!(recalled(&server, new(Value::Null)), json!(["plain"]));
    assert_eq!(recalled(&server, new("billing".into())), json!([]));
    let salted_new = |salt| salted(new(Value::Null), salt);
    assert_eq!(recalled(&server, salted_new("ana")), json!(["of-ana"]));
    assert_eq!(recalled(&server, salted_new("ben")), json!([]));

    // Two users of one key may choose the same name for a run.
    let shared = recalling("frontier", json!({"run": "shared"}));
    server.chat(salted(shared.clone(), "ana"));
    let other = server.chat(salted(shared, "ben"));
    assert_eq!(other["reflexd"]["recall"]["status"], "withheld");
    assert_eq!(school.openings().pop().unwrap(), REQUEST);
    assert_eq!(recalled(&server, salted_new("ana")), json!(["of-ana"]));
}

/// Stores a run that may leave the machine, and one for each way to stay on it.
fn store_runs_of_each_privacy(server: &Server) {
    past_run(server, asking("frontier", json!({"run": "open"})), "Public");
    past_run(server, asking("local", json!({"run": "model"})), "Private");
    let by_policy = json!({"run": "policy", "policy": "local"});
    past_run(server, asking("auto", by_policy), "Secret");
}

#[test]
fn what_was_kept_local_reaches_no_upstream_as_a_source_or_in_a_briefing() {
    let school = School::new("");
    let server = school.setup.start(&[]);
    store_runs_of_each_privacy(&server);

    let by_policy = recalling("auto", json!({"policy": "local"}));
    for body in [recalling("local", json!({})), by_policy] {
        let report = report(&server, body);
        assert_eq!(report["curator"], "local");
        assert_eq!(report["runs"], json!(["policy", "model", "open"]));
    }
    assert!(school.tutor.requests().is_empty());

    // A run that was briefed on the machine goes on beyond it.
    server.chat(recalling("local", json!({"run": "mixed"})));
    let escalated = server.chat(recalling("frontier", json!({"run": "mixed"})));
    assert_eq!(escalated["reflexd"]["recall"]["status"], "withheld");
    assert!(!school.sent().contains(FRAME));

    let open = recalling("frontier", json!({}));
    assert_eq!(recalled(&server, open.clone()), json!(["open"]));
    let local_curator = school.setup.start(&["--curator", "local"]);
    assert_eq!(recalled(&local_curator, open), json!(["open"]));
    let sent = school.sent();
    assert!(sent.contains("Public") && !sent.contains("Private") && !sent.contains("Secret"));
}

#[test]
fn an_operator_can_share_the_local_model_s_runs_and_never_the_policy_s() {
    let school = School::new("recall_shares_local = true");
    let server = school.setup.start(&[]);
    store_runs_of_each_privacy(&server);

    let shared = report(&server, recalling("local", json!({})));
    assert_eq!(shared["curator"], "tutor");
    assert_eq!(shared["runs"], json!(["model", "open"]));
    let by_request = report(&server, recalling("local", json!({"policy": "local"})));
    assert_eq!(by_request["curator"], "local");
    let closed = school.setup.start(&["--policy", "local"]);
    let by_server = report(&closed, recalling("auto", json!({})));
    assert_eq!(by_server["curator"], "local");

    assert_eq!(school.tutor.requests().len(), 1);
    assert!(school.sent().contains("Private") && !school.sent().contains("Secret"));
}

#[test]
fn a_run_with_a_reply_that_must_not_be_learned_from_is_not_recalled() {
    let upstream = Upstream::healthy();
    let config = |more| upstream.config("frontier", more);
    let allowed = storing(&config(""));
    let barred = storing(&config("learn = false"));
    for (answering, recalling_from, expected) in [
        (&allowed, &allowed, json!(["past"])),
        (&allowed, &barred, json!([])),
        (&barred, &allowed, json!([])),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let arguments = ["--state-dir", folder.path().to_str().unwrap()];
        let past = asking("frontier", json!({"run": "past"}));
        past_run(&answering.start(&arguments), past, "");
        let server = recalling_from.start(&arguments);
        assert_eq!(recalled(&server, recalling("local", json!({}))), expected);
    }
}

#[test]
fn a_deleted_run_is_never_recalled_again_even_through_a_briefing() {
    let school = School::new("");
    let server = school.setup.start(&[]);
    for run in ["by-route", "by-command"] {
        let request = user(&format!("{REQUEST} {} xyzzy", "Now. ".repeat(50)));
        let body = json!({"model": "frontier", "messages": [request], "reflexd": {"run": run}});
        past_run(&server, body, "");
    }
    let briefed = recalling("frontier", json!({"run": "briefed"}));
    let sources = || server.chat(briefed.clone())["reflexd"]["recall"]["runs"].take();
    assert_eq!(sources(), json!(["by-command", "by-route"]));
    assert!(is_in_a_file(&school.setup, "xyzzy"));

    assert_eq!(server.delete("/v1/runs/by-route").0, 200);
    command(&school.setup, &["delete", "by-command"]).unwrap();
    assert!(!is_in_a_file(&school.setup, "xyzzy"));
    // The run that was briefed keeps its notes, also where its history has been rewritten.
    assert_eq!(sources(), json!([]));
    let rewritten = json!({"messages": [user("A summary."), assistant("Yes."), user("On.")]});
    server.chat(merged(briefed, rewritten));
    assert_contains(&school.openings().pop().unwrap(), "- Lesson 0.");

    let new = recalling("frontier", json!({}));
    assert_eq!(recalled(&server, new), json!(["briefed"]));
    let asked = school.tutor.requests().pop().unwrap().text;
    assert_contains(&asked, "Agent said:");
    assert!(!asked.contains("xyzzy") && !asked.contains("Lesson 0"));
}

#[test]
fn an_older_ledger_s_runs_are_recalled_on_the_machine_and_within_their_salt() {
    let school = School::new("");
    let path = school.setup.state_dir().join("ledger.sqlite");
    fs::write(&path, stored("ledger-3.sqlite")).unwrap();
    let reply = json!({"choices": [{"message": assistant("Done."), "finish_reason": "stop"}]});
    let insert = "INSERT INTO trajectories VALUES ('req_' || ?1, ?1, 1, ?2, ?3, ?4, '')";
    let ledger = Connection::open(&path).unwrap();
    for (name, salt) in [("plain", ""), ("salted", "ana")] {
        let body = json!({"messages": [user(REQUEST)], "cache_salt": salt});
        let values = [name, CHAT, &body.to_string(), &reply.to_string()];
        ledger.execute(insert, values).unwrap();
    }
    drop(ledger);

    let server = school.setup.start(&[]);
    let new = |model| recalling(model, json!({"task": "shipping"}));
    assert_eq!(recalled(&server, new("local")), json!(["run_plain"]));
    assert_eq!(recalled(&server, new("frontier")), json!([]));
}
