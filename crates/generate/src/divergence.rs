//! Describes the place at which a prompt diverges from an earlier one.

use std::char::REPLACEMENT_CHARACTER;

use reflexd_chat::{ChatProcessor, Divergence, Prompt};
use reflexd_step::Token;

const QUOTED_TOKENS: usize = 24;
const QUOTED_CHARACTERS: usize = 48;

/// A prompt with its tokens, and what is needed to turn those back into text and messages.
pub(crate) struct TokenizedPrompt<'a> {
    pub(crate) prompt: &'a Prompt,
    pub(crate) tokens: &'a [Token],
    pub(crate) processor: &'a ChatProcessor,
    pub(crate) end_tokens: &'a [Token],
}

impl TokenizedPrompt<'_> {
    /// `position` is that of the first token in which the prompt differs from `earlier`.
    pub(crate) fn divergence(&self, earlier: &[Token], position: usize) -> Divergence {
        // The two may diverge in the middle of a character, whose first bytes go with what follows.
        let mut before = self.bytes(&self.tokens[position.saturating_sub(QUOTED_TOKENS)..position]);
        let partial_bytes = before
            .utf8_chunks()
            .last()
            .map_or(0, |last| last.invalid().len());
        let partial = before.split_off(before.len() - partial_bytes);
        let cached = self.quote_start(&partial, &earlier[position..]);
        let sent = self.quote_start(&partial, &self.tokens[position..]);

        let place = match self.prompt {
            Prompt::Chat(conversation) => {
                self.processor
                    .locate(conversation, &self.tokens[..position], self.end_tokens)
            }
            Prompt::Text(_) | Prompt::Tokens(_) | Prompt::Infill(_) => None,
        };
        Divergence {
            token: position,
            place,
            before: quote_end(&before),
            is_only_in_tokens: is_same_text(&cached, &sent) || is_same_text(&sent, &cached),
            sent,
        }
    }

    fn bytes(&self, tokens: &[Token]) -> Vec<u8> {
        let tokenizer = self.processor.tokenizer();
        tokens
            .iter()
            .flat_map(|&token| tokenizer.bytes(token))
            .copied()
            .collect()
    }

    /// Returns the first characters of `partial` followed by `tokens`.
    fn quote_start(&self, partial: &[u8], tokens: &[Token]) -> String {
        let mut bytes = partial.to_vec();
        bytes.extend(self.bytes(&tokens[..tokens.len().min(QUOTED_TOKENS)]));
        let text = String::from_utf8_lossy(&bytes);
        let whole_characters = text.trim_end_matches(REPLACEMENT_CHARACTER);
        whole_characters.chars().take(QUOTED_CHARACTERS).collect()
    }
}

fn quote_end(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let whole_characters = text.trim_start_matches(REPLACEMENT_CHARACTER);
    let excess = whole_characters
        .chars()
        .count()
        .saturating_sub(QUOTED_CHARACTERS);
    whole_characters.chars().skip(excess).collect()
}

/// Whether two quotes agree for long enough to say that one text was tokenized in two ways.
fn is_same_text(short: &str, long: &str) -> bool {
    short.chars().count() > QUOTED_TOKENS / 2 && long.starts_with(short)
}
