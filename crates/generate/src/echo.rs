//! The prompt as `echo` repeats it, and where each of its tokens starts.

use reflexd_chat::{Prompt, Tokenizer};

#[derive(Default)]
pub(crate) struct Echo {
    text: String,
    characters: usize,
    /// How much of the text the tokens so far account for.
    passed_bytes: usize,
    passed_characters: usize,
}

impl Echo {
    pub(crate) fn new(prompt: &Prompt, tokenizer: &Tokenizer) -> Self {
        let text = match prompt {
            Prompt::Text(text) => text.clone(),
            Prompt::Tokens(tokens) => tokenizer.decode(tokens),
            Prompt::Chat(_) | Prompt::Infill(_) => String::new(),
        };
        Self {
            characters: text.chars().count(),
            text,
            ..Self::default()
        }
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn characters(&self) -> usize {
        self.characters
    }

    /// Passes the next token and returns its offset in characters. A token that the tokenizer
    /// added to the text takes no room.
    pub(crate) fn advance(&mut self, token: &[u8]) -> usize {
        let offset = self.passed_characters;
        let rest = &self.text.as_bytes()[self.passed_bytes..];
        let spellings = [
            token,
            token.strip_prefix(b" ").unwrap_or(token),
            "\u{fffd}".as_bytes(),
        ];
        let passed = spellings
            .into_iter()
            .find(|spelling| rest.starts_with(spelling))
            .unwrap_or_default();

        let ends = self.passed_bytes + 1..=self.passed_bytes + passed.len();
        self.passed_characters += ends.filter(|&end| self.text.is_char_boundary(end)).count();
        self.passed_bytes += passed.len();
        offset
    }
}
