//! Reads requests as people save them: a body, or a record with `path`, `headers` and `body`. A
//! file may hold several.

use std::path::Path;

use anyhow::{Context, ensure};
use reflexd_wire::Protocol;
use serde_json::Value;

use crate::text_file;

const PROTOCOLS: [Protocol; 4] = [
    Protocol::Chat,
    Protocol::Completions,
    Protocol::Responses,
    Protocol::Messages,
];

pub struct SavedRequest {
    /// Where it is in its file, as in "line 3, item 2".
    pub place: String,
    pub protocol: Protocol,
    pub body: Value,
    pub api_key: Option<String>,
}

pub fn protocol_at(path: &str) -> Result<Protocol, String> {
    let route = path.split('?').next().unwrap_or_default();
    let known = PROTOCOLS
        .into_iter()
        .find(|protocol| route.ends_with(protocol.path()));
    known.ok_or_else(|| {
        format!(
            "it must be one of {}",
            PROTOCOLS.map(Protocol::path).join(", ")
        )
    })
}

fn guess_protocol(body: &Value) -> Protocol {
    let has = |name| !body[name].is_null();
    let has_input_schema = !body["tools"][0]["input_schema"].is_null();
    if has("input") {
        Protocol::Responses
    } else if has("prompt") {
        Protocol::Completions
    } else if has("system") || has_input_schema || has_tool_use_block(body) {
        Protocol::Messages
    } else {
        Protocol::Chat
    }
}

fn has_tool_use_block(body: &Value) -> bool {
    let Some(messages) = body["messages"].as_array() else {
        return false;
    };
    messages
        .iter()
        .filter_map(|message| message["content"].as_array())
        .flatten()
        .any(|block| block["type"] == "tool_use")
}

fn header<'a>(headers: &'a Value, wanted: &str) -> Option<&'a str> {
    let (_, value) = headers
        .as_object()?
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
    value.as_str()
}

fn api_key(headers: &Value) -> Option<String> {
    let bearer = header(headers, "authorization").and_then(|value| value.split(' ').next_back());
    bearer.or(header(headers, "x-api-key")).map(str::to_owned)
}

/// Returns each value of a file with its place. The items of a list count as values.
fn placed_values(path: &Path) -> anyhow::Result<Vec<(String, Value)>> {
    let mut placed = Vec::new();
    for (line, value) in text_file::json_values(&text_file::read(path)?)? {
        match value {
            Value::Array(items) => {
                for (number, item) in (1..).zip(items) {
                    placed.push((format!("line {line}, item {number}"), item));
                }
            }
            value => placed.push((format!("line {line}"), value)),
        }
    }
    Ok(placed)
}

/// Records of other routes are left out. `protocol` is that of bare bodies, if it is known.
pub fn read(path: &Path, protocol: Option<Protocol>) -> anyhow::Result<Vec<SavedRequest>> {
    let file = path.display();
    let mut requests = Vec::new();
    for (place, mut value) in placed_values(path).with_context(|| file.to_string())? {
        ensure!(
            value.is_object(),
            "{file}: {place}: a request must be a JSON object"
        );
        let protocol = match value["path"].as_str().map(protocol_at) {
            Some(Ok(recorded)) => Some(recorded),
            Some(Err(_)) => continue,
            None => protocol,
        };
        let api_key = api_key(&value["headers"]);
        let body = value.get_mut("body").map(Value::take).unwrap_or(value);
        requests.push(SavedRequest {
            place,
            protocol: protocol.unwrap_or_else(|| guess_protocol(&body)),
            body,
            api_key,
        });
    }
    ensure!(
        !requests.is_empty(),
        "{file}: it holds no request with a prompt"
    );
    Ok(requests)
}
