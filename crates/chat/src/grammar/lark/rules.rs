//! Collects the rules of a Lark grammar, and writes its simplest expressions.

use serde_json::Value;

#[derive(Default)]
pub(super) struct Rules {
    text: String,
    count: usize,
}

impl Rules {
    /// Adds a rule under a new name, and returns that name.
    pub(super) fn add(&mut self, body: &str) -> String {
        self.count += 1;
        let name = format!("rule{}", self.count);
        self.define(&name, body);
        name
    }

    pub(super) fn define(&mut self, name: &str, body: &str) {
        self.text.push_str(&format!("{name}: {body}\n"));
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }
}

/// Lark quotes a string as JSON does.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

pub(super) fn one_of(mut options: Vec<String>) -> String {
    for option in &mut options {
        if option.is_empty() {
            *option = literal("");
        }
    }
    format!("({})", options.join(" | "))
}
