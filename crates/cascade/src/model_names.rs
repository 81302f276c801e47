//! The model names that decide who may answer, and the checks that refuse misspellings of them.
//! Any other name is accepted, since many clients send a fixed one of their own.

use reflexd_chat::{AUTO, ApiError, LOCAL};
use reflexd_wire::is_near_miss;

/// A shorter name is one typo away from too many others.
const MIN_CHECKED_NAME_BYTES: usize = 4;

pub(crate) fn is_local(model: &str) -> bool {
    model.trim().eq_ignore_ascii_case(LOCAL)
}

/// Refuses a near miss of `local`, `auto`, an upstream's name, or one of the `[[models]]`.
pub(crate) fn check_spelling(
    model: &str,
    local_models: &[&str],
    upstreams: &[&str],
    named_models: &[String],
) -> Result<(), ApiError> {
    let is_known = is_local(model)
        || model == AUTO
        || local_models.contains(&model)
        || upstreams.contains(&model);
    if is_known {
        return Ok(());
    }

    if let Some(name) = named_models.iter().find(|name| seems_to_mean(model, name)) {
        return Err(did_you_mean(name));
    }

    let mut candidates = vec![LOCAL, AUTO];
    for name in upstreams {
        // Names with digits, such as `gpt-4` and `gpt-4o` or `qwen` and `qwen3`, are near each
        // other without any typo.
        if name.len() >= MIN_CHECKED_NAME_BYTES && !has_digits(name) && !has_digits(model) {
            candidates.push(name);
        }
    }
    for name in candidates {
        if is_near_miss(model, name) {
            return Err(did_you_mean(name));
        }
    }
    Ok(())
}

/// Checks a request that may be escalated. This is stricter than [`check_spelling`], since a
/// mistake here sends the user's text to another machine.
pub(crate) fn check_not_meant_as_local(model: &str, local_models: &[&str]) -> Result<(), ApiError> {
    if model == AUTO {
        return Ok(());
    }

    // Gateways put a provider before the name, as in `openai/local`.
    for word in model.split(|c: char| !c.is_alphabetic()) {
        if is_local(word) || is_near_miss(word, LOCAL) || word.eq_ignore_ascii_case("localhost") {
            return Err(did_you_mean(LOCAL));
        }
    }

    let given = base_name(model);
    for name in local_models {
        if given == base_name(name) || is_near_miss(given, base_name(name)) {
            return Err(did_you_mean(name));
        }
    }
    Ok(())
}

/// Refuses the name of a local model that this server does not run. A client keeps sending such a
/// name after the server's model has changed.
pub(crate) fn check_not_a_preset(model: &str, preset_models: &[String]) -> Result<(), ApiError> {
    let is_given = |name: &String| base_name(name).eq_ignore_ascii_case(base_name(model));
    if preset_models.iter().any(is_given) {
        return Err(did_you_mean(LOCAL));
    }
    Ok(())
}

/// Gateways put a provider before a name, and Ollama's clients a tag after it.
fn seems_to_mean(model: &str, name: &str) -> bool {
    let bare = |name: &str| {
        let lowercase = base_name(name.trim()).to_lowercase();
        lowercase.trim_end_matches(":latest").to_owned()
    };
    let given = bare(model);
    let right = bare(name);
    given == right || (right.len() >= MIN_CHECKED_NAME_BYTES && is_near_miss(&given, &right))
}

fn did_you_mean(right: &str) -> ApiError {
    let message =
        format!("`model` names no model here; did you mean `{right}`? Nothing was sent on.");
    ApiError {
        code: Some("model_not_found"),
        ..ApiError::invalid("model", message)
    }
}

fn has_digits(name: &str) -> bool {
    name.contains(|c: char| c.is_ascii_digit())
}

/// A model's name without its owner or its folder.
fn base_name(name: &str) -> &str {
    name.trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or(name)
}
