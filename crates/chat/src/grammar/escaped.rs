//! Holds a tool's text to its own grammar where the model writes that text as a JSON string.
//!
//! The grammar describes the text and not its escaped form, so it cannot be part of the reply's grammar. It runs beside
//! that one instead, on what the tokens mean once unescaped.

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::Vocabulary;
use crate::Tool;
use crate::dialect::CallSyntax;

/// The letter after a backslash, and what the two stand for. Other escapes are never needed.
const ESCAPES: [(u8, u8); 5] = [(b'n', b'\n'), (b't', b'\t'), (b'r', b'\r'), (b'"', b'"'), (b'\\', b'\\')];

#[derive(Clone)]
pub(super) struct EscapedInput {
    /// The part of a call from the tool's name to the text's opening quote.
    lead: Vec<u8>,
    fresh: Matcher,
    /// The end of the reply so far, while no text is being written.
    tail: Vec<u8>,
    writing: Option<Matcher>,
    after_backslash: bool,
}

/// What a token adds to a JSON string.
struct Unescaped {
    text: Vec<u8>,
    ends_in_backslash: bool,
    closes: bool,
}

fn unescape(bytes: &[u8], mut after_backslash: bool) -> Option<Unescaped> {
    let mut text = Vec::new();
    for &byte in bytes {
        match byte {
            _ if std::mem::take(&mut after_backslash) => {
                text.push(ESCAPES.iter().find(|(letter, _)| *letter == byte)?.1)
            }
            b'\\' => after_backslash = true,
            b'"' => return Some(Unescaped { text, ends_in_backslash: false, closes: true }),
            _ => text.push(byte),
        }
    }
    Some(Unescaped { text, ends_in_backslash: after_backslash, closes: false })
}

impl Vocabulary {
    fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        self.factory.tok_env().tok_trie().greedy_tokenize(bytes)
    }
}

impl EscapedInput {
    pub(super) fn new(syntax: CallSyntax, tool: &str, fresh: Matcher) -> Self {
        let lead = format!("{}{{\"{}\": \"", syntax.markup().header(tool), Tool::INPUT).into_bytes();
        Self { lead, fresh, tail: Vec::new(), writing: None, after_backslash: false }
    }

    pub(super) fn accept(&mut self, vocabulary: &Vocabulary, bytes: &[u8]) -> Result<(), String> {
        let Some(matcher) = &mut self.writing else {
            self.tail.extend_from_slice(bytes);
            self.tail.drain(..self.tail.len().saturating_sub(self.lead.len()));
            self.writing = (self.tail == self.lead).then(|| self.fresh.deep_clone());
            return Ok(());
        };
        let token = unescape(bytes, self.after_backslash).ok_or("an escape is unknown")?;
        self.after_backslash = token.ends_in_backslash;
        if token.closes {
            (self.writing, self.tail) = (None, Vec::new());
        } else if !token.text.is_empty() {
            matcher.consume_tokens(&vocabulary.spell(&token.text)).map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// Takes out of `mask` what would break the text's grammar.
    pub(super) fn narrow(&mut self, vocabulary: &Vocabulary, mask: &mut SimpleVob) -> Result<(), String> {
        let Some(matcher) = &mut self.writing else {
            if let Some(begun) = (1..self.lead.len()).rev().find(|&len| self.tail.ends_with(&self.lead[..len])) {
                vocabulary.ban_overshoot(&self.lead[begun..], mask);
            }
            return Ok(());
        };
        let mut allowed = matcher.compute_mask_or_eos().map_err(|error| error.to_string())?;
        let (is_complete, is_over) = (allowed.is_allowed(vocabulary.end()), matcher.is_stopped());
        let mut fits = |text: &[u8]| {
            let tokens = vocabulary.spell(text);
            !is_over && matcher.validate_tokens(&tokens).is_ok_and(|valid| valid == tokens.len())
        };
        // Plain tokens mean what they say, so the mask is right for them. The few others are tried one by one.
        let doubtful = if self.after_backslash {
            allowed.set_all(false);
            &ESCAPES.iter().flat_map(|(letter, _)| vocabulary.spell(&[*letter])).collect()
        } else {
            &vocabulary.needing_escapes
        };
        for &id in doubtful.iter().filter(|&&id| mask.is_allowed(id)) {
            let is_allowed =
                unescape(&vocabulary.bytes[id as usize], self.after_backslash).is_some_and(|token| match token {
                    Unescaped { closes: true, text, .. } => is_complete && text.is_empty(),
                    Unescaped { ends_in_backslash: true, text, .. } => {
                        ESCAPES.iter().any(|(_, next)| fits(&[&text[..], &[*next]].concat()))
                    }
                    Unescaped { text, .. } => fits(&text),
                });
            allowed.set(id as usize, is_allowed);
        }
        mask.and(&allowed);
        Ok(())
    }
}
