//! `reflexd advise` on workloads with planted waste.

use serde_json::{Value, json};

use super::access::KEYS;
use super::{CHAT, FEEDBACK, assistant, column, run_of, storing, turn, user};
use crate::assertions::assert_contains;
use crate::support::{MockResponse, Server, Setup, Upstream, merged, outcome};

const RUNS: usize = 12;

/// What is wrong with a harness.
#[derive(Clone, Copy, PartialEq)]
enum Waste {
    Timestamp,
    ShuffledTools,
    UnusedTool,
    RepeatedCall,
    FailingCall,
    OutsizeResult,
    OnlyApparent,
}

fn tool(name: &str) -> Value {
    let description = format!("The tool {name} does its work on one file, and says what it found.");
    let parameters = json!({"type": "object", "properties": {"path": {"type": "string"}}});
    let function = json!({"name": name, "description": description, "parameters": parameters});
    json!({"type": "function", "function": function})
}

/// The calls of one run, each with its path and its result.
fn calls(run: usize, waste: &[Waste]) -> Vec<(&'static str, String, String)> {
    let read = ("read", format!("{run}.txt"), format!("This is file {run}."));
    let mut calls = vec![
        read.clone(),
        ("lint", "a".into(), "Clean.".into()),
        ("test", "a".into(), "Fine.".into()),
    ];
    if waste.contains(&Waste::OnlyApparent) {
        // To test again after an edit is no waste, and neither is a result that denies an error.
        calls.push(("edit", "a".into(), r#"{"error": null}"#.into()));
        calls.push(calls[2].clone());
    }
    if waste.contains(&Waste::FailingCall) {
        calls[1].2 = "Error: there is no linter.".into();
    }
    if waste.contains(&Waste::OutsizeResult) {
        calls[2].2 = "Fine. ".repeat(2000);
    }
    if waste.contains(&Waste::RepeatedCall) {
        calls.push(read);
    }
    calls
}

/// Runs an agent's loop, and returns the prompt tokens that were not cached.
fn work(server: &Server, model: &str, waste: &[Waste]) -> f64 {
    let rules: String = (0..20)
        .map(|rule| format!("Rule {rule}: keep each change small.\n"))
        .collect();
    let mut names = vec!["read", "lint", "test"];
    if waste.contains(&Waste::UnusedTool) {
        names.push("fax");
    }
    let mut clock = 1000;
    let mut computed = 0.0;
    for run in 0..RUNS {
        let mut history = vec![user(&format!("Repair test {run}."))];
        let mut calls = calls(run, waste).into_iter().enumerate();
        loop {
            clock += usize::from(waste.contains(&Waste::Timestamp)) * 7;
            names.rotate_left(usize::from(waste.contains(&Waste::ShuffledTools)));
            let system =
                json!({"role": "system", "content": format!("The time is {clock}.\n{rules}")});
            let body = json!({
                "model": model,
                "messages": ([&[system], &history[..]].concat()),
                "tools": names.iter().map(|name| tool(name)).collect::<Value>(),
                "max_tokens": 1,
                "reflexd": {"task": "repair", "run": run.to_string()},
            });
            let usage = &server.post_ok(CHAT, body)["usage"];
            computed += usage["prompt_tokens"].as_f64().unwrap();
            computed -= usage["prompt_tokens_details"]["cached_tokens"]
                .as_f64()
                .unwrap();

            let Some((number, (name, path, result))) = calls.next() else {
                break;
            };
            let id = format!("call_{number}");
            let function = json!({"name": name, "arguments": json!({"path": path}).to_string()});
            let call = json!({"id": id, "type": "function", "function": function});
            history.push(json!({"role": "assistant", "tool_calls": [call]}));
            history.push(json!({"role": "tool", "tool_call_id": id, "content": result}));
        }
    }
    computed
}

/// It bills a token for four bytes, and reports no cache.
fn billing_upstream(answer: fn(usize) -> String) -> Upstream {
    Upstream::start(move |request, before| {
        let usage = json!({"prompt_tokens": request.text.len() / 4, "completion_tokens": 1});
        let choice = json!({"delta": {"content": answer(before)}, "finish_reason": "stop"});
        MockResponse::Events(vec![json!({"choices": [choice], "usage": usage})])
    })
}

fn advise(setup: &Setup, arguments: &[&str]) -> Result<String, String> {
    outcome(setup.subcommand("advise").args(arguments))
}

#[track_caller]
fn findings(setup: &Setup) -> Vec<Value> {
    let advice: Value = serde_json::from_str(&advise(setup, &["--json"]).unwrap()).unwrap();
    advice["findings"].as_array().unwrap().clone()
}

fn kinds(findings: &[Value]) -> Vec<&str> {
    let mut kinds: Vec<&str> = findings
        .iter()
        .map(|each| each["kind"].as_str().unwrap())
        .collect();
    kinds.sort_unstable();
    kinds
}

fn ask(server: &Server, model: &str, question: usize) -> Value {
    let system = json!({"role": "system", "content": "Is this urgent?"});
    let messages = json!([system, user(&format!("Ticket {question}"))]);
    let body = json!({"model": model, "messages": messages, "max_tokens": 1});
    server.post_ok(&format!("/tasks/triage{CHAT}"), body)
}

#[test]
fn a_clean_workload_has_no_findings() {
    let upstream = billing_upstream(|before| format!("This is answer {before}."));
    let setup = storing(&upstream.config("frontier", ""));
    let server = setup.start(&[]);
    work(&server, "frontier", &[Waste::OnlyApparent]);
    for question in 0..30 {
        ask(&server, "frontier", question);
    }
    assert_eq!(
        advise(&setup, &[]).unwrap(),
        "Found no waste in 42 runs with 102 chat turns.\n"
    );
    assert_contains(
        &advise(&setup, &["--task", "repiar"]).unwrap_err(),
        "has the task \"repiar\"",
    );
}

#[test]
fn each_planted_waste_is_found_alone_and_among_the_others() {
    let planted = [
        (Waste::Timestamp, "changing_text", "The time is 1007."),
        (Waste::FailingCall, "failing_calls", "12 of 12 calls failed"),
        (Waste::OutsizeResult, "outsize_results", "up to 12,000"),
        (Waste::RepeatedCall, "repeated_calls", "12 of 24 calls"),
        (
            Waste::ShuffledTools,
            "shuffled_tools",
            "`test` took the place of `lint`",
        ),
        (
            Waste::UnusedTool,
            "unused_tools",
            "12 runs or more had `fax`",
        ),
    ];
    let upstream = billing_upstream(|_| "Done.".to_owned());
    let advice_on = |waste: &[Waste]| {
        let setup = storing(&upstream.config("frontier", ""));
        work(&setup.start(&[]), "frontier", waste);
        findings(&setup)
    };
    for (waste, kind, evidence) in planted {
        let found = advice_on(&[waste]);
        assert_eq!(kinds(&found), [kind]);
        assert_contains(found[0]["evidence"].as_str().unwrap(), evidence);
    }

    let found = advice_on(&planted.map(|(waste, ..)| waste));
    assert_eq!(kinds(&found), planted.map(|(_, kind, _)| kind));
    let dollars: Vec<f64> = serde_json::from_value(column(&found, "usd")).unwrap();
    assert!(
        dollars.is_sorted_by(|a, b| a >= b) && dollars[5] > 0.0,
        "{dollars:?}"
    );
}

/// With `--nocapture` this prints its figures.
#[test]
fn the_predicted_saving_of_a_cache_fault_is_within_a_tenth_of_the_fix() {
    let clean = storing("");
    let fixed = work(&clean.start(&[]), "local", &[]);
    assert_eq!(findings(&clean), [] as [Value; 0]);
    for waste in [Waste::Timestamp, Waste::ShuffledTools] {
        let setup = storing("");
        let saved = work(&setup.start(&[]), "local", &[waste]) - fixed;
        let found = findings(&setup);
        assert_eq!(found.len(), 1, "{found:?}");
        let predicted = found[0]["tokens"].as_f64().unwrap();
        println!(
            "{}: {predicted} tokens predicted, and {saved} saved",
            found[0]["kind"]
        );
        assert!(
            (predicted / saved - 1.0).abs() < 0.1,
            "{predicted} against {saved}"
        );
    }
}

#[test]
fn turns_with_a_few_answers_and_an_upstream_that_scores_no_higher_are_found() {
    let upstream = billing_upstream(|before| ["Yes.", "no"][before % 2].to_owned());
    let setup = storing(&upstream.config("frontier", ""));
    let server = setup.start(&[]);
    let score = |model| {
        for question in 0..20 {
            let reply = ask(&server, model, question);
            server.post_ok(
                FEEDBACK,
                json!({"run": run_of(&reply), "reward": question % 2}),
            );
        }
    };
    score("frontier");
    let found = findings(&setup);
    assert_eq!(kinds(&found), ["decision_as_chat"]);
    assert_contains(
        found[0]["evidence"].as_str().unwrap(),
        "“no” (10) and “yes” (10)",
    );

    score("local");
    assert!(kinds(&findings(&setup)).contains(&"needless_upstream"));
}

#[test]
fn escalations_that_repeat_the_draft_are_found_also_by_the_ledger() {
    let function = json!({"name": "stop", "arguments": "{}"});
    let call = json!({"tool_calls": [{"index": 0, "id": "c", "function": function}]});
    let upstream = Upstream::start(move |_, _| turn(call.clone(), "tool_calls"));
    let setup = storing(&format!(
        "threshold = 1\n{}",
        upstream.config("frontier", "")
    ));
    let server = setup.start(&[]);
    let parameters = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let tools =
        json!([{"type": "function", "function": {"name": "stop", "parameters": parameters}}]);
    let only_call = json!({
        "model": "auto", "tools": tools, "tool_choice": "required", "parallel_tool_calls": false,
    });
    for number in 0..20 {
        server.post_ok(
            CHAT,
            merged(
                only_call.clone(),
                json!({"messages": [user(&format!("Stop {number}."))]}),
            ),
        );
    }
    assert_eq!(
        kinds(&findings(&setup)),
        ["needless_escalation", "rejected_drafts"]
    );
}

#[test]
fn the_route_quotes_only_the_caller_s_own_runs() {
    let setup = storing(KEYS);
    let server = setup.start(&[]);
    for run in 0..10 {
        let messages = json!([user(&run.to_string()), assistant("Hm."), user("On.")]);
        server.post_ok_as(
            "sk-ana",
            CHAT,
            json!({"messages": messages, "tools": [tool("fax")], "max_tokens": 1}),
        );
    }
    let advice = |key| server.get_ok_as(key, "/v1/advice")["findings"].clone();
    assert_eq!(advice("sk-ana"), json!(findings(&setup)));
    assert_eq!(advice("sk-ana")[0]["key"], "ana");
    assert_eq!([advice("sk-ben"), advice("sk-ops")], [json!([]), json!([])]);
}
