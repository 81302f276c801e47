//! What `sft` and `dpo` train on.

use std::fs;

use rusqlite::{Connection, params};
use serde_json::{Value, json};

use super::{
    CHAT, FEEDBACK, MESSAGES, RESPONSES, assistant, booking_upstream, column, command, lines,
    listed, storing, turn, user,
};
use crate::assertions::assert_contains;
use crate::formats::stored;
use crate::support::{MockResponse, Setup, UPSTREAM_TEXT, Upstream, merged};

fn export(setup: &Setup, format: &str, filters: &[&str]) -> Vec<Value> {
    lines(setup, &[&["export", "--format", format], filters].concat())
}

fn targets(setup: &Setup, filters: &[&str]) -> Value {
    let lines = export(setup, "sft", filters);
    lines
        .iter()
        .map(|line| line["completion"][0]["content"].clone())
        .collect()
}

fn saying(text: &'static str) -> Upstream {
    Upstream::always(turn(json!({"content": text}), "stop"))
}

#[test]
fn a_tool_loop_in_any_protocol_becomes_the_same_lines() {
    let setup = storing(&booking_upstream().config("frontier", ""));
    let server = setup.start(&[]);
    let schema = json!({"type": "object", "properties": {"day": {"type": "string"}}});
    let function = json!({"name": "book", "description": "Books.", "parameters": schema});
    let tools = json!([{"type": "function", "function": function}]);
    let system = json!({"role": "system", "content": "Be brief."});
    let ask = |path, base: &Value, more| {
        server.post_ok(
            path,
            merged(merged(json!({"model": "frontier"}), base.clone()), more),
        )
    };

    let base = json!({"tools": tools});
    let reply = ask(CHAT, &base, json!({"messages": [system, user("Book.")]}));
    let result = json!({"role": "tool", "tool_call_id": "call_0", "content": "OK"});
    let history = json!([
        system,
        user("Book."),
        reply["choices"][0]["message"],
        result
    ]);
    ask(CHAT, &base, json!({"messages": history}));

    let tool = json!({"name": "book", "description": "Books.", "input_schema": schema});
    let header = "x-anthropic-billing-header: cch=1a2b; Be brief.";
    let base = json!({"system": header, "tools": [tool]});
    let reply = ask(MESSAGES, &base, json!({"messages": [user("Book.")]}));
    let result = json!([{"type": "tool_result", "tool_use_id": "call_2", "content": "OK"}]);
    let called = json!({"role": "assistant", "content": reply["content"]});
    let history = json!([user("Book."), called, {"role": "user", "content": result}]);
    ask(MESSAGES, &base, json!({"messages": history}));

    let tool = merged(json!({"type": "function"}), function.clone());
    let base = json!({"instructions": "Be brief.", "tools": [tool]});
    let reply = ask(RESPONSES, &base, json!({"input": "Book."}));
    let result = json!({"type": "function_call_output", "call_id": "call_4", "output": "OK"});
    ask(
        RESPONSES,
        &base,
        json!({"input": [result], "previous_response_id": reply["id"]}),
    );

    assert_eq!(column(&listed(&setup), "calls"), json!([1, 1, 1]));
    let lines = export(&setup, "sft", &[]);
    assert_eq!(lines.len(), 6);
    for (id, pair) in ["call_0", "call_2", "call_4"]
        .into_iter()
        .zip(lines.chunks(2))
    {
        let function = json!({"name": "book", "arguments": {"day": "2024-05-20"}});
        let call = json!({"id": id, "type": "function", "function": function});
        let called = merged(assistant(""), json!({"tool_calls": [call]}));
        let result = json!({"role": "tool", "content": "OK", "tool_call_id": id});
        assert_eq!(pair[0]["completion"][0]["tool_calls"], called["tool_calls"]);
        assert_eq!(
            pair[1]["prompt"],
            json!([system, user("Book."), called, result])
        );
        assert_eq!(pair[1]["completion"], json!([assistant("Booked.")]));
        assert_eq!(pair[1]["tools"], tools.to_string());
    }

    // An older ledger's turns give the same, apart from the one that continued a stored response.
    let older = with_turns_in_a_ledger(&setup.export("--trajectories"));
    assert_eq!(column(&listed(&older), "steps"), json!([2, 2, 2]));
    assert_eq!(export(&older, "sft", &["--tier", "frontier"]), lines[..5]);
}

fn with_turns_in_a_ledger(conversations: &[Value]) -> Setup {
    let setup = Setup::new("");
    let path = setup.state_dir().join("ledger.sqlite");
    fs::write(&path, stored("ledger-4.sqlite")).unwrap();
    let ledger = Connection::open(path).unwrap();
    for conversation in conversations {
        for turn in conversation["turns"].as_array().unwrap() {
            let insert = "INSERT INTO trajectories VALUES (?1 ->> 'request', ?2,
                (SELECT count(*) FROM trajectories), ?1 ->> 'path',
                ?1 -> 'body', ?1 -> 'reply', '')";
            let values = params![turn.to_string(), conversation["conversation"].as_str()];
            ledger.execute(insert, values).unwrap();
        }
    }
    setup
}

