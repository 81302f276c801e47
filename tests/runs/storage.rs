//! The size of the store of runs, its retention, and the trajectories of older ledgers.

use std::fs;

use rusqlite::{Connection, params};
use serde_json::{Value, json};

use super::{
    CHAT, MESSAGES, RESPONSES, assistant, booking_upstream, column, command, lines, listed,
    storing, user,
};
use crate::formats::stored;
use crate::support::{Setup, files_under, merged};

fn noise(seed: u64, bytes: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    let letter = |place| if place % 6 == 5 { ' ' } else { rng.lowercase() };
    (0..bytes).map(letter).collect()
}

fn file_size(setup: &Setup) -> u64 {
    fs::metadata(setup.state_dir().join("runs.sqlite"))
        .unwrap()
        .len()
}

pub(super) fn is_in_a_file(setup: &Setup, text: &str) -> bool {
    let files = files_under(setup.state_dir());
    let mut contents = files.iter().map(|file| fs::read(file).unwrap());
    contents.any(|bytes| String::from_utf8_lossy(&bytes).contains(text))
}

/// A request for one step. It opens with bytes of its own, and marks its newest message.
fn request(path: &str, step: usize, instructions: &str, history: &[String]) -> Value {
    let system = format!("x-anthropic-billing-header: cch={step:05x}; {instructions}");
    let mut messages = Vec::new();
    for text in history {
        messages.extend([user(text), assistant("Yes.")]);
    }
    messages.pop();
    match path {
        CHAT => {
            messages.insert(0, json!({"role": "system", "content": system}));
            json!({"messages": messages, "max_tokens": 1})
        }
        MESSAGES => {
            let mark = json!({"type": "ephemeral"});
            let block = json!({"type": "text", "text": history.last(), "cache_control": mark});
            messages.last_mut().unwrap()["content"] = json!([block]);
            json!({"system": system, "messages": messages, "max_tokens": 1})
        }
        RESPONSES => json!({"instructions": system, "input": messages, "max_output_tokens": 1}),
        _ => json!({"prompt": instructions.to_owned() + &history.concat(), "max_tokens": 1}),
    }
}

#[test]
fn runs_in_any_protocol_grow_with_their_length_and_read_back_whole() {
    const STEPS: usize = 24;
    for path in [CHAT, MESSAGES, RESPONSES, "/v1/completions"] {
        let setup = storing("disk_cache = 0");
        let mut server = setup.start(&[]);
        let instructions = noise(0, 1000);
        let mut history = Vec::new();
        let mut bodies = Vec::new();
        for step in 0..STEPS {
            history.push(noise(1 + step as u64, 100));
            bodies.push(request(path, step, &instructions, &history));
            server.post_ok(&format!("/runs/r{path}"), &bodies[step]);
        }
        assert_eq!(server.terminate(), Some(0));

        let last = &lines(&setup, &["show", "r", "--step", &STEPS.to_string()])[0];
        assert_eq!(last["body"], bodies[STEPS - 1]);
        let prompt = last["choices"][0]["prompt_token_ids"].as_array().unwrap();
        assert_eq!(last["input_tokens"], prompt.len());

        // The last step has all of the run. To keep each step whole would take 16 times its size.
        let query = "SELECT (SELECT sum(length(data)) FROM records)
            + (SELECT sum(length(data)) FROM chunks)";
        let file = Connection::open(setup.state_dir().join("runs.sqlite")).unwrap();
        let bytes: i64 = file.query_row(query, [], |row| row.get(0)).unwrap();
        let limit = 2 * last.to_string().len();
        assert!(bytes as usize <= limit, "{path}: {bytes} of {limit}");
    }
}

#[test]
fn made_up_runs_take_at_most_twice_their_final_transcripts() {
    let upstream = booking_upstream();
    let setup = storing(&upstream.config("frontier", ""));
    let mut server = setup.start(&[]);
    let tools = json!([{"type": "function", "function": {"name": "book"}}]);
    let mut transcript_bytes = 0;
    for run in 0..12 {
        let mut messages = vec![json!({"role": "system", "content": noise(0, 6000)})];
        for round in 0..10 {
            let seed = 1000 * run + 2 * round + 1;
            let ask = |messages: &[Value]| {
                let body = json!({"model": "frontier", "messages": messages, "tools": tools});
                server.chat(body)["choices"][0]["message"].take()
            };
            messages.push(user(&noise(seed, 200)));
            let called = ask(&messages);
            let result = json!({"role": "tool", "tool_call_id": called["tool_calls"][0]["id"]});
            messages.extend([
                called,
                merged(result, json!({"content": noise(seed + 1, 1500)})),
            ]);
            messages.push(ask(&messages));
        }
        transcript_bytes += json!(messages).to_string().len() as u64;
    }
    assert_eq!(server.terminate(), Some(0));

    assert_eq!(column(&listed(&setup), "steps"), json!(vec![20; 12]));
    let size = file_size(&setup);
    assert!(
        size <= 2 * transcript_bytes,
        "{size} for {transcript_bytes}"
    );
}

