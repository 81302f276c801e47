//! Tells from a tool's result whether its call has failed.

/// A result reports a failure near its start. Further in, the same words are more likely to be a
/// file's content.
const RESULT_HEAD_BYTES: usize = 200;
const FAILURE_WORDS: [&str; 7] = [
    "error",
    "traceback",
    "exception",
    "failed",
    "not found",
    "no such file",
    "permission denied",
];
const EMPTY_VALUES: [&str; 7] = ["null", "none", "false", "0", "[]", "{}", "\"\""];
const EXIT_CODE_PREFIXES: [&str; 4] = ["exit code", "exited with code", "exit_code", "returncode"];

pub fn reports_failure(result: &str) -> bool {
    let head = result[..result.floor_char_boundary(RESULT_HEAD_BYTES)].to_lowercase();
    for prefix in EXIT_CODE_PREFIXES {
        if let Some(digit) = first_digit_after(&head, prefix) {
            return digit != 0;
        }
    }
    let mut mentions = FAILURE_WORDS
        .iter()
        .flat_map(|word| head.match_indices(word));
    mentions.any(|(start, word)| !is_denied(&head[..start], &head[start + word.len()..]))
}

/// As in `no errors`, `0 failed` and `"error": null`.
fn is_denied(before: &str, after: &str) -> bool {
    let mut words_before = before.rsplit(|c: char| !c.is_alphanumeric());
    if before.ends_with(' ') && matches!(words_before.nth(1), Some("no" | "0")) {
        return true;
    }
    let after_name = after.trim_start_matches(|c: char| c.is_alphabetic() || c == '_');
    let Some(value) = after_name
        .trim_start_matches(['"', '\''])
        .strip_prefix([':', '='])
    else {
        return false;
    };
    let mut rests = EMPTY_VALUES
        .iter()
        .filter_map(|empty| value.trim_start().strip_prefix(empty));
    rests.any(|rest| rest.is_empty() || rest.starts_with([',', '}', ')', ';', '\n']))
}

fn first_digit_after(text: &str, prefix: &str) -> Option<u32> {
    let (_, rest) = text.split_once(prefix)?;
    let number = rest.trim_start_matches([' ', ':', '"', '>', '=', '-']);
    number.chars().next()?.to_digit(10)
}

#[cfg(test)]
mod tests {
    use super::reports_failure;

    #[test]
    fn an_error_that_is_denied_is_none() {
        for result in [
            r#"{"error": null}"#,
            r#"{"errors":[],"a":1}"#,
            "Errors: 0, warnings: 2",
            "3 passed, 0 failed",
            "No errors.",
        ] {
            assert!(!reports_failure(result), "{result}");
        }
        for result in [
            r#"{"error": "none left"}"#,
            "Error: 0 rows",
            "10 failed",
            "0 errors, 1 failed",
        ] {
            assert!(reports_failure(result), "{result}");
        }
    }

    #[test]
    fn an_exit_code_outweighs_words() {
        assert!(!reports_failure(
            "Process exited with code 0\nOutput:\nsrc/error.rs"
        ));
        assert!(reports_failure("<returncode>127</returncode>"));
        assert!(reports_failure(r#"{"exit_code": -9}"#));
    }
}
