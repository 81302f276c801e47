//! Parses a request's body as JSON, within a bound on the memory that this takes.

use reflexd_chat::{ApiError, ErrorKind};
use serde_json::Value;

use crate::surrogates::replace_lone_halves;

/// A body's length alone does not bound its memory, since a short value takes far more room once
/// it is parsed.
const MAX_VALUES: usize = 2_000_000;
const BYTES_PER_VALUE: usize = 100;

pub(crate) fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

/// Estimates the memory that JSON takes once it is parsed, and fails if that is too much.
pub fn parsed_size(json: &[u8]) -> Result<usize, ApiError> {
    // Every value but the outermost follows one of these bytes. Those inside strings are counted
    // too, but a text that has too many of them would fit no model's context either.
    let precedes_value = |byte: &&u8| matches!(byte, b',' | b'[' | b'{');
    let values = json.iter().filter(precedes_value).count();
    if values > MAX_VALUES {
        let message = format!("The request has over {MAX_VALUES} commas and brackets.");
        return Err(ApiError::new(ErrorKind::TooLarge, message));
    }
    Ok(json.len() + values * BYTES_PER_VALUE)
}

/// Parses a body that may hold a history. A harness that has cut a tool's output inside a
/// character resends that text with every turn, so there it is mended and not refused.
pub(crate) fn parse_with_history(body: &[u8]) -> Result<Value, ApiError> {
    let parsed = parse_object(body);
    if parsed.is_err()
        && let Some(mended) = replace_lone_halves(body)
        && let Ok(object) = parse_object(&mended)
        && (object["messages"].is_array() || object["input"].is_array())
    {
        return Ok(object);
    }
    parsed
}

/// The `model` of a body. Whatever is wrong with the body is left for its decoder to report.
pub fn requested_model(body: &[u8]) -> Option<String> {
    let body = parse_with_history(body).ok()?;
    Some(body["model"].as_str()?.to_owned())
}

pub(crate) fn parse_object(body: &[u8]) -> Result<Value, ApiError> {
    parsed_size(body)?;

    let message = match serde_json::from_slice(without_bom(body)) {
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(_) => "The request body must be a JSON object.".to_owned(),
        Err(error) if error.to_string().starts_with("recursion limit") => {
            "The request body's JSON is nested over 127 levels deep.".to_owned()
        }
        Err(error) => format!("The request body is not valid JSON: {error}."),
    };
    Err(ApiError::new(ErrorKind::Invalid, message))
}
