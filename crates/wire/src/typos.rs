//! Refuses a misspelt or misplaced field that was meant to keep a request's text private. To ignore
//! it, as other unknown fields are ignored, would send the text on.

use reflexd_chat::ApiError;
use serde_json::Value;

use crate::field::Field;

/// No name that is checked is this long, and comparing takes time in proportion to the length.
const MAX_NAME_BYTES: usize = 256;

/// From this length on, a name may have two typos and still be recognized.
const LONG_NAME_BYTES: usize = 10;

/// Counts the letters that are added, left out, changed or swapped, whatever their case.
fn edit_distance(given: &str, right: &str) -> usize {
    if given.len() > MAX_NAME_BYTES {
        return usize::MAX;
    }
    strsim::osa_distance(&given.trim().to_lowercase(), &right.to_lowercase())
}

/// Whether `given` is a typo for `right`.
pub fn is_near_miss(given: &str, right: &str) -> bool {
    let max_typos = if right.len() < LONG_NAME_BYTES { 1 } else { 2 };
    given != right && edit_distance(given, right) <= max_typos
}

fn resembles_reflexd(name: &str) -> bool {
    // Ordinary words such as `reflect` are only two edits away, but they have no x.
    let max_typos = if name.contains(['x', 'X']) { 2 } else { 1 };
    name.contains("reflexd") || edit_distance(name, "reflexd") <= max_typos
}

/// If a member seems to ask for privacy, returns the right way to write it.
fn privacy_spelling(name: &str, value: &Value) -> Option<&'static str> {
    if value.is_null() {
        return None;
    }
    if resembles_reflexd(name) {
        return Some("`reflexd`");
    }
    if edit_distance(name, "cache_salt") <= 2 {
        return Some("`cache_salt`");
    }

    // A model or a policy asks for privacy only if it is `local`.
    if edit_distance(value.as_str()?, "local") > 1 {
        return None;
    }
    let resembles = |word: &str| name.contains(word) || edit_distance(name, word) <= 1;
    if resembles("model") {
        Some("`model`")
    } else if resembles("policy") {
        Some(r#"`"reflexd": {"policy": "local"}`"#)
    } else {
        None
    }
}

/// Checks the top level of a request, and the objects in which clients tend to put settings.
pub(crate) fn refuse_near_misses(request: &Field<'_>) -> Result<(), ApiError> {
    for (name, field) in request.members()? {
        match name {
            "reflexd" | "cache_salt" | "model" => {}
            // Other clients and servers take their settings from these.
            "extra_body" | "options" if field.value.is_object() => refuse_misplaced(&field)?,
            // A client's own labels are strings, so an object here was meant as a setting.
            "metadata" if field.value["reflexd"].is_object() => refuse_misplaced(&field)?,
            _ => {
                if let Some(right) = privacy_spelling(name, field.value) {
                    let problem = format!("is unknown; did you mean {right}? Nothing was sent on");
                    return Err(field.error(&problem));
                }
            }
        }
    }
    Ok(())
}

/// Checks an object inside a request, where a privacy setting would have no effect.
pub(crate) fn refuse_misplaced(object: &Field<'_>) -> Result<(), ApiError> {
    for (name, field) in object.members()? {
        if let Some(right) = privacy_spelling(name, field.value) {
            return Err(field.error(&format!("belongs at the top of the request, as {right}")));
        }
    }
    Ok(())
}
