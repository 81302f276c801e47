//! The bodies of `POST /v1/feedback` and of a request to pin a head.

use reflexd_chat::ApiError;
use serde_json::Value;

use crate::field::{Field, parse_object};

pub struct Feedback {
    /// The `id` in an answer's `reflexd`.
    pub decision: String,
    /// The name of the option that was right.
    pub outcome: String,
}

/// The name of the option that a value means: `yes` or `no`, a choice, or a level.
pub fn option_name(outcome: &Value) -> Option<String> {
    match outcome {
        Value::Bool(is_so) => Some(if *is_so { "yes" } else { "no" }.to_owned()),
        Value::String(name) => Some(name.clone()),
        other => other.as_u64().map(|level| level.to_string()),
    }
}

pub fn decode(body: &[u8]) -> Result<Feedback, ApiError> {
    let body = parse_object(body)?;
    let request = Field::root(&body);
    let (decision, outcome) = (
        request.require("id")?.string()?.to_owned(),
        request.require("outcome")?,
    );
    let name = option_name(outcome.value)
        .ok_or_else(|| outcome.error("must be true or false, a choice, or a level"))?;
    Ok(Feedback {
        decision,
        outcome: name,
    })
}

/// An empty body names no version.
pub fn decode_version(body: &[u8]) -> Result<Option<u32>, ApiError> {
    if body.is_empty() {
        return Ok(None);
    }
    let body = parse_object(body)?;
    let request = Field::root(&body);
    if let Some((_, unknown)) = request.members()?.find(|(name, _)| *name != "version") {
        return Err(unknown.error("is unknown; the body takes only `version`"));
    }
    let version = request.optional("version", |field| field.integer(0..=u32::MAX.into()))?;
    Ok(version.map(|version| version as u32))
}
