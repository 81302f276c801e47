//! A ledger, a store of heads and a store of runs of each released format open whole.

use std::fs;

use rusqlite::Connection;
use rusqlite::types::Value as Cell;
use serde_json::json;

use crate::assertions::assert_contains;
use crate::cache::cached;
use crate::support::learning::{ask, assert_kept, head, setup};
use crate::support::{
    Setup, Upstream, eventually, one_question, outcome, random_prompt, repository,
};

pub(crate) fn stored(name: &str) -> Vec<u8> {
    fs::read(repository().join("tests/formats").join(name)).unwrap()
}

#[test]
fn a_ledger_of_each_format_opens_whole() {
    let cases = [
        (2, "Kept local: 1 of 3 (33.3%)\nSpent: $0.0210\n"),
        (
            3,
            "Kept local: 1 of 3 (33.3%)\nSpent: $0.0105, leaving out 1 call without prices\n",
        ),
        (4, "balanced        2  0.0%  0.0%  $0.0210  $0.0000\n"),
        (5, "Kept local: 1 of 3 (33.3%)\nSpent: $0.0210\n"),
    ];
    for (format, summary) in cases {
        let setup = Setup::new("");
        let file = stored(&format!("ledger-{format}.sqlite"));
        let path = setup.state_dir().join("ledger.sqlite");
        fs::write(&path, &file).unwrap();
        let export = || {
            let rows = setup.journal(&["--jsonl"]).unwrap();
            rows + &setup.journal(&["--trajectories"]).unwrap()
        };

        let as_stored = export();
        assert_eq!(
            as_stored.replace(",\"key\":\"\"", "").as_bytes(),
            stored(&format!("ledger-{format}.jsonl"))
        );
        assert_contains(&setup.journal(&[]).unwrap(), summary);
        assert!(fs::read(&path).unwrap() == file, "reading changed it");

        let server = setup.start(&[]);
        assert_eq!(export(), as_stored);
        let before = setup.export("--jsonl");
        server.decide(one_question("x"));
        let mut after = setup.export("--jsonl");
        after.pop().unwrap();
        assert_eq!(after, before);
    }
}

#[test]
fn a_ledger_of_each_format_adds_to_the_cache_s_savings() {
    for (format, stored_tokens) in [(2, 0), (3, 0), (4, 0), (5, 99)] {
        let setup = Setup::new("");
        let path = setup.state_dir().join("ledger.sqlite");
        fs::write(&path, stored(&format!("ledger-{format}.sqlite"))).unwrap();

        let mut server = setup.start(&[]);
        let body = json!({"prompt": random_prompt(1, 100), "max_tokens": 1});
        server.post_ok("/v1/completions", body.clone());
        let new_tokens = cached(&server.post_ok("/v1/completions", body)) as i64;
        assert!(new_tokens > 0);
        assert_eq!(server.terminate(), Some(0));

        let query = "SELECT sum(cached_tokens) FROM cache_savings";
        let database = Connection::open(&path).unwrap();
        let tokens = database.query_row(query, [], |row| row.get(0));
        assert_eq!(tokens, Ok(stored_tokens + new_tokens), "format {format}");
    }
}

#[test]
fn runs_of_format_1_open_whole_and_go_on() {
    let setup = Setup::new("store_trajectories = true");
    fs::write(
        setup.state_dir().join("runs.sqlite"),
        stored("runs-1.sqlite"),
    )
    .unwrap();
    let mut text = String::new();
    for arguments in [
        "list --json",
        "show booking --step 2",
        "show briefed --json",
        "export --format sft",
        "export --format dpo",
        "export --format rl",
    ] {
        text += &outcome(setup.subcommand("runs").args(arguments.split(' '))).unwrap();
    }
    assert_eq!(text.as_bytes(), stored("runs-1.jsonl"));

    // If this fails, a change has moved the hashes of histories, and an upgrade would split runs.
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "From above. ".repeat(5)},
        {"role": "user", "content": "On."},
    ]);
    let server = setup.start(&[]);
    let reply = server.chat(json!({"messages": messages, "max_tokens": 1}));
    assert_eq!(reply["reflexd"]["step"], 2);

    let messages = json!([{"role": "user", "content": "Book a café."}]);
    let reply =
        server.chat(json!({"messages": messages, "max_tokens": 1, "reflexd": {"recall": true}}));
    assert_eq!(reply["reflexd"]["recall"]["runs"], json!(["booking"]));
    server.post_ok(
        "/v1/tasks/new/playbooks",
        json!({"name": "a", "instructions": "Be quick."}),
    );
}

#[test]
fn playbooks_in_runs_of_format_2_open_whole_and_go_on() {
    let setup = Setup::new("store_trajectories = true");
    fs::write(
        setup.state_dir().join("runs.sqlite"),
        stored("runs-2.sqlite"),
    )
    .unwrap();
    let server = setup.start(&[]);
    let now = json!([
        server.get_ok("/v1/tasks/shop"),
        server.get_ok("/v1/runs/own")
    ]);
    assert_eq!(format!("{now}\n").as_bytes(), stored("runs-2.json"));

    let messages = json!([{"role": "user", "content": "Ship the lamps."}]);
    let names = json!({"task": "shop", "run": "own"});
    let reply = server.chat(json!({"messages": messages, "max_tokens": 1, "reflexd": names}));
    assert_eq!(reply["reflexd"]["playbook"], "own");
    assert!(reply["reflexd"]["playbook_skipped"].is_null());
}

#[test]
fn heads_of_format_1_stay_listed_with_their_examples_and_answer_nothing() {
    let setup = setup(&Upstream::healthy(), "");
    let path = setup.state_dir().join("heads.sqlite");
    fs::write(&path, stored("heads-1.sqlite")).unwrap();
    let contents = || {
        let query = "SELECT number, lesson || role || label, judged, hidden, sentence
            FROM examples WHERE decision = ''
            UNION ALL SELECT version, lesson || inputs, time, examples, weights FROM heads";
        let cells = |row: &rusqlite::Row<'_>| <(Cell, Cell, Cell, Cell, Cell)>::try_from(row);
        let database = Connection::open(&path).unwrap();
        let mut statement = database.prepare(query).unwrap();
        let rows = statement.query_map([], cells).unwrap();
        rows.map(Result::unwrap).collect::<Vec<_>>()
    };
    let before = contents();
    let server = setup.start(&[]);
    let old = head(&server);
    assert_eq!(old["decisions"], 600);
    assert_eq!(old["sample"], 200);
    assert_eq!(old["versions"][0]["inputs"], "encoder");
    assert_eq!(old["stale"], true);
    assert_eq!(ask(&server, 0)["reflexd"]["certified"], false);

    // Pinning makes the head score its sample again. To stay small, the file has only 20 rows of
    // that sample.
    let id = old["id"].as_str().unwrap();
    server.post_ok(&format!("/v1/heads/{id}/pin"), json!({}));
    eventually("its examples are read", || head(&server)["sample"] == 20);
    assert_eq!(contents(), before);
    assert_eq!(before.len(), 61);
}

/// If this fails, a change has moved the fingerprint of a model or of a question, and users would
/// lose their heads.
#[test]
fn heads_of_format_2_answer() {
    let setup = setup(&Upstream::healthy(), "");
    let path = setup.state_dir().join("heads.sqlite");
    fs::write(path, stored("heads-2.sqlite")).unwrap();

    let server = setup.start(&[]);
    for n in 0..2 {
        assert_kept(&ask(&server, n), n);
    }
}
