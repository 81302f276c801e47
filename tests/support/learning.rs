//! A question that the tiny encoder can learn, since each state names its own right answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use super::{MockResponse, Server, Setup, Upstream, easy_case, one_question, tiny};

/// A test gives up if the server has not learned after this many decisions.
pub(crate) const MOST_DECISIONS: usize = 5000;

/// An upstream that answers what the state says, or the opposite while `is_contrary` is set.
pub(crate) fn teacher(is_contrary: Arc<AtomicBool>) -> Upstream {
    Upstream::start(move |request, _| {
        let asked = request.decision();
        let state_says_stop = asked["state"].as_str().unwrap().starts_with("stop");
        let says_stop = state_says_stop != is_contrary.load(Ordering::Relaxed);
        let option = if says_stop { "stop" } else { "retry" };
        MockResponse::completion(&json!({"q1": option}).to_string())
    })
}

/// Servers that learn from `upstream` with the tiny encoder. `more` goes into the upstream's table.
pub(crate) fn setup(upstream: &Upstream, more: &str) -> Setup {
    let table = upstream.config("frontier", more);
    Setup::new(&format!("encoder_model = {:?}\n{table}", tiny("bert")))
}

/// The server's answer to the `n`th easy case.
pub(crate) fn ask(server: &Server, n: usize) -> Value {
    let (state, _) = easy_case(n);
    server.decide(one_question(&state))["answers"]["q"].take()
}

/// The first head that the server lists, or null if it has none yet.
pub(crate) fn head(server: &Server) -> Value {
    let heads = server.get_ok("/v1/heads");
    let first = heads["data"].as_array().unwrap().first();
    first.cloned().unwrap_or_default()
}

/// Asks for decisions until `is_reached` holds for the server's head.
#[track_caller]
pub(crate) fn ask_until(server: &Server, is_reached: impl Fn(&Value) -> bool) {
    for n in 0..MOST_DECISIONS {
        ask(server, n);
        if n.is_multiple_of(20) && is_reached(&head(server)) {
            return;
        }
    }
    panic!("the head never got there: {}", head(server));
}

pub(crate) fn is_learned(head: &Value) -> bool {
    head["skips_judge"] == true && head["thresholds"]["balanced"] == 0.0
}

/// The answer to the `n`th easy case is right, certified, and came from the head alone.
#[track_caller]
pub(crate) fn assert_kept(answer: &Value, n: usize) {
    let (_, right_option) = easy_case(n);
    let route = &answer["reflexd"];
    assert_eq!(answer["choice"], right_option, "{answer}");
    assert_eq!(route["tier"], "local", "{answer}");
    assert_eq!(route["certified"], true, "{answer}");
    assert_eq!(route["label_mass"], Value::Null, "the judge was read");
}
