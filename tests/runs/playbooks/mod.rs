//! Playbooks: what they do to a request, how they win, who writes them, and what they cannot do.

mod cache;
mod improve;
mod just_in_time;
mod limits;
mod patching;
mod promotion;

use serde_json::{Value, json};

use super::{CHAT, FEEDBACK, run_of, storing, turn, user};
use crate::support::{Server, Setup, Upstream, merged};

const TASK: &str = "/v1/tasks/shop";
const PLAYBOOKS: &str = "/v1/tasks/shop/playbooks";
const PIN: &str = "/v1/tasks/shop/pin";
const PROPOSALS: &str = "/v1/tasks/shop/proposals";
const REQUEST: &str = "Ship the lamps to Norway.";

/// A setup whose `frontier` answers turns, and whose `tutor` writes playbooks.
struct Shop {
    setup: Setup,
    frontier: Upstream,
    tutor: Upstream,
}

impl Shop {
    fn new(config: &str) -> Self {
        Self::with(config, Upstream::healthy(), tutor(|_| json!({})))
    }

    fn with(config: &str, frontier: Upstream, tutor: Upstream) -> Self {
        let upstreams = tutor.config("tutor", "") + &frontier.config("frontier", "");
        Self {
            setup: storing(&format!("curator = 'tutor'\n{config}\n{upstreams}")),
            frontier,
            tutor,
        }
    }

    /// The body of the frontier's latest request.
    fn sent(&self) -> Value {
        self.frontier.requests().pop().unwrap().body
    }
}

/// It is given the number of its earlier requests.
fn tutor(answer: impl Fn(usize) -> Value + Send + Sync + 'static) -> Upstream {
    Upstream::start(move |_, before| turn(json!({"content": answer(before).to_string()}), "stop"))
}

fn lessons(instructions: &[&str]) -> Value {
    let changes = instructions
        .iter()
        .map(|text| json!({"cause": "It guessed.", "instruction": text}));
    json!({"changes": changes.collect::<Value>(), "remove": []})
}

/// A first turn of the task, with these further members of `reflexd`.
fn asking(model: &str, extension: Value) -> Value {
    let extension = merged(json!({"task": "shop"}), extension);
    json!({"model": model, "messages": [user(REQUEST)], "max_tokens": 10, "reflexd": extension})
}

fn framed(instructions: &str, request: &str) -> String {
    format!("<playbook>\n{instructions}\n</playbook>\n\n{request}")
}

#[track_caller]
fn add(server: &Server, name: &str) -> Value {
    server.post_ok(
        PLAYBOOKS,
        json!({"name": name, "instructions": format!("Be {name}.")}),
    )
}

/// Puts a playbook in force at once. `playbook` needs no name.
#[track_caller]
fn impose(server: &Server, playbook: Value) {
    server.post_ok(PLAYBOOKS, merged(json!({"name": "imposed"}), playbook));
    server.post_ok(PIN, json!({"playbook": "imposed"}));
}

/// Makes a run of one turn and scores it by the name of its playbook, which it returns.
#[track_caller]
fn scored_run(server: &Server, model: &str, reward: impl FnOnce(Option<&str>) -> bool) -> Value {
    let reply = server.post_ok(CHAT, asking(model, json!({})));
    let playbook = &reply["reflexd"]["playbook"];
    let reward = f64::from(reward(playbook.as_str()));
    server.post_ok(
        FEEDBACK,
        json!({"run": run_of(&reply), "reward": reward, "note": "A secret note."}),
    );
    playbook.clone()
}

/// The latest version of that name, as the task describes it.
#[track_caller]
fn described(server: &Server, name: &str) -> Value {
    let task = server.get_ok(TASK);
    let mut playbooks = task["candidates"].as_array().unwrap().iter();
    playbooks
        .rfind(|each| each["name"] == name)
        .unwrap()
        .clone()
}