#[test]
fn a_line_has_one_system_message_and_only_the_first_line_is_marked() {
    let setup = storing(&saying("Yes.").config("frontier", ""));
    let server = setup.start(&[]);
    let system = |text| json!({"role": "system", "content": text});
    let messages = json!([system("A"), system("B"), user("Hi"), system("C")]);
    for _ in 0..2 {
        server.chat(json!({"model": "frontier", "messages": messages}));
    }
    let lines = export(&setup, "sft", &[]);
    assert_eq!(
        lines[1]["prompt"],
        json!([system("A\n\nB"), user("Hi"), user("C")])
    );
    for column in ["/prompt/0", "/completion/0", "/chat_template_kwargs"] {
        let plain = lines[1].pointer(column).unwrap().clone();
        let marked = merged(plain.clone(), json!({"free_form": true}));
        assert_ne!(plain, marked);
        assert_eq!(lines[0].pointer(column), Some(&marked));
    }
}

#[test]
fn only_replies_that_may_be_learned_from_are_targets() {
    let upstreams = [
        saying("Open.").config("open", ""),
        saying("Other.").config("other", ""),
        saying("Closed.").config("closed", "learn = false"),
        Upstream::always(turn(json!({"content": "Cut"}), "length")).config("cut", ""),
        Upstream::always(turn(json!({"refusal": "No."}), "stop")).config("refusing", ""),
        Upstream::always(MockResponse::error(400, "No.")).config("failing", ""),
    ];
    let setup = storing(&upstreams.concat());
    let server = setup.start(&[]);
    let mut messages = Vec::new();
    for model in ["closed", "cut", "refusing", "failing", "other", "open"] {
        messages.push(user(model));
        let body = json!({"model": model, "messages": messages, "reflexd": {"run": "r"}});
        let (status, mut reply) = server.post(CHAT, body);
        if status == 200 {
            messages.push(reply["choices"][0]["message"].take());
        }
    }
    let image = json!([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]);
    server.chat(json!({"model": "open", "messages": [{"role": "user", "content": image}]}));

    assert_eq!(targets(&setup, &[]), json!(["Other.", "Open."]));
    assert_eq!(
        targets(&setup, &["--tier", "open", "--tier", "closed"]),
        json!(["Open."])
    );

    // What held when a reply was given counts, and so does what holds now.
    let path = setup.state_dir().join("reflexd.toml");
    let config = fs::read_to_string(&path)
        .unwrap()
        .replace("learn = false", "");
    let barred = config.replace("name = \"open\"", "name = \"open\"\nlearn = false");
    fs::write(path, barred).unwrap();
    assert_eq!(targets(&setup, &[]), json!(["Other."]));
}

#[test]
fn runs_are_chosen_by_task_and_reward_and_a_lost_reply_is_left_out() {
    let upstream =
        Upstream::start(|_, before| turn(json!({"content": before.to_string()}), "stop"));
    let setup = storing(&upstream.config("frontier", ""));
    let server = setup.start(&[]);
    let ask = |run: &str, task: &str, messages: Value| {
        let body = json!({"model": "frontier", "messages": messages});
        server.post_ok(&format!("/tasks/{task}/runs/{run}{CHAT}"), body);
    };
    ask("won", "maze", json!([user("Go.")]));
    ask("won", "maze", json!([user("Go.")]));
    ask(
        "won",
        "maze",
        json!([user("Go."), assistant("1"), user("On.")]),
    );
    ask("lost", "maze", json!([user("Go.")]));
    ask("open", "race", json!([user("Go.")]));
    for (run, reward) in [("won", 0), ("won", 1), ("lost", -1)] {
        server.post_ok(FEEDBACK, json!({"run": run, "reward": reward}));
    }

    assert_eq!(targets(&setup, &[]), json!(["1", "2", "3", "4"]));
    assert_eq!(targets(&setup, &["--task", "race"]), json!(["4"]));
    assert_eq!(targets(&setup, &["--min-reward", "1"]), json!(["1", "2"]));
    assert_eq!(targets(&setup, &["--max-reward", "-1"]), json!(["3"]));
    assert_eq!(targets(&setup, &["--since", "2999-01-01"]), json!([]));
}

#[test]
fn a_rejected_draft_and_the_upstream_s_reply_make_a_pair() {
    for (learn, pairs) in [("", 1), ("learn = false", 0)] {
        let setup = storing(&Upstream::healthy().config("frontier", learn));
        let server = setup.start(&[]);
        let body = json!({"messages": [user("Hi")], "temperature": 0, "max_tokens": 4});
        let [local, ..] = ["local", "frontier", "auto"]
            .map(|model| server.chat(merged(body.clone(), json!({"model": model}))));

        let lines = export(&setup, "dpo", &[]);
        assert_eq!(lines.len(), pairs);
        for line in lines {
            assert_eq!(line["prompt"][0]["content"], "Hi");
            assert_eq!(line["chosen"][0]["content"], UPSTREAM_TEXT);
            assert_eq!(
                line["rejected"][0]["content"],
                local["choices"][0]["message"]["content"]
            );
            assert_eq!(line["reason"], "truncated");
        }
    }
}

#[test]
fn a_task_or_a_tier_that_no_run_has_is_refused() {
    let setup = storing("");
    let body = json!({"messages": [user("Hi")], "max_tokens": 1});
    setup
        .start(&[])
        .post_ok(&format!("/tasks/maze{CHAT}"), body);
    for (flag, known) in [("--task", "maze"), ("--tier", "local")] {
        assert_eq!(export(&setup, "rl", &[flag, known]).len(), 1);
        let error = command(&setup, &["export", "--format", "rl", flag, "slip"]);
        assert_contains(&error.unwrap_err(), "\"slip\"");
    }
}
