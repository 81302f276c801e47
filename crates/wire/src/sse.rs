//! The framing of server-sent events.

use std::fmt::Display;

use serde_json::Value;

/// An event without a name, as chat completions and text completions send it.
pub(crate) fn data_event(data: impl Display) -> String {
    format!("data: {data}\n\n")
}

/// An event that is named for its `type`, as Responses and Messages send it.
pub(crate) fn named_event(data: &Value) -> String {
    let name = data["type"].as_str().unwrap_or_default();
    format!("event: {name}\ndata: {data}\n\n")
}
