//! Runs: how requests join them, their rewards, their exact tokens, their exports and their file.

mod access;
mod advice;
mod export;
mod naming;
mod playbooks;
mod recall;
mod storage;
mod tokens;

use serde_json::{Value, json};

use crate::support::{MockResponse, Setup, Upstream, outcome};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const FEEDBACK: &str = "/v1/feedback";

fn storing(config: &str) -> Setup {
    Setup::new(&format!("store_trajectories = true\n{config}"))
}

fn command(setup: &Setup, arguments: &[&str]) -> Result<String, String> {
    outcome(setup.subcommand("runs").args(arguments))
}

#[track_caller]
fn lines(setup: &Setup, arguments: &[&str]) -> Vec<Value> {
    let text = command(setup, arguments).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
    lines.collect()
}

#[track_caller]
fn listed(setup: &Setup) -> Vec<Value> {
    lines(setup, &["list", "--json"])
}

/// One member of each object.
fn column(rows: &[Value], name: &str) -> Value {
    rows.iter().map(|row| row[name].clone()).collect()
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn assistant(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

#[track_caller]
fn run_of(reply: &Value) -> &str {
    reply["reflexd"]["run"].as_str().expect("it names no run")
}

/// An upstream's whole turn, in one chunk.
fn turn(delta: Value, finish_reason: &str) -> MockResponse {
    let usage = json!({"prompt_tokens": 100, "completion_tokens": 10});
    let choice = json!({"delta": delta, "finish_reason": finish_reason});
    MockResponse::Events(vec![json!({"choices": [choice], "usage": usage})])
}

/// Calls the tool `book`, and says "Booked." once it has a result.
fn booking_upstream() -> Upstream {
    Upstream::start(|request, before| {
        let messages = request.body["messages"].as_array().unwrap();
        if messages.last().unwrap()["role"] == "tool" {
            return turn(json!({"content": "Booked."}), "stop");
        }
        let function = json!({"name": "book", "arguments": r#"{"day": "2024-05-20"}"#});
        let call = json!({"index": 0, "id": format!("call_{before}"), "function": function});
        turn(json!({"tool_calls": [call]}), "tool_calls")
    })
}
