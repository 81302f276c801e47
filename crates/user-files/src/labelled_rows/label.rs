//! Matches a row's label with one of its question's options.

use anyhow::bail;
use reflexd_wire::decisions::{Question, QuestionKind};
use reflexd_wire::feedback::option_name;
use serde_json::Value;

use super::record::normalize;

/// The error about an unknown label lists at most this many options.
const OPTIONS_SHOWN: usize = 10;

/// Tries the exact name first, then a loose spelling of it, and then a score's descriptions.
pub(super) fn option_index(label: &Value, question: &Question) -> anyhow::Result<usize> {
    let options = &question.options;
    let given = option_name(label).unwrap_or_else(|| label.to_string());
    if let Some(index) = options.iter().position(|option| option.name == given) {
        return Ok(index);
    }

    // Data frames write whole numbers with ".0".
    let normalized = normalize(&given);
    let loose = match (question.kind, normalized.trim_end_matches(".0")) {
        (QuestionKind::YesOrNo, "true" | "y" | "1") => "yes",
        (QuestionKind::YesOrNo, "false" | "n" | "0") => "no",
        (_, other) => other,
    };
    let matches = |text: &str| normalize(text) == loose;
    if let Some(index) = options.iter().position(|option| matches(&option.name)) {
        return Ok(index);
    }
    if question.kind == QuestionKind::Score
        && let Some(index) = options.iter().position(|level| matches(&level.description))
    {
        return Ok(index);
    }

    let names: Vec<&str> = options
        .iter()
        .map(|option| option.name.as_str())
        .take(OPTIONS_SHOWN)
        .collect();
    let more = if options.len() > OPTIONS_SHOWN {
        " and more"
    } else {
        ""
    };
    bail!("the label {label} is none of the question's options: {names:?}{more}")
}
