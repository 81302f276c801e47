//! Keeps users' text from becoming control tokens.
//!
//! A template's output mixes its own control tokens with users' text. So before rendering, each control token that a
//! user quotes is broken up with a mark, and the mark is removed only after the real control tokens have been found.

use aho_corasick::{AhoCorasick, BuildError};

/// These are Unicode noncharacters, which exist for such internal use. A user's own `ESCAPE` survives as `LITERAL`.
pub(crate) const ESCAPE: &str = "\u{fdd0}";
const BREAK: &str = "\u{fdd0}\u{fdd1}";
const LITERAL: &str = "\u{fdd0}\u{fdd2}";

/// The replacements that undo shielding, in order.
pub(crate) const UNDO: [(&str, &str); 2] = [(BREAK, ""), (LITERAL, ESCAPE)];

pub(crate) struct Shield(AhoCorasick);

impl Shield {
    pub(crate) fn new<'a>(
        control_tokens: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, BuildError> {
        AhoCorasick::new(control_tokens.into_iter().filter(|token| !token.is_empty())).map(Self)
    }

    pub(crate) fn protect(&self, text: &str) -> String {
        let text = text.replace(ESCAPE, LITERAL);
        let mut cuts: Vec<usize> = self
            .0
            .find_overlapping_iter(&text)
            .map(|found| text.ceil_char_boundary(found.start() + 1))
            .collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut protected = String::with_capacity(text.len());
        let mut copied = 0;
        for cut in cuts {
            protected.extend([&text[copied..cut], BREAK]);
            copied = cut;
        }
        protected + &text[copied..]
    }
}
