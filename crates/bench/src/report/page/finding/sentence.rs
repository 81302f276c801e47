//! A sentence in the making, with and without its asides.

use crate::report::page::runs::Run;

pub(super) struct Sentence {
    pub(super) full: String,
    pub(super) brief: String,
    subject: String,
}

impl Sentence {
    pub(super) fn new(opening: &str) -> Self {
        Self {
            full: opening.into(),
            brief: opening.into(),
            subject: String::new(),
        }
    }

    pub(super) fn say(&mut self, text: &str) {
        self.full += text;
        self.brief += text;
    }

    /// Leaves the subject out if the clause before had the same one.
    pub(super) fn clause(&mut self, subject: String, predicate: &str) {
        if subject != self.subject {
            self.say(&format!("{subject} "));
        }
        self.say(predicate);
        self.subject = subject;
    }

    /// Adds the figures behind a claim, in brackets.
    pub(super) fn aside(&mut self, text: &str) {
        self.full += &format!(" ({text})");
    }
}

/// Adds the capital and the full stop. A sentence opens with our own words, never with a name.
pub(super) fn finished(text: &str) -> String {
    let mut characters = text.chars();
    let first: String = characters.by_ref().take(1).collect();
    format!("{}{}.", first.to_uppercase(), characters.as_str())
}

/// A run's name can be any words, so quotes set it off from the sentence.
pub(super) fn quoted(run: &Run<'_>) -> String {
    format!("“{}”", run.name)
}
