//! Recall: what a run is told of earlier ones, and what it is never told.

mod briefings;
mod limits;

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{CHAT, FEEDBACK, run_of, storing, turn, user};
use crate::support::{Server, Setup, Upstream, merged};

const REQUEST: &str = "Ship the lamps to Norway.";
const FRAME: &str = "<past_run_notes>";

/// A server's setup, whose `frontier` answers turns and whose `tutor` is the curator.
struct School {
    setup: Setup,
    frontier: Upstream,
    tutor: Upstream,
    /// The tutor holds its answers back while this is locked.
    gate: Arc<Mutex<()>>,
}

impl School {
    /// `config` goes before the upstreams.
    fn new(config: &str) -> Self {
        Self::with(config, Upstream::healthy())
    }

    fn with(config: &str, frontier: Upstream) -> Self {
        let gate = Arc::new(Mutex::new(()));
        let waiting = Arc::clone(&gate);
        // No two of its briefings are alike.
        let tutor = Upstream::start(move |_, before| {
            drop(waiting.lock());
            turn(json!({"content": format!("- Lesson {before}.")}), "stop")
        });
        let upstreams = frontier.config("frontier", "retries = 0") + &tutor.config("tutor", "");
        Self {
            setup: storing(&format!("curator = 'tutor'\n{config}\n{upstreams}")),
            frontier,
            tutor,
            gate,
        }
    }

    /// All that either upstream has been sent.
    fn sent(&self) -> String {
        let requests = [self.frontier.requests(), self.tutor.requests()].concat();
        requests.into_iter().map(|request| request.text).collect()
    }

    /// The user's first message in each turn that the frontier has got.
    fn openings(&self) -> Vec<String> {
        let requests = self.frontier.requests();
        let openings = requests.iter().map(|each| &each.body["messages"][0]);
        openings
            .map(|message| message["content"].as_str().unwrap().to_owned())
            .collect()
    }
}

/// A first turn, with these members of `reflexd`.
fn asking(model: &str, extension: Value) -> Value {
    json!({"model": model, "messages": [user(REQUEST)], "max_tokens": 2, "reflexd": extension})
}

fn recalling(model: &str, extension: Value) -> Value {
    asking(model, merged(extension, json!({"recall": true})))
}

/// Makes a run of one turn, and scores it with a note.
#[track_caller]
fn past_run(server: &Server, body: Value, note: &str) {
    let reply = server.post_ok(CHAT, body);
    let reward = json!({"run": run_of(&reply), "reward": 0, "note": note});
    server.post_ok(FEEDBACK, reward);
}

/// What a first turn recalls. Its own run is deleted, so that the next cannot recall it.
#[track_caller]
fn report(server: &Server, body: Value) -> Value {
    let reply = server.post_ok(CHAT, body);
    let (status, _) = server.delete(&format!("/v1/runs/{}", run_of(&reply)));
    assert_eq!(status, 200);
    reply["reflexd"]["recall"].clone()
}
