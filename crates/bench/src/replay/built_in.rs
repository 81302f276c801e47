//! A workload that needs no files: coding agents with one long system prompt, who read short tool
//! results.
//!
//! Saved runs can be compared only while these requests stay the same, so neither the texts nor
//! the order of the random draws may change.

use fastrand::Rng;
use serde_json::{Value, json};

use super::task::{self, Task};

const VERBS: [&str; 8] = [
    "read", "write", "search", "list", "move", "check", "format", "compare",
];
const THINGS: [&str; 8] = [
    "file", "folder", "branch", "test", "issue", "package", "symbol", "log",
];
const AREAS: [&str; 8] = [
    "parser", "cache", "router", "billing", "session", "queue", "schema", "render",
];

/// This many tools make a system prompt of about 3,000 tokens.
const TOOLS: usize = 28;

const POLICY: &str = "You are a coding agent in a user's repository. Read before you change \
    anything, make the smallest change that solves the task, and run the tests afterwards. Call \
    one tool at a time, and say what you found.";

pub(super) fn tasks(count: usize, turns: usize) -> Vec<Task> {
    let tools: Value = (0..TOOLS).map(tool).collect();
    let system = format!("{POLICY}\n\n# Tools\n{tools}");

    let mut tasks = Vec::new();
    for seed in 0..count as u64 {
        let mut random = Rng::with_seed(seed);
        let messages = (0..turns)
            .map(|turn| user_message(&mut random, turn))
            .collect();
        tasks.push(task::chat(Some(&system), messages));
    }
    tasks
}

fn tool(index: usize) -> Value {
    let verb = VERBS[index % VERBS.len()];
    let thing = THINGS[index / VERBS.len() + index % 2 * 4];
    let description = format!(
        "Use this to {verb} one {thing}. \
         It fails if there is no such {thing}, and then changes nothing."
    );
    let name_description =
        format!("The {thing} to {verb}, relative to the root of the repository.");
    json!({
        "name": format!("{verb}_{thing}"),
        "description": description,
        "parameters": {
            "type": "object",
            "properties": {
                "name": {"type": "string", "description": name_description},
                "limit": {"type": "integer", "description": "The most lines to return."},
            },
            "required": ["name"],
        },
    })
}

fn pick(random: &mut Rng, words: &[&'static str]) -> &'static str {
    words[random.usize(..words.len())]
}

/// The first turn sets a task. Then a source file, a failed test and a nudge come in turn.
fn user_message(random: &mut Rng, turn: usize) -> String {
    let verb = pick(random, &VERBS);
    let thing = pick(random, &THINGS);
    let area = pick(random, &AREAS);

    if turn == 0 {
        let change = random.u32(100..9999);
        return format!(
            "The {area} fails to {verb} a {thing} since change {change}. Find out why, and fix it."
        );
    }
    match turn % 3 {
        1 => {
            let functions = random.usize(2..6);
            let source: String = (0..functions).map(|_| python_function(random)).collect();
            format!("src/{area}/{thing}.py:\n{source}")
        }
        2 => {
            let passed = random.u32(5..300);
            format!(
                "FAILED tests/test_{area}.py::test_{verb}_{thing} - ValueError: too many\n\
                 1 failed, {passed} passed"
            )
        }
        _ => format!("Go on, and keep the way that the {area} can {verb} each {thing}."),
    }
}

fn python_function(random: &mut Rng) -> String {
    let verb = pick(random, &VERBS);
    let thing = pick(random, &THINGS);
    let area = pick(random, &AREAS);
    let limit = random.u32(2..500);
    format!(
        r#"def {verb}_{area}_{thing}(items):
    if len(items) > {limit}:
        raise ValueError("too many")
    return [{area}.{verb}(item.{thing}) for item in items]

"#
    )
}
