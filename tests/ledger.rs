//! The ledger, the daily budget, and `reflexd journal`.

use std::os::unix::fs::PermissionsExt;
use std::sync::mpsc;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::support::{
    CALL_USD, FROM_ABOVE, Says, Server, Setup, Upstream, failure, files_under, one_question, serve,
    tiny, with,
};

fn pinned(messages: Value) -> Value {
    json!({"model": "frontier", "messages": messages})
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

#[test]
fn each_decision_has_a_row_that_holds_no_text_of_its_state() {
    let setup = Setup::new(&Upstream::proper().tier("frontier", ""));
    let server = setup.start(&[]);
    let decide = |threshold| {
        server.decide(with(
            one_question("private"),
            json!({"reflexd": {"threshold": threshold}}),
        ))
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
        assert!(
            entry["latency_ms"].as_f64() > Some(0.0)
                && entry["upstream_only_usd"].as_f64() > Some(0.0),
            "{entry}"
        );
    }
    let upstream = [
        "upstream_input_tokens",
        "upstream_cached_tokens",
        "upstream_output_tokens",
        "upstream_only_usd",
    ];
    assert_eq!(
        json!(upstream.map(|name| &entries[1][name])),
        json!([1000, 400, 10, CALL_USD])
    );
    let summary = setup.journal(&[]).unwrap();
    assert!(
        summary.contains("Kept local: 1 of 3 (33.3%)\nSpent: $0.0138\n"),
        "{summary}"
    );
    assert_eq!(
        setup.journal(&["--jsonl", "--since", "2999-01-01"]),
        Ok(String::new())
    );

    let files = files_under(setup.state_dir());
    assert!(files.contains(&setup.state_dir().join("ledger.sqlite")));
    for file in files {
        assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains("private"));
        assert!(
            file.ends_with("reflexd.toml")
                || file.metadata().unwrap().permissions().mode() & 0o077 == 0
        );
    }
}

#[test]
fn the_budget_holds_for_calls_side_by_side_and_after_a_restart() {
    let upstream = Upstream::proper();
    let setup = Setup::new(&format!(
        "threshold = 1\non_failure = 'degrade'\ndaily_budget_usd = 0.06\n{}",
        upstream.tier("frontier", "max_output_tokens = 10")
    ));
    let server = setup.start(&[]);
    let route = |server: &Server, n: usize| {
        server.decide(one_question(&n.to_string()))["answers"]["q"]["reflexd"].take()
    };
    let routes: Vec<Value> = thread::scope(|scope| {
        let (server, route) = (&server, &route);
        std::array::from_fn::<_, 16, _>(|n| scope.spawn(move || route(server, n)))
            .map(|asked| asked.join().unwrap())
            .into()
    });
    // A call reserves just under two cents, so the seventh finds too little left.
    assert_eq!(
        [
            routes
                .iter()
                .filter(|route| route["degraded"] == false)
                .count(),
            upstream.heard().len()
        ],
        [7, 7]
    );
    drop(server);
    let server = setup.start(&[]);
    assert!(
        route(&server, 0)["cause"]
            .as_str()
            .unwrap()
            .contains("the daily budget has $0.0117 left")
    );
    let (status, body) = server.post("/v1/chat/completions", pinned(json!([user("Hi")])));
    assert_eq!(
        (status, &body["error"]["code"], upstream.heard().len()),
        (402, &json!("budget_spent"), 7)
    );
    assert_eq!(
        route(&setup.start(&["--daily-budget-usd", "1"]), 0)["tier"],
        "frontier"
    );
}

#[test]
fn a_call_that_a_crash_interrupts_stays_counted() {
    let (begun, has_begun) = mpsc::channel();
    let upstream =
        Upstream::start(move |_, _| begun.send(()).map_or(Says::Nothing, |()| Says::Nothing));
    let setup = Setup::new(&format!(
        "daily_budget_usd = 1\n{}",
        upstream.tier("frontier", "")
    ));
    let (server, turn) = (setup.start(&[]), pinned(json!([user("Hi")])));
    let _waiting = server.begin_post("/v1/chat/completions", &turn);
    has_begun.recv().unwrap();
    drop(server);
    assert_eq!(upstream.heard()[0].body["max_completion_tokens"], 16_384);
    assert_eq!(setup.start(&[]).post("/v1/chat/completions", turn).0, 402);
}

