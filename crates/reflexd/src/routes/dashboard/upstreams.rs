//! Each upstream's health, as far as a caller may see it.

use reflexd_cascade::{FailedCall, Health};
use reflexd_chat::AUTO;
use reflexd_wire::Caller;
use serde_json::{Value, json};

use crate::routes::app::App;

/// An upstream is called down once this many calls in a row have failed through its own fault.
const FAILURES_TO_BE_DOWN: u64 = 3;

/// Lists the upstreams in the order that they are asked.
pub(super) fn upstreams(app: &App, caller: &Caller) -> Vec<Value> {
    let mut upstreams = Vec::new();
    for name in app.routed_models.iter().filter(|name| *name != AUTO) {
        let health = app.cascade.ledger().health_of(name);
        let last_failure = health.last_failure.as_ref();
        upstreams.push(json!({
            "name": name,
            "state": state(&health),
            // The counts would tell a key how busy the others are.
            "calls": caller.is_operator.then_some(health.calls),
            "failures": caller.is_operator.then_some(health.failures),
            "last_error": last_failure.map(|failure| error_body(app, caller, failure)),
        }));
    }
    upstreams
}

fn state(health: &Health) -> &'static str {
    if health.outages_in_a_row >= FAILURES_TO_BE_DOWN {
        "down"
    } else if health.has_last_call_failed {
        "failing"
    } else if health.calls == 0 {
        "unused"
    } else {
        "healthy"
    }
}

fn error_body(app: &App, caller: &Caller, failure: &FailedCall) -> Value {
    let message = match &failure.details {
        Some(details) if app.access.may_quote(caller, &failure.key) => details,
        _ => &failure.summary,
    };
    json!({"time": failure.time.as_second(), "message": message})
}
