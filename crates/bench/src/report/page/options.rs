//! Puts a run's options and its server's settings into words.

use serde_json::Value;

const LABELS: [(&str, &str); 19] = [
    ("against", "upstream compared with"),
    ("batch", "requests at once"),
    ("concurrency", "tasks at once"),
    ("depth", "tokens of context"),
    ("file", "input file"),
    ("model", "model asked for"),
    ("natural_ends", "replies may end early"),
    ("output_tokens", "tokens in a reply"),
    ("prompt_tokens", "new tokens in a prompt"),
    ("quant", "weights compressed on loading"),
    ("question", "question file"),
    ("rate", "tasks started a second"),
    ("route", "asked through"),
    ("runs", "timings of each case"),
    ("shared", "requests share their context"),
    ("shrink", "recorded lengths divided by"),
    ("speculate", "guesses tokens ahead to write faster"),
    ("turns", "most turns in a conversation"),
    ("warm", "may reuse an earlier run's cache"),
];

/// An option of a later release keeps its own name.
pub(super) fn in_words(options: &Value) -> String {
    let mut parts = Vec::new();
    for (name, value) in options.as_object().into_iter().flatten() {
        let known = LABELS.iter().find(|(key, _)| key == name);
        let label = known.map_or_else(|| name.replace('_', " "), |&(_, label)| label.into());
        if let Some(value) = value_in_words(name, value) {
            parts.push(format!("{label}: {value}"));
        }
    }
    parts.join("; ")
}

/// An option that had no effect is left out.
fn value_in_words(name: &str, value: &Value) -> Option<String> {
    Some(match (name, value) {
        (_, Value::Null) => return None,
        ("shrink", _) if value == 1 => return None,
        ("quant", _) if value == "none" => "no".into(),
        ("route", _) if value == "systemone" => "the server's API for decisions".into(),
        (_, Value::Bool(true)) => "yes".into(),
        (_, Value::Bool(false)) => "no".into(),
        (_, Value::String(text)) => text.clone(),
        (_, Value::Array(items)) => {
            let items = items.iter().filter_map(|item| value_in_words(name, item));
            items.reduce(|list, item| format!("{list}, {item}"))?
        }
        _ => value.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn options_are_told_in_words() {
        let options = json!({
            "batch": [1, 4], "file": [], "natural_ends": false, "new_flag": 2, "rate": null,
            "route": "systemone", "shrink": 1,
        });
        assert_eq!(
            in_words(&options),
            "requests at once: 1, 4; replies may end early: no; new flag: 2; asked through: the \
             server's API for decisions"
        );
    }
}
