//! Refuses a misspelt word that was meant to keep a request's text private. To pass over it would send the text on.

use reflexd_chat::ApiError;
use serde_json::Value;

use crate::field::Field;

/// No name that is checked is this long, and comparing takes time in proportion to the length.
const MAX_NAME_BYTES: usize = 256;

/// From this length on, a name may have two slips and still be recognized.
const LONG_NAME: usize = 10;

/// Letters that are added, left out, changed or swapped, whatever their case.
fn slips(given: &str, right: &str) -> usize {
    if given.len() > MAX_NAME_BYTES {
        return usize::MAX;
    }
    strsim::osa_distance(&given.trim().to_lowercase(), &right.to_lowercase())
}

/// Whether `given` is a slip of the keyboard for `right`.
pub fn is_near_miss(given: &str, right: &str) -> bool {
    given != right && slips(given, right) <= if right.len() < LONG_NAME { 1 } else { 2 }
}

/// Two slips from `reflexd` also lie words such as `reflect`, which have no x.
fn means_reflexd(name: &str) -> bool {
    name.contains("reflexd")
        || slips(name, "reflexd") <= if name.contains(['x', 'X']) { 2 } else { 1 }
}

/// The right spelling of a member that asks for privacy, wherever it stands and however it is spelt.
fn private_wish(name: &str, value: &Value) -> Option<&'static str> {
    let says_local = value.as_str().is_some_and(|text| slips(text, "local") <= 1);
    let is_like = |word: &str| name.contains(word) || slips(name, word) <= 1;
    match value {
        Value::Null => None,
        _ if means_reflexd(name) => Some("`reflexd`"),
        _ if slips(name, "cache_salt") <= 2 => Some("`cache_salt`"),
        _ if says_local && is_like("model") => Some("`model`"),
        _ if says_local && is_like("policy") => Some(r#"`"reflexd": {"policy": "local"}`"#),
        _ => None,
    }
}

pub(crate) fn refuse_near_misses(request: &Field<'_>) -> Result<(), ApiError> {
    for (name, field) in request.members()? {
        match name {
            "reflexd" | "cache_salt" | "model" => {}
            // Other clients and servers take their settings from these.
            "extra_body" | "options" if field.value.is_object() => refuse_misplaced(&field)?,
            // Its members are the client's own labels, which are strings.
            "metadata" if field.value["reflexd"].is_object() => refuse_misplaced(&field)?,
            _ => {
                if let Some(right) = private_wish(name, field.value) {
                    return Err(field.error(&format!(
                        "is unknown; did you mean {right}? Nothing was sent on"
                    )));
                }
            }
        }
    }
    Ok(())
}

/// For an object inside a request.
pub(crate) fn refuse_misplaced(object: &Field<'_>) -> Result<(), ApiError> {
    for (name, field) in object.members()? {
        if let Some(right) = private_wish(name, field.value) {
            return Err(field.error(&format!("belongs at the top of the request, as {right}")));
        }
    }
    Ok(())
}
