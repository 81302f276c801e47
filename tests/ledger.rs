//! The ledger, the daily budget, and `reflexd journal`.

use std::os::unix::fs::PermissionsExt;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{
    CALL_USD, MockResponse, Server, Setup, UPSTREAM_TEXT, Upstream, eventually, failure,
    files_under, merged, one_question, serve, tiny,
};

/// A turn that names the upstream as its model, and so goes straight there.
fn pinned(messages: Value) -> Value {
    json!({"model": "frontier", "messages": messages})
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

#[test]
fn each_decision_has_a_row_that_holds_no_text_of_its_state() {
    let setup = Setup::new(&Upstream::healthy().config("frontier", ""));
    let server = setup.start(&[]);
    let decide = |threshold| {
        let options = json!({"reflexd": {"threshold": threshold}});
        server.decide(merged(one_question("private"), options))
    };

    let routes = [
        decide(0)["answers"]["q"].take(),
        decide(1)["answers"]["q"].take(),
        server.chat(pinned(json!([user("private")]))),
    ];
    let entries = setup.export("--jsonl");
    assert_eq!(entries.len(), 3);

    for (entry, reply) in entries.iter().zip(&routes) {
        for name in ["id", "tier", "reason", "cost_usd"] {
            assert!(!entry[name].is_null(), "{name} is missing from {entry}");
            assert_eq!(entry[name], reply["reflexd"][name]);
        }

        // The turn that was pinned to the upstream has no probability.
        assert_eq!(entry["probability"].is_null(), entry["reason"] == "pinned");
        assert_eq!(entry["probability"], reply["reflexd"]["probability"]);
        assert!(entry["latency_ms"].as_f64().unwrap() > 0.0, "{entry}");
        assert!(
            entry["upstream_only_usd"].as_f64().unwrap() > 0.0,
            "{entry}"
        );
    }

    let escalated = &entries[1];
    assert_eq!(escalated["upstream_input_tokens"], 1000);
    assert_eq!(escalated["upstream_cached_tokens"], 400);
    assert_eq!(escalated["upstream_output_tokens"], 10);
    assert_eq!(escalated["upstream_only_usd"], CALL_USD);

    let summary = setup.journal(&[]).unwrap();
    assert_contains(&summary, "Kept local: 1 of 3 (33.3%)\nSpent: $0.0138\n");
    assert_eq!(
        setup.journal(&["--jsonl", "--since", "2999-01-01"]),
        Ok(String::new())
    );

    let files = files_under(setup.state_dir());
    assert!(files.contains(&setup.state_dir().join("ledger.sqlite")));
    for file in files {
        let bytes = fs::read(&file).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("private"));
        // The test itself wrote the config file.
        if !file.ends_with("reflexd.toml") {
            let mode = file.metadata().unwrap().permissions().mode();
            assert_eq!(mode & 0o077, 0, "{file:?}");
        }
    }
}

#[test]
fn the_budget_holds_for_calls_side_by_side_and_after_a_restart() {
    let upstream = Upstream::healthy();
    let setup = Setup::new(&format!(
        "threshold = 1\non_failure = 'degrade'\ndaily_budget_usd = 0.06\n{}",
        upstream.config("frontier", "max_output_tokens = 10")
    ));
    let server = setup.start(&[]);
    let route = |server: &Server, n: usize| {
        server.decide(one_question(&n.to_string()))["answers"]["q"]["reflexd"].take()
    };
    let routes = thread::scope(|scope| {
        let server = &server;
        let clients: [_; 16] = std::array::from_fn(|n| scope.spawn(move || route(server, n)));
        clients.map(|client| client.join().unwrap())
    });

    // A call reserves just under two cents, so after the seventh too little is left.
    let answered = routes.iter().filter(|route| route["degraded"] == false);
    assert_eq!(answered.count(), 7);
    assert_eq!(upstream.requests().len(), 7);

    drop(server);
    let server = setup.start(&[]);
    let cause = route(&server, 0)["cause"].take();
    assert_contains(cause.as_str().unwrap(), "the daily budget has $0.0117 left");

    let (status, body) = server.post("/v1/chat/completions", pinned(json!([user("Hi")])));
    assert_eq!(status, 402);
    assert_eq!(body["error"]["code"], "budget_spent");
    assert_eq!(upstream.requests().len(), 7);

    let richer = setup.start(&["--daily-budget-usd", "1"]);
    assert_eq!(route(&richer, 0)["tier"], "frontier");
}

#[test]
fn a_call_that_a_crash_interrupts_stays_counted() {
    let upstream = Upstream::always(MockResponse::Nothing);
    let setup = Setup::new(&format!(
        "daily_budget_usd = 1\n{}",
        upstream.config("frontier", "")
    ));
    let server = setup.start(&[]);
    let turn = pinned(json!([user("Hi")]));
    let _waiting = server.begin_post("/v1/chat/completions", &turn);
    eventually("the call has begun", || !upstream.requests().is_empty());
    drop(server);
    assert_eq!(upstream.requests()[0].body["max_completion_tokens"], 16_384);
    assert_eq!(setup.start(&[]).post("/v1/chat/completions", turn).0, 402);
}

