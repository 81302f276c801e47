//! Follows a tool's grammar through a JSON string, on what its tokens mean once they are unescaped.

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use crate::grammar::vocabulary::Vocabulary;

/// The letter after a backslash, and the byte that the two stand for. No other escape is needed.
const ESCAPES: [(u8, u8); 5] = [
    (b'n', b'\n'),
    (b't', b'\t'),
    (b'r', b'\r'),
    (b'"', b'"'),
    (b'\\', b'\\'),
];

#[derive(Clone)]
pub(super) struct JsonString {
    matcher: Matcher,
    after_backslash: bool,
}

impl JsonString {
    pub(super) fn new(matcher: Matcher) -> Self {
        Self {
            matcher,
            after_backslash: false,
        }
    }

    /// Takes a token's bytes, and returns whether the text has ended.
    pub(super) fn accept(&mut self, vocabulary: &Vocabulary, bytes: &[u8]) -> Result<bool, String> {
        let token = unescape(bytes, self.after_backslash).ok_or("an escape is unknown")?;
        self.after_backslash = token.ending == Ending::Backslash;
        if !token.text.is_empty() {
            self.matcher
                .consume_tokens(&vocabulary.greedy_tokenize(&token.text))
                .map_err(|error| error.to_string())?;
        }
        Ok(token.ending == Ending::ClosingQuote)
    }

    /// The result is right only for the tokens that `reply_mask` allows.
    pub(super) fn allowed(
        &mut self,
        vocabulary: &Vocabulary,
        reply_mask: &SimpleVob,
    ) -> Result<SimpleVob, String> {
        let mut allowed = self
            .matcher
            .compute_mask_or_eos()
            .map_err(|error| error.to_string())?;
        let is_text_complete = allowed.is_allowed(vocabulary.end_id());

        // A token without escapes means what it says, so the mask is right for it. The few others
        // are tried one by one.
        let escape_letters: Vec<u32>;
        let to_try = if self.after_backslash {
            allowed.set_all(false);
            escape_letters = ESCAPES
                .iter()
                .flat_map(|&(letter, _)| vocabulary.greedy_tokenize(&[letter]))
                .collect();
            &escape_letters
        } else {
            &vocabulary.needing_escapes
        };
        for &id in to_try {
            if reply_mask.is_allowed(id) {
                let is_allowed = self.allows_token(vocabulary, id, is_text_complete);
                allowed.set(id as usize, is_allowed);
            }
        }
        Ok(allowed)
    }

    fn allows_token(&mut self, vocabulary: &Vocabulary, id: u32, is_text_complete: bool) -> bool {
        let bytes = &vocabulary.bytes[id as usize];
        let Some(Unescaped { text, ending }) = unescape(bytes, self.after_backslash) else {
            return false;
        };
        match ending {
            Ending::Text => self.allows_text(vocabulary, &text),
            Ending::Backslash => ESCAPES.iter().any(|&(_, byte)| {
                let completed = [text.as_slice(), &[byte]].concat();
                self.allows_text(vocabulary, &completed)
            }),
            Ending::ClosingQuote => is_text_complete && text.is_empty(),
        }
    }

    fn allows_text(&mut self, vocabulary: &Vocabulary, text: &[u8]) -> bool {
        if self.matcher.is_stopped() {
            return false;
        }
        let tokens = vocabulary.greedy_tokenize(text);
        self.matcher
            .validate_tokens(&tokens)
            .is_ok_and(|valid| valid == tokens.len())
    }
}

/// What a token adds to a JSON string.
struct Unescaped {
    text: Vec<u8>,
    ending: Ending,
}

#[derive(PartialEq, Eq)]
enum Ending {
    Text,
    /// The next token must complete an escape.
    Backslash,
    /// The string has ended, and the rest of the token is not part of it.
    ClosingQuote,
}

/// Gives `None` if the bytes hold an unknown escape.
fn unescape(bytes: &[u8], mut after_backslash: bool) -> Option<Unescaped> {
    let mut text = Vec::new();
    for &byte in bytes {
        if after_backslash {
            let &(_, escaped) = ESCAPES.iter().find(|&&(letter, _)| letter == byte)?;
            text.push(escaped);
            after_backslash = false;
        } else if byte == b'\\' {
            after_backslash = true;
        } else if byte == b'"' {
            let ending = Ending::ClosingQuote;
            return Some(Unescaped { text, ending });
        } else {
            text.push(byte);
        }
    }
    let ending = if after_backslash {
        Ending::Backslash
    } else {
        Ending::Text
    };
    Some(Unescaped { text, ending })
}
