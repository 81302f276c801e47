//! Finds slips in the variables and the TOML file, and says what was probably meant.

use anyhow::bail;

use super::Settings;

/// Below this similarity, which is from 0 to 1, a suggestion would be a guess.
const MIN_SIMILARITY: f64 = 0.8;

/// A mistyped flag or key is refused, and `REFLEXD_POLCY=local` must not send text upstream either.
pub(super) fn refuse_misspelt_variables() -> anyhow::Result<()> {
    let command = Settings::command();
    let known: Vec<&str> = command
        .get_arguments()
        .filter_map(|flag| flag.get_env()?.to_str())
        .collect();
    for (name, _) in std::env::vars_os() {
        let Some(name) = name.to_str().filter(|name| !known.contains(name)) else {
            continue;
        };
        for right in &known {
            if strsim::osa_distance(&name.to_uppercase(), right) <= 1 {
                bail!("the variable {name} is unknown; did you mean {right}?");
            }
        }
    }
    Ok(())
}

/// Says where and why the `text` of a file could not be read.
pub(super) fn describe(text: &str, error: &toml::de::Error) -> String {
    let before = error.span().and_then(|span| text.get(..span.start));
    let index = before.unwrap_or_default().matches('\n').count();
    let line = text.lines().nth(index).unwrap_or_default();

    let message = error.message();
    let problem = wrong_type(message)
        .or_else(|| unknown_field(message))
        .unwrap_or_else(|| message.to_owned());
    format!("line {}: {problem}{}", index + 1, table_hint(line.trim()))
}

fn table_hint(line: &str) -> &'static str {
    let is_about_upstreams = line.starts_with('[') && line.contains("upstream");
    let is_about_keys = line.trim_start_matches('[').starts_with("keys");
    if is_about_upstreams && !line.contains("[upstreams.") && !line.contains("[[upstreams]]") {
        "; an upstream starts with [[upstreams]]"
    } else if is_about_keys && !line.contains("[[keys]]") {
        "; a named key starts with [[keys]]"
    } else if line.starts_with('[') && line.contains("model") && !line.contains("[[models]]") {
        "; a named model starts with [[models]]"
    } else {
        ""
    }
}

/// Takes the value out of serde's message about a wrong type, because it may be an API key.
fn wrong_type(message: &str) -> Option<String> {
    let (found, expected) = message.rsplit_once(", expected ")?;
    if !found.starts_with("invalid type: ") {
        return None;
    }
    let without_value = found.split(['"', '`']).next()?.trim_end();
    Some(format!("{without_value}, expected {expected}"))
}

/// Puts a suggestion in place of serde's list of all the fields that it knows.
fn unknown_field(message: &str) -> Option<String> {
    if !message.starts_with("unknown field ") {
        return None;
    }
    // The message has the unknown name and then the known ones, each between backticks.
    let mut names = message.split('`').skip(1).step_by(2);
    let unknown = names.next()?;
    let similarity = |name: &str| strsim::jaro(unknown, name);
    if let Some(nearest) = names.max_by(|a, b| similarity(a).total_cmp(&similarity(b)))
        && similarity(nearest) >= MIN_SIMILARITY
    {
        return Some(format!(
            "unknown field `{unknown}`; did you mean `{nearest}`?"
        ));
    }

    let command = Settings::command();
    let is_a_flag = command.get_arguments().any(|flag| flag.get_id() == unknown);
    if is_a_flag && unknown != "config" {
        let hint = "the server's own settings go above the first table";
        return Some(format!("unknown field `{unknown}`; {hint}"));
    }
    None
}
