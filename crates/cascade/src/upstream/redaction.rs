//! An upstream's error may quote the request. Its words go on to the log, the ledger and other callers, so the quotes must not.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use serde_json::Value;

/// A shorter run is as likely to be a common phrase as a quote.
const QUOTE_CHARACTERS: usize = 12;

/// The members that hold what users wrote, in any protocol.
const USERS_MEMBERS: [&str; 5] = ["messages", "input", "system", "state", "questions"];

fn collect_texts<'a>(value: &'a Value, texts: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => texts.push(text),
        Value::Array(items) => items.iter().for_each(|item| collect_texts(item, texts)),
        Value::Object(members) => members
            .values()
            .for_each(|member| collect_texts(member, texts)),
        _ => {}
    }
}

/// `message` is short. Each run of it that is also in the request's texts becomes `…`.
pub(super) fn without_quotes(message: &str, request: &Value) -> String {
    let characters: Vec<char> = message.chars().collect();
    let runs: Vec<String> = characters
        .windows(QUOTE_CHARACTERS)
        .map(String::from_iter)
        .collect();
    let distinct: Vec<&String> = runs.iter().collect::<HashSet<_>>().into_iter().collect();
    let Ok(finder) = AhoCorasick::new(&distinct) else {
        return "…".into();
    };
    let mut texts = Vec::new();
    for member in USERS_MEMBERS {
        collect_texts(&request[member], &mut texts);
    }
    let matches = texts
        .into_iter()
        .flat_map(|text| finder.find_overlapping_iter(text));
    let found: HashSet<usize> = matches.map(|found| found.pattern().as_usize()).collect();
    let quotes: HashSet<&String> = found.into_iter().map(|pattern| distinct[pattern]).collect();
    let mut is_quoted = vec![false; characters.len()];
    for (start, _) in runs
        .iter()
        .enumerate()
        .filter(|(_, run)| quotes.contains(run))
    {
        is_quoted[start..][..QUOTE_CHARACTERS].fill(true);
    }
    let mut redacted = String::new();
    for (character, is_quoted) in characters.into_iter().zip(is_quoted) {
        if !is_quoted {
            redacted.push(character);
        } else if !redacted.ends_with('…') {
            redacted.push('…');
        }
    }
    redacted
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::without_quotes;

    #[test]
    fn only_what_users_wrote_is_taken_out() {
        let request = json!({"model": "a-long-model-name", "messages": [{"content": "My PIN is 4711, señor. Bye."}]});
        let message = "a-long-model-name cannot take 'My PIN is 4711, señor'";
        assert_eq!(
            without_quotes(message, &request),
            "a-long-model-name cannot take '…'"
        );
        assert_eq!(without_quotes("No.", &request), "No.");
    }
}
