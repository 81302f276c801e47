//! What a playbook does to the requests of a run.

use serde_json::{Value, json};

use super::{PIN, PLAYBOOKS, REQUEST, Shop, TASK, add, asking, described, framed, impose};
use crate::assertions::assert_contains;
use crate::runs::{CHAT, MESSAGES, RESPONSES, assistant, run_of, user};
use crate::support::{UPSTREAM_TEXT, merged};

fn tools(names: &[&str]) -> Value {
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": {}}});
    names.iter().map(tool).collect()
}

#[test]
fn a_task_without_playbooks_is_never_touched() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    server.post_ok(
        CHAT,
        json!({"model": "frontier", "messages": [user(REQUEST)], "max_tokens": 10}),
    );
    let untouched = shop.sent();

    impose(&server, json!({"instructions": "Be quick."}));
    let reply = server.post_ok(CHAT, asking("frontier", json!({"task": "other"})));
    assert_eq!(reply["reflexd"].get("playbook"), Some(&Value::Null));
    assert_eq!(shop.sent(), untouched);

    let other = server.get_ok("/v1/tasks/other");
    assert_eq!(
        (&other["promoted"], &other["candidates"]),
        (&Value::Null, &json!([]))
    );
    assert_eq!(server.get("/v1/tasks/unheard-of").0, 404);
}

#[test]
fn the_instructions_open_the_user_s_request_in_every_protocol() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    impose(&server, json!({"instructions": "Be quick."}));
    for path in [CHAT, RESPONSES, MESSAGES] {
        let body = merged(asking("frontier", json!({})), json!({"input": REQUEST}));
        let reply = server.post_ok(path, body);
        assert_eq!(reply["reflexd"]["playbook"], "imposed", "{path}");
        assert_eq!(
            shop.sent()["messages"],
            json!([user(&framed("Be quick.", REQUEST))])
        );
    }

    let chunks = server.stream(CHAT, asking("frontier", json!({})));
    assert_eq!(chunks[0]["reflexd"]["playbook"], "imposed");
}

#[test]
fn a_run_keeps_its_version_whatever_becomes_of_the_task() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    let before_any = server.post_ok(CHAT, asking("frontier", json!({"run": "early"})));
    impose(&server, json!({"instructions": "Be quick."}));
    let first = server.post_ok(CHAT, asking("frontier", json!({})));
    impose(&server, json!({"instructions": "Be slow."}));

    // The run has no name, so it is known by a history that lacks the instructions.
    let history = json!({"messages": [user(REQUEST), assistant(UPSTREAM_TEXT), user("On.")]});
    let second = server.post_ok(CHAT, merged(asking("frontier", json!({})), history.clone()));
    assert_eq!(run_of(&second), run_of(&first));
    assert_eq!(second["reflexd"]["playbook_version"], 1);
    let messages = json!([
        user(&framed("Be quick.", REQUEST)),
        assistant(UPSTREAM_TEXT),
        user("On.")
    ]);
    assert_eq!(shop.sent()["messages"], messages);

    let early = merged(
        asking("frontier", json!({"run": run_of(&before_any)})),
        history,
    );
    assert_eq!(
        server.post_ok(CHAT, early)["reflexd"]["playbook"],
        Value::Null
    );
    let new = server.post_ok(CHAT, asking("frontier", json!({})));
    assert_eq!(new["reflexd"]["playbook_version"], 2);
}

#[test]
fn a_harness_s_side_request_goes_as_it_was_written() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    impose(&server, json!({"instructions": "Be quick."}));
    let in_run = || asking("frontier", json!({"run": "r"}));
    server.post_ok(CHAT, merged(in_run(), json!({"tools": tools(&["ship"])})));

    let title = json!({"messages": [user("Write a title.")]});
    let reply = server.post_ok(CHAT, merged(in_run(), title.clone()));
    assert_eq!(reply["reflexd"]["playbook_skipped"], "side_request");
    assert_eq!(shop.sent()["messages"], title["messages"]);
}

#[test]
fn a_tool_is_hidden_unless_the_request_demands_it() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    impose(&server, json!({"hide_tools": ["fax", "absent"]}));
    let offered = |more: Value| {
        let body = merged(
            asking("frontier", json!({})),
            json!({"tools": tools(&["ship", "fax"])}),
        );
        server.post(CHAT, merged(body, more));
        let sent = shop.sent();
        let tools = sent["tools"].as_array().unwrap().iter();
        tools
            .map(|tool| tool["function"]["name"].clone())
            .collect::<Value>()
    };
    assert_eq!(offered(json!({})), json!(["ship"]));
    let demand = json!({"tool_choice": {"type": "function", "function": {"name": "fax"}}});
    assert_contains(&offered(demand).to_string(), "fax");
}

#[test]
fn a_playbook_turns_recall_on_unless_the_request_turns_it_off() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    impose(&server, json!({"recall": true}));
    let recall = |extension| {
        server.post_ok(CHAT, asking("frontier", extension))["reflexd"]["recall"].clone()
    };
    assert_eq!(recall(json!({}))["status"], "nothing_similar");
    assert_eq!(recall(json!({"recall": false})), Value::Null);
}

#[test]
fn a_run_that_chooses_its_playbook_stays_out_of_the_test() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    add(&server, "kind");
    let body = json!({"model": "frontier", "messages": [user(REQUEST)]});
    let under = |run, playbook| {
        server.post(
            &format!("/tasks/shop/runs/{run}/playbooks/{playbook}{CHAT}"),
            &body,
        )
    };
    assert_eq!(under("a", "kind@1").1["reflexd"]["playbook"], "kind");
    assert_eq!(under("b", "plain").1["reflexd"]["playbook"], Value::Null);
    assert_eq!(under("a", "plain").0, 400);
    assert_eq!(under("c", "kind@2").0, 404);
    assert_eq!(described(&server, "kind")["runs"], 0);
    assert_eq!(server.get_ok(TASK)["plain"]["runs"], 0);
}

#[test]
fn instructions_that_would_overflow_the_local_context_are_left_out() {
    let shop = Shop::new("");
    let server = shop.setup.start(&["--context", "256"]);
    impose(&server, json!({"instructions": "Be quick. ".repeat(500)}));
    let reply = server.post_ok(CHAT, asking("local", json!({})));
    assert_eq!(reply["reflexd"]["playbook_skipped"], "no_room");
}

#[test]
fn a_bad_playbook_is_refused_with_its_cause_and_leaves_no_trace() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    for (more, cause) in [
        (json!({"name": "plain"}), "cannot be `plain`"),
        (json!({"name": "a@1"}), "cannot have an @"),
        (json!({"instructions": " "}), "would change nothing"),
        (
            json!({"instructions": "x".repeat(16385)}),
            "at most 16384 bytes",
        ),
        (
            json!({"policy": "shadow"}),
            "must be local, fast, balanced or quality",
        ),
        (json!({"reasoning_effort": "much"}), "must be one of none"),
        (json!({"hide_tools": ["<a>"]}), "cannot be a tool's name"),
        (json!({"max_loss": 1}), "`max_loss` is unknown"),
    ] {
        let body = merged(json!({"name": "a", "instructions": "Be quick."}), more);
        let (status, reply) = server.post(PLAYBOOKS, body);
        assert_eq!(status, 400);
        assert_contains(reply["error"]["message"].as_str().unwrap(), cause);
    }
    assert_eq!(server.get_ok("/v1/tasks")["data"], json!([]));
    assert_eq!(server.post(PIN, "{}").0, 404);
}
