//! Requests as people save them: a body, or a record with `path`, `headers` and `body`. A file may hold several.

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

pub struct Saved {
    /// Where it is in its file.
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

fn protocol_of(body: &Value) -> Protocol {
    let has = |name| !body[name].is_null();
    let blocks = body["messages"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|message| message["content"].as_array());
    let has_calls_in_blocks = blocks.flatten().any(|block| block["type"] == "tool_use");
    match () {
        () if has("input") => Protocol::Responses,
        () if has("prompt") => Protocol::Completions,
        () if has("system")
            || has_calls_in_blocks
            || !body["tools"][0]["input_schema"].is_null() =>
        {
            Protocol::Messages
        }
        () => Protocol::Chat,
    }
}

fn api_key(headers: &Value) -> Option<String> {
    let header = |wanted: &str| {
        headers
            .as_object()?
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(wanted))?
            .1
            .as_str()
    };
    header("authorization")
        .and_then(|value| value.split(' ').next_back())
        .or(header("x-api-key"))
        .map(str::to_owned)
}

/// Records of other routes are left out. `protocol` is that of bare bodies, if it is known.
pub fn read(path: &Path, protocol: Option<Protocol>) -> anyhow::Result<Vec<Saved>> {
    let values = text_file::read(path).and_then(|text| text_file::json_values(&text));
    let placed = |(line, value)| match value {
        Value::Array(items) => (1..)
            .map(|number| format!("line {line}, item {number}"))
            .zip(items)
            .collect(),
        value => vec![(format!("line {line}"), value)],
    };
    let mut requests = Vec::new();
    for (place, mut value) in values
        .with_context(|| path.display().to_string())?
        .into_iter()
        .flat_map(placed)
    {
        ensure!(
            value.is_object(),
            "{}: {place}: a request must be a JSON object",
            path.display()
        );
        let recorded = value["path"].as_str().map(protocol_at).transpose();
        let (api_key, body) = (
            api_key(&value["headers"]),
            value.get_mut("body").map(Value::take).unwrap_or(value),
        );
        if let Ok(recorded) = recorded {
            requests.push(Saved {
                place,
                protocol: recorded.or(protocol).unwrap_or_else(|| protocol_of(&body)),
                body,
                api_key,
            });
        }
    }
    ensure!(
        !requests.is_empty(),
        "{}: it holds no request with a prompt",
        path.display()
    );
    Ok(requests)
}
