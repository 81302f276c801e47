//! Playbooks that are written for one run.

use serde_json::{Value, json};

use super::{REQUEST, Shop, asking, framed, impose, tutor};
use crate::assertions::assert_contains;
use crate::runs::{CHAT, FEEDBACK, assistant, turn, user};
use crate::support::{CALL_USD, MockResponse, UPSTREAM_TEXT, Upstream, merged};

#[test]
fn a_run_s_own_playbook_is_written_once_and_joins_the_bank_only_if_it_wins() {
    // The three candidates of a run are alike, and those of two runs differ.
    let numbering = tutor(|before| json!({"instructions": [format!("Lesson {}.", before / 3)]}));
    let shop = Shop::with("", Upstream::healthy(), numbering);
    let server = shop.setup.start(&[]);
    impose(&server, json!({"instructions": "Norway takes crates."}));
    impose(&server, json!({"just_in_time": true}));
    for (run, reward) in [("lost", 0), ("won", 1)] {
        server.post_ok(CHAT, asking("frontier", json!({"run": run})));
        server.post_ok(FEEDBACK, json!({"run": run, "reward": reward}));
    }

    server.post_ok(CHAT, asking("frontier", json!({"run": "new"})));
    let prompt = shop.tutor.requests().pop().unwrap().text;
    assert_contains(&prompt, "Norway takes crates.");
    assert_contains(&prompt, "Lesson 1.");
    assert!(!prompt.contains("Lesson 0."));

    server.stop();
    let server = shop.setup.start(&[]);
    let history = json!({"messages": [user(REQUEST), assistant(UPSTREAM_TEXT), user("On.")]});
    server.post_ok(
        CHAT,
        merged(asking("frontier", json!({"run": "new"})), history),
    );
    assert_eq!(
        shop.sent()["messages"][0],
        user(&framed("- Lesson 2.", REQUEST))
    );
    assert_eq!(shop.tutor.requests().len(), 9);

    let run = server.get_ok("/v1/runs/new");
    assert_eq!(run["playbook"]["own_instructions"], "- Lesson 2.");
    let writing_usd = 3.0 * (100.0 * 10.0 + 10.0 * 50.0) / 1e6;
    assert!((run["cost_usd"].as_f64().unwrap() - 2.0 * CALL_USD - writing_usd).abs() < 1e-9);
}

#[test]
fn a_run_that_opens_with_a_request_for_a_title_gets_instructions_for_its_work() {
    let numbering = tutor(|before| json!({"instructions": [format!("Lesson {}.", before / 3)]}));
    let shop = Shop::with("", Upstream::healthy(), numbering);
    let server = shop.setup.start(&[]);
    impose(&server, json!({"just_in_time": true}));
    let in_run = || asking("frontier", json!({"run": "r"}));
    server.post_ok(
        CHAT,
        merged(in_run(), json!({"messages": [user("Write a title.")]})),
    );
    let tools = json!({"tools": [{"type": "function", "function": {"name": "ship"}}]});
    for _ in 0..2 {
        server.post_ok(CHAT, merged(in_run(), tools.clone()));
        assert_eq!(
            shop.sent()["messages"][0],
            user(&framed("- Lesson 1.", REQUEST))
        );
    }
    assert_contains(&shop.tutor.requests()[5].text, REQUEST);
}

#[test]
fn candidates_are_repaired_or_dropped_and_the_judge_picks_among_the_rest() {
    let replies = [
        "I cannot.",
        r#"Here: {"instructions": ["Use a crate.", "Call fax first.", "Use a cr"#,
        r#"{"instructions": ["Use a tube."]}"#,
    ];
    let writer =
        Upstream::start(move |_, before| turn(json!({"content": replies[before]}), "stop"));
    let shop = Shop::with("", Upstream::healthy(), writer);
    let server = shop.setup.start(&[]);
    impose(
        &server,
        json!({"just_in_time": true, "hide_tools": ["fax"]}),
    );
    server.post_ok(CHAT, asking("frontier", json!({})));

    let valid = ["- Use a crate.", "- Use a tube."].map(|text| user(&framed(text, REQUEST)));
    assert!(
        valid.contains(&shop.sent()["messages"][0]),
        "{}",
        shop.sent()
    );
    let rows = shop.setup.export("--jsonl");
    let judged = rows
        .iter()
        .filter(|row| row["reason"] == "playbook" && row["tier"] == "local");
    assert_eq!(judged.count(), 1);
}

#[test]
fn a_run_goes_on_plain_if_its_playbook_cannot_be_written() {
    let shop = Shop::with(
        "",
        Upstream::healthy(),
        Upstream::always(MockResponse::error(400, "No.")),
    );
    let server = shop.setup.start(&[]);
    impose(&server, json!({"just_in_time": true}));
    let reply = server.post_ok(CHAT, asking("frontier", json!({"run": "r"})));
    assert_eq!(reply["reflexd"]["playbook_skipped"], "not_written");
    assert_eq!(shop.sent()["messages"], json!([user(REQUEST)]));
    assert_contains(
        server.get_ok("/v1/runs/r")["playbook"]["cause"]
            .as_str()
            .unwrap(),
        "No.",
    );
}

#[test]
fn the_local_model_writes_all_candidates_from_one_prompt() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    impose(&server, json!({"just_in_time": true}));
    let reply = server.post_ok(CHAT, asking("local", json!({})));
    let rows = shop.setup.export("--jsonl");
    let (writing, judging) = rows.split_first().unwrap();
    assert_eq!(writing["reason"], "playbook");
    let tokens = |row: &Value, column: &str| row[column].as_f64().unwrap();
    let computed = |row| tokens(row, "local_input_tokens") - tokens(row, "local_cached_tokens");

    // The candidates are drawn at random, and with them what the judge and the turn have to read.
    let for_the_judge: f64 = judging.iter().map(computed).sum();
    let for_the_turn = tokens(&reply["usage"], "prompt_tokens");
    let for_writing = server.metric("prefilled_tokens") - for_the_judge - for_the_turn;
    let one_prompt = tokens(writing, "local_input_tokens");
    assert!(
        for_writing < 1.5 * one_prompt,
        "{for_writing} for {one_prompt}"
    );
    assert!(shop.tutor.requests().is_empty());
}
