//! A question that the tiny encoder can learn, since each state names its own right answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use super::{Says, Server, Setup, Upstream, easy_case, one_question, tiny};

pub(crate) const MOST_DECISIONS: usize = 5000;

/// Says what the state says, or the opposite while `is_contrary`.
pub(crate) fn teacher(is_contrary: Arc<AtomicBool>) -> Upstream {
    Upstream::start(move |heard, _| {
        let asked: Value =
            serde_json::from_str(heard.body["messages"][1]["content"].as_str().unwrap()).unwrap();
        let says_stop = asked["state"].as_str().unwrap().starts_with("stop")
            != is_contrary.load(Ordering::Relaxed);
        Says::completion(&json!({"q1": if says_stop { "stop" } else { "retry" }}).to_string())
    })
}

pub(crate) fn setup(upstream: &Upstream, more: &str) -> Setup {
    Setup::new(&format!(
        "encoder_model = {:?}\n{}",
        tiny("bert"),
        upstream.tier("frontier", more)
    ))
}

pub(crate) fn ask(server: &Server, n: usize) -> Value {
    server.decide(one_question(&easy_case(n).0))["answers"]["q"].take()
}

/// The first head that the server lists, or null if it has none yet.
pub(crate) fn head(server: &Server) -> Value {
    let heads = server.get_ok("/v1/heads");
    let first = heads["data"].as_array().unwrap().first();
    first.cloned().unwrap_or_default()
}

#[track_caller]
pub(crate) fn ask_until(server: &Server, is_reached: impl Fn(&Value) -> bool) {
    let is_reached_after = |n: usize| {
        (
            ask(server, n),
            n.is_multiple_of(20) && is_reached(&head(server)),
        )
            .1
    };
    assert!(
        (0..MOST_DECISIONS).any(is_reached_after),
        "{}",
        head(server)
    );
}

pub(crate) fn is_learned(head: &Value) -> bool {
    head["skips_judge"] == true && head["thresholds"]["balanced"] == 0.0
}

#[track_caller]
pub(crate) fn assert_kept(answer: &Value, n: usize) {
    let route = &answer["reflexd"];
    assert_eq!(
        json!([answer["choice"], route["tier"], route["certified"]]),
        json!([easy_case(n).1, "local", true])
    );
    assert_eq!(route["label_mass"], Value::Null, "the judge was read");
}