#[test]
fn trajectories_are_kept_only_when_asked_and_grouped_by_conversation() {
    let setup = Setup::new(&Upstream::proper().tier("frontier", ""));
    let first = pinned(json!([user("One'); DROP TABLE trajectories; --")]));
    let second = pinned(
        json!([first["messages"][0], {"role": "assistant", "content": FROM_ABOVE}, user("On.")]),
    );
    setup.start(&[]).chat(first.clone());
    assert_eq!(setup.export("--trajectories"), [(); 0].map(Value::from));

    let server = setup.start(&["--store-trajectories"]);
    let reply = server.chat(first.clone());
    let verdict = server.decide(with(one_question("x"), json!({"model": "local"})));
    server.stream("/v1/chat/completions", second.clone());
    // The ledger writes in order, and a decision waits for its own row.
    server.decide(one_question("y"));
    let conversations = setup.export("--trajectories");
    let (turns, decisions) = (&conversations[0]["turns"], &conversations[1]["turns"]);
    assert_eq!(
        [
            &turns[0]["body"],
            &turns[0]["reply"],
            &decisions[0]["reply"]
        ],
        [&first, &reply, &verdict]
    );
    assert_eq!(turns[1]["body"]["messages"], second["messages"]);
    assert_eq!(
        turns[1]["reply"]["choices"][0]["message"]["content"],
        FROM_ABOVE
    );
    assert_eq!(
        conversations[0]["conversation"].as_str().unwrap(),
        setup.export("--jsonl")[1]["conversation"]
    );
}

#[test]
fn after_a_clean_stop_a_copy_of_each_file_alone_is_whole() {
    let setup = Setup::new(&Upstream::proper().tier("frontier", ""));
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
        let open = rusqlite::Connection::open(copy.path().join(file)).unwrap();
        assert_eq!(
            open.query_row(&format!("SELECT count(*) FROM {table}"), [], |row| row
                .get(0)),
            Ok(200),
            "{file}"
        );
    }
}

#[test]
fn a_file_that_is_not_our_ledger_is_named_and_left_alone() {
    let setup = Setup::new("");
    assert!(
        setup
            .journal(&[])
            .unwrap_err()
            .contains("there is no ledger")
    );
    let file = setup.state_dir().join("ledger.sqlite");
    let assert_refused = |cause: &str| {
        let before = fs::read(&file).unwrap();
        for line in [
            failure(&mut setup.command(&[])),
            setup.journal(&[]).unwrap_err(),
        ] {
            assert!(
                line.contains("ledger.sqlite: ") && line.contains(cause),
                "{line}"
            );
        }
        assert_eq!(fs::read(&file).unwrap(), before);
    };
    drop(setup.start(&[]));
    let run = |sql| {
        rusqlite::Connection::open(&file)
            .unwrap()
            .execute_batch(sql)
            .unwrap()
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
    assert!(Server::tiny("llama", &[]).log.contains("keeping no ledger"));
    assert!(
        failure(&mut serve(tiny("llama"), &["--store-trajectories"]))
            .contains("cannot keep the ledger")
    );
}

#[test]
fn a_call_that_timed_out_keeps_its_length_limit_reserved_and_one_that_was_cut_does_not() {
    let started = json!({"type": "message_start", "message": {"usage": {"input_tokens": 1000}}});
    let upstream =
        Upstream::start(move |_, before| [Says::Cut, Says::Stalls][before](vec![started.clone()]));
    let setup = Setup::new(&format!(
        "daily_budget_usd = 1\n{}",
        upstream.tier("frontier", "kind = \"anthropic\"\ntimeout_s = 2")
    ));
    let server = setup.start(&[]);
    assert_eq!(
        [(); 2].map(|()| server
            .post("/v1/chat/completions", pinned(json!([user("Hi")])))
            .0),
        [504, 402]
    );
    let summary = setup.journal(&[]).unwrap();
    assert!(summary.contains("2  $0.0200   $0.8192\n"), "{summary}");
}

#[test]
fn a_spent_budget_is_named_where_no_local_answer_may_stand() {
    let server = Setup::new(&format!(
        "daily_budget_usd = 0\n{}",
        Upstream::proper().tier("frontier", "")
    ))
    .start(&[]);
    assert_eq!(server.post("/v1/systemone", one_question("x")).0, 402);
    let image = json!([{"type": "image", "source": {"type": "url", "url": "data:,"}}]);
    for (content, expected, opening) in [
        (image, 402, "No upstream"),
        ("~".repeat(5000).into(), 400, "prompt is too long"),
    ] {
        let (status, body) = server.post(
            "/v1/messages",
            json!({"model": "auto", "messages": [{"role": "user", "content": content}]}),
        );
        let message = body["error"]["message"].as_str().unwrap();
        assert!(
            status == expected
                && message.starts_with(opening)
                && message.contains("budget has $0.0000"),
            "{body}"
        );
    }
}
