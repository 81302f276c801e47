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
const EXIT_CODE_PREFIXES: [&str; 4] = ["exit code", "exited with code", "exit_code", "returncode"];

pub fn reports_failure(result: &str) -> bool {
    let head = result[..result.floor_char_boundary(RESULT_HEAD_BYTES)].to_lowercase();
    for prefix in EXIT_CODE_PREFIXES {
        if let Some(digit) = first_digit_after(&head, prefix) {
            return digit != 0;
        }
    }
    FAILURE_WORDS.iter().any(|word| head.contains(word))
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
    fn an_exit_code_outweighs_words() {
        assert!(!reports_failure(
            "Process exited with code 0\nOutput:\nsrc/error.rs"
        ));
        assert!(reports_failure("<returncode>127</returncode>"));
        assert!(reports_failure(r#"{"exit_code": -9}"#));
    }
}
