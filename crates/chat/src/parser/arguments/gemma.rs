//! Reads Gemma 4's arguments, which are JSON with bare keys and quotes of its own.

use super::{copy_raw_string, json_string};
use crate::reply_format::GEMMA_QUOTE;

#[derive(Clone)]
pub(crate) struct GemmaReader {
    depth: usize,
    in_string: bool,
}

impl GemmaReader {
    pub(super) fn new() -> Self {
        Self {
            // The call's header includes the opening brace.
            depth: 1,
            in_string: false,
        }
    }

    pub(super) fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        if self.in_string {
            let has_ended = copy_raw_string(held, GEMMA_QUOTE, json);
            self.in_string = !has_ended;
        } else if held == GEMMA_QUOTE {
            held.clear();
            json.push('"');
            self.in_string = true;
        } else if let Some(key) = held.strip_suffix(':') {
            json.push_str(&json_string(key));
            json.push_str(": ");
            held.clear();
        } else if held.ends_with([',', '{', '}', '[', ']']) {
            json.push_str(held);
            match held.pop() {
                Some(',') => json.push(' '),
                Some('{') => self.depth += 1,
                Some('}') => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            held.clear();
        }
        self.depth == 0
    }
}