#[test]
fn trajectories_are_kept_only_when_asked_and_grouped_by_conversation() {
    let setup = Setup::new(&Upstream::healthy().config("frontier", ""));
    let first = pinned(json!([user("One'); DROP TABLE trajectories; --")]));
    let answer = json!({"role": "assistant", "content": UPSTREAM_TEXT});
    let second = pinned(json!([first["messages"][0], answer, user("On.")]));

    setup.start(&[]).chat(first.clone());
    assert_eq!(setup.export("--trajectories").len(), 0);

    let server = setup.start(&["--store-trajectories"]);
    let reply = server.chat(first.clone());
    let verdict = server.decide(merged(one_question("x"), json!({"model": "local"})));
    server.stream("/v1/chat/completions", second.clone());
    let conversations = setup.export("--trajectories");
    let turns = &conversations[0]["turns"];
    let decisions = &conversations[1]["turns"];
    assert_eq!(turns[0]["body"], first);
    assert_eq!(turns[0]["reply"], reply);
    assert_eq!(decisions[0]["reply"], verdict);
    assert_eq!(turns[1]["body"]["messages"], second["messages"]);
    assert_eq!(
        turns[1]["reply"]["choices"][0]["message"]["content"],
        UPSTREAM_TEXT
    );
    assert_eq!(
        conversations[0]["conversation"].as_str().unwrap(),
        setup.export("--jsonl")[1]["conversation"]
    );
}

#[test]
fn after_a_clean_stop_a_copy_of_each_file_alone_is_whole() {
    let setup = Setup::new(&Upstream::healthy().config("frontier", ""));
    let mut server = setup.start(&["--threshold", "1"]);
    for n in 0..200 {
        server.decide(one_question(&n.to_string()));
    }

    // While anything else has the file open, SQLite leaves the log as it is.
    let reader = rusqlite::Connection::open(setup.state_dir().join("ledger.sqlite")).unwrap();
    reader.execute_batch("PRAGMA user_version").unwrap();
    assert_eq!(server.terminate(), Some(0));

    for (file, table) in [("ledger.sqlite", "decisions"), ("heads.sqlite", "examples")] {
        let copy = tempfile::tempdir().unwrap();
        fs::copy(setup.state_dir().join(file), copy.path().join(file)).unwrap();
        let database = rusqlite::Connection::open(copy.path().join(file)).unwrap();
        let query = format!("SELECT count(*) FROM {table}");
        let rows = database.query_row(&query, [], |row| row.get(0));
        assert_eq!(rows, Ok(200), "{file}");
    }
}

#[test]
fn a_file_that_is_not_our_ledger_is_named_and_left_alone() {
    let setup = Setup::new("");
    let error = setup.journal(&[]).unwrap_err();
    assert_contains(&error, "there is no ledger");

    let file = setup.state_dir().join("ledger.sqlite");
    let assert_refused = |cause: &str| {
        let before = fs::read(&file).unwrap();
        let errors = [
            failure(&mut setup.command(&[])),
            setup.journal(&[]).unwrap_err(),
        ];
        for line in errors {
            assert_contains(&line, "ledger.sqlite: ");
            assert_contains(&line, cause);
        }
        assert_eq!(fs::read(&file).unwrap(), before);
    };

    drop(setup.start(&[]));
    let run = |sql| {
        let database = rusqlite::Connection::open(&file).unwrap();
        database.execute_batch(sql).unwrap();
    };

    run("PRAGMA user_version = 99");
    assert_refused("a newer reflexd wrote it in format 99");
    run("PRAGMA user_version = 1");
    assert_refused("format 1, which no release wrote");

    run("PRAGMA application_id = 7");
    assert_refused("another program's database");
    fs::write(&file, "Some notes. ".repeat(20)).unwrap();
    assert_refused("not a database; move it away");
}

#[test]
fn the_ledger_is_in_the_users_state_folder_and_without_one_the_server_says_so() {
    let home = tempfile::tempdir().unwrap();
    Server::start(serve(tiny("llama"), &[]).env("HOME", home.path()));
    assert!(
        home.path()
            .join(".local/state/reflexd/ledger.sqlite")
            .exists()
    );

    assert_contains(&Server::tiny("llama", &[]).log, "keeping no ledger");
    let error = failure(&mut serve(tiny("llama"), &["--store-trajectories"]));
    assert_contains(&error, "cannot keep the ledger");
}

#[test]
fn a_call_that_timed_out_keeps_its_length_limit_reserved_and_one_that_was_cut_does_not() {
    let started = json!({"type": "message_start", "message": {"usage": {"input_tokens": 1000}}});
    let upstream = Upstream::start(move |_, before| {
        let events = vec![started.clone()];
        if before == 0 {
            MockResponse::Cut(events)
        } else {
            MockResponse::Stalls(events)
        }
    });
    let table = upstream.config("frontier", "kind = \"anthropic\"\ntimeout_s = 2");
    let setup = Setup::new(&format!("daily_budget_usd = 1\n{table}"));
    let server = setup.start(&[]);

    let turn = pinned(json!([user("Hi")]));
    assert_eq!(server.post("/v1/chat/completions", &turn).0, 504);
    assert_eq!(server.post("/v1/chat/completions", &turn).0, 402);

    let summary = setup.journal(&[]).unwrap();
    assert_contains(&summary, "2  $0.0200   $0.8192\n");
}

#[test]
fn a_spent_budget_is_named_where_no_local_answer_may_stand() {
    let table = Upstream::healthy().config("frontier", "");
    let server = Setup::new(&format!("daily_budget_usd = 0\n{table}")).start(&[]);
    assert_eq!(server.post("/v1/systemone", one_question("x")).0, 402);

    let image = json!([{"type": "image", "source": {"type": "url", "url": "data:,"}}]);
    let cases = [
        (image, 402, "No upstream"),
        ("~".repeat(5000).into(), 400, "prompt is too long"),
    ];
    for (content, expected, opening) in cases {
        let body = json!({"model": "auto", "messages": [{"role": "user", "content": content}]});
        let (status, body) = server.post("/v1/messages", body);
        let message = body["error"]["message"].as_str().unwrap();
        assert_eq!(status, expected, "{body}");
        assert!(message.starts_with(opening), "{body}");
        assert_contains(message, "budget has $0.0000");
    }
}
