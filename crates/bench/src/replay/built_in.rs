//! A workload that needs no files: coding agents with one long system prompt, who read short tool results.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{Prompt, Task, Turn};

const VERBS: [&str; 8] = [
    "read", "write", "search", "list", "move", "check", "format", "compare",
];
const THINGS: [&str; 8] = [
    "file", "folder", "branch", "test", "issue", "package", "symbol", "log",
];
const AREAS: [&str; 8] = [
    "parser", "cache", "router", "billing", "session", "queue", "schema", "render",
];

/// About 3,000 tokens.
const TOOLS: usize = 28;

const POLICY: &str = "You are a coding agent in a user's repository. Read before you change anything, make the smallest \
    change that solves the task, and run the tests afterwards. Call one tool at a time, and say what you found.";

fn pick(random: &mut Rng, words: [&'static str; 8]) -> &'static str {
    words[random.usize(..words.len())]
}

fn tool(index: usize) -> Value {
    let (verb, thing) = (
        VERBS[index % VERBS.len()],
        THINGS[index / VERBS.len() + index % 2 * 4],
    );
    let properties = json!({
        "name": {"type": "string", "description": format!("The {thing} to {verb}, relative to the root of the repository.")},
        "limit": {"type": "integer", "description": "The most lines to return."},
    });
    json!({
        "name": format!("{verb}_{thing}"),
        "description": format!("Use this to {verb} one {thing}. It fails if there is no such {thing}, and then changes nothing."),
        "parameters": {"type": "object", "properties": properties, "required": ["name"]},
    })
}

fn function(random: &mut Rng) -> String {
    let (verb, thing, area) = (
        pick(random, VERBS),
        pick(random, THINGS),
        pick(random, AREAS),
    );
    let limit = random.u32(2..500);
    format!(
        "def {verb}_{area}_{thing}(items):\n    if len(items) > {limit}:\n        raise ValueError(\"too many\")\n    \
         return [{area}.{verb}(item.{thing}) for item in items]\n\n"
    )
}

fn message(random: &mut Rng, turn: usize) -> String {
    let (verb, thing, area) = (
        pick(random, VERBS),
        pick(random, THINGS),
        pick(random, AREAS),
    );
    match turn % 3 {
        _ if turn == 0 => format!(
            "The {area} fails to {verb} a {thing} since change {}. Find out why, and fix it.",
            random.u32(100..9999)
        ),
        1 => {
            format!(
                "src/{area}/{thing}.py:\n{}",
                (0..random.usize(2..6))
                    .map(|_| function(random))
                    .collect::<String>()
            )
        }
        2 => format!(
            "FAILED tests/test_{area}.py::test_{verb}_{thing} - ValueError: too many\n1 failed, {} passed",
            random.u32(5..300)
        ),
        _ => format!("Go on, and keep the way that the {area} can {verb} each {thing}."),
    }
}

/// The same for every run.
pub(super) fn tasks(count: usize, turns: usize) -> Vec<Task> {
    let system = format!(
        "{POLICY}\n\n# Tools\n{}",
        (0..TOOLS).map(tool).collect::<Value>()
    );
    let task = |number| {
        let mut random = Rng::with_seed(number as u64);
        let turn = |turn| {
            let opening = (turn == 0).then(|| json!({"role": "system", "content": system}));
            let messages = opening
                .into_iter()
                .chain([json!({"role": "user", "content": message(&mut random, turn)})]);
            Turn {
                prompt: Prompt::Next(messages.collect()),
                output_tokens: None,
            }
        };
        (0..turns).map(turn).collect()
    };
    (0..count).map(task).collect()
}