#[test]
fn old_runs_are_erased_only_if_a_retention_is_set() {
    let setup = storing("");
    let mut server = setup.start(&[]);
    for run in ["old", "new"] {
        let body = json!({"messages": [user(&format!("The {run} words"))], "max_tokens": 1});
        server.post_ok(&format!("/runs/{run}{CHAT}"), body);
    }
    assert_eq!(server.terminate(), Some(0));
    let file = Connection::open(setup.state_dir().join("runs.sqlite")).unwrap();
    file.execute("UPDATE runs SET updated = 0 WHERE name = 'old'", [])
        .unwrap();
    drop(file);

    drop(setup.start(&[]));
    assert!(is_in_a_file(&setup, "The old words"));
    let _server = setup.start(&["--trajectory-days", "30", "--store-trajectories=false"]);
    assert_eq!(column(&listed(&setup), "run"), json!(["new"]));
    assert!(!is_in_a_file(&setup, "The old words"));
}

#[test]
fn the_trajectories_of_each_ledger_move_whole_and_only_once() {
    for format in 2..=5 {
        let setup = storing("");
        let path = setup.state_dir().join("ledger.sqlite");
        let original = stored(&format!("ledger-{format}.sqlite"));
        fs::write(&path, &original).unwrap();
        // Two rollouts that the ledger has as one conversation, and a turn that cannot be decoded.
        let ledger = Connection::open(&path).unwrap();
        let reply =
            |text| json!({"choices": [{"message": assistant(text), "finish_reason": "stop"}]});
        let turns = [
            (json!({"messages": [user("Old words")]}), reply("Left.")),
            (json!({"messages": [user("Old words")]}), reply("Right.")),
            (
                json!({"messages": [user("Old words"), assistant("Left."), user("On.")]}),
                reply("End."),
            ),
            (json!({"messages": 7}), Value::Null),
        ];
        for (number, (body, reply)) in (1..).zip(turns) {
            let insert =
                "INSERT INTO trajectories VALUES ('req_' || ?1, 'conv', ?1, ?2, ?3, ?4, 'eve')";
            let values = params![number, CHAT, body.to_string(), reply.to_string()];
            ledger.execute(insert, values).unwrap();
        }
        drop(ledger);
        let unmoved = fs::read(&path).unwrap();

        let view = || (listed(&setup), setup.export("--trajectories"));
        let before = view();
        assert_eq!(before.0.len(), if format < 4 { 5 } else { 2 });
        let own = lines(&setup, &["list", "--json", "--key", "eve"]);
        assert_eq!(column(&own, "steps"), json!([1, 3]));
        let learned = lines(&setup, &["export", "--format", "sft"]);
        assert_eq!(column(&learned, "run"), json!(["run_1", "run_1", "run_2"]));
        assert!(!setup.state_dir().join("runs.sqlite").exists());

        // The second round is a crash before the rows have left the ledger.
        for _ in 0..2 {
            fs::write(&path, &unmoved).unwrap();
            assert_eq!(view(), before);
            assert_eq!(setup.start(&[]).terminate(), Some(0));
            assert_eq!(view(), before);
        }
        command(&setup, &["delete", "run_1", "run_2"]).unwrap();
        assert!(!is_in_a_file(&setup, "Old words"), "format {format}");
    }
}

#[test]
fn an_older_ledger_s_upstream_is_learned_from_only_if_it_is_named() {
    let setup = Setup::new("");
    fs::write(
        setup.state_dir().join("ledger.sqlite"),
        stored("ledger-2.sqlite"),
    )
    .unwrap();
    let runs = listed(&setup);
    assert_eq!(column(&runs, "key"), json!(["ben", "ana", "ana"]));
    assert_eq!(column(&runs, "cost_usd"), json!([0.0105, 0.0105, 0.0]));
    assert_eq!(runs[0]["input_tokens"], 1000);

    assert_eq!(lines(&setup, &["export", "--format", "sft"]).len(), 0);
    let named = lines(&setup, &["export", "--format", "sft", "--tier", "frontier"]);
    assert_eq!(named[0]["prompt"][0]["content"], "Hi é");
    assert_eq!(
        named[0]["completion"][0]["content"],
        "From above. ".repeat(5)
    );

    command(&setup, &["delete", runs[0]["run"].as_str().unwrap()]).unwrap();
    assert_eq!(listed(&setup), runs[1..]);
}
