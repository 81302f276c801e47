//! Holds a tool's text to the tool's own grammar.
//!
//! That cannot be part of the reply's grammar: in JSON the text is escaped, and elsewhere its last lexeme could swallow the
//! markup that ends it. So the reply's grammar takes any text, and the tool's runs beside it.

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::Vocabulary;
use crate::Tool;
use crate::dialect::{CallSyntax, GEMMA_QUOTE, XML_AFTER_KEY, XML_AFTER_VALUE, XML_PARAMETER};

/// The letter after a backslash, and what the two stand for. Other escapes are never needed.
const ESCAPES: [(u8, u8); 5] = [
    (b'n', b'\n'),
    (b't', b'\t'),
    (b'r', b'\r'),
    (b'"', b'"'),
    (b'\\', b'\\'),
];

#[derive(Clone)]
pub(super) struct ToolInput {
    /// The part of a call from the tool's name to the start of the text.
    lead: Vec<u8>,
    /// What ends the text, unless it is a JSON string.
    end_mark: Option<&'static str>,
    fresh: Matcher,
    /// The end of the reply so far, while no text is being written.
    tail: Vec<u8>,
    writing: Option<Writing>,
}

#[derive(Clone)]
enum Writing {
    Escaped(Escaped),
    Raw(Raw),
}

impl ToolInput {
    pub(super) fn new(syntax: CallSyntax, tool: &str, fresh: Matcher) -> Self {
        let (key, end_mark) = match syntax {
            CallSyntax::JsonInTags | CallSyntax::Llama3 => (["{\"", Tool::INPUT, "\": \""], None),
            CallSyntax::Xml => (
                [XML_PARAMETER, Tool::INPUT, XML_AFTER_KEY],
                Some(XML_AFTER_VALUE),
            ),
            CallSyntax::Gemma4 => ([Tool::INPUT, ":", GEMMA_QUOTE], Some(GEMMA_QUOTE)),
        };
        let lead = (syntax.markup().header(tool) + &key.concat()).into_bytes();
        Self {
            lead,
            end_mark,
            fresh,
            tail: Vec::new(),
            writing: None,
        }
    }

    pub(super) fn accept(&mut self, vocabulary: &Vocabulary, bytes: &[u8]) -> Result<(), String> {
        let is_over = match &mut self.writing {
            Some(Writing::Escaped(text)) => text.accept(vocabulary, bytes)?,
            Some(Writing::Raw(text)) => text.accept(vocabulary, bytes),
            None => {
                self.tail.extend_from_slice(bytes);
                self.tail
                    .drain(..self.tail.len().saturating_sub(self.lead.len()));
                self.writing = (self.tail == self.lead).then(|| self.start());
                false
            }
        };
        if is_over {
            (self.writing, self.tail) = (None, Vec::new());
        }
        Ok(())
    }

    fn start(&self) -> Writing {
        let matcher = self.fresh.deep_clone();
        match self.end_mark {
            None => Writing::Escaped(Escaped {
                matcher,
                after_backslash: false,
            }),
            Some(mark) => Writing::Raw(Raw {
                matcher: Some(matcher),
                mark: mark.as_bytes(),
                marked: 0,
                tail: Vec::new(),
            }),
        }
    }

    /// Takes out of `mask` what would break the text's grammar.
    pub(super) fn narrow(
        &mut self,
        vocabulary: &Vocabulary,
        mask: &mut SimpleVob,
    ) -> Result<(), String> {
        match &mut self.writing {
            Some(Writing::Escaped(text)) => mask.and(&text.allowed(vocabulary, mask)?),
            Some(Writing::Raw(text)) => mask.and(&text.allowed(vocabulary)?),
            None => {
                if let Some(begun) = (1..self.lead.len())
                    .rev()
                    .find(|&len| self.tail.ends_with(&self.lead[..len]))
                {
                    vocabulary.ban_overshoot(&self.lead[begun..], mask);
                }
            }
        }
        Ok(())
    }
}

/// The start of the end mark may also be text, so both readings are followed.
#[derive(Clone)]
struct Raw {
    /// `None` once the last bytes can only be the mark.
    matcher: Option<Matcher>,
    mark: &'static [u8],
    /// How much of the mark has followed a complete text.
    marked: usize,
    /// The last bytes. The reply's grammar ends the text at the first mark, complete or not.
    tail: Vec<u8>,
}

impl Raw {
    /// Says if the text is over.
    fn accept(&mut self, vocabulary: &Vocabulary, bytes: &[u8]) -> bool {
        bytes.iter().any(|&byte| {
            let is_complete = self
                .matcher
                .as_mut()
                .is_some_and(|matcher| matcher.is_accepting().unwrap_or(false));
            let goes_on = self.marked > 0 && self.mark.get(self.marked) == Some(&byte);
            self.marked = if goes_on {
                self.marked + 1
            } else {
                usize::from(is_complete && self.mark[0] == byte)
            };
            self.matcher.take_if(|matcher| {
                matcher.is_stopped() || matcher.consume_tokens(&vocabulary.spell(&[byte])).is_err()
            });
            self.tail.push(byte);
            self.tail
                .drain(..self.tail.len().saturating_sub(self.mark.len()));
            self.tail == self.mark
        })
    }

    fn allowed(&mut self, vocabulary: &Vocabulary) -> Result<SimpleVob, String> {
        let mut allowed = match &mut self.matcher {
            Some(matcher) => matcher
                .compute_mask_or_eos()
                .map_err(|error| error.to_string())?,
            None => SimpleVob::alloc(vocabulary.bytes.len()),
        };
        let starts = [
            allowed.is_allowed(vocabulary.end()).then_some(0),
            Some(self.marked).filter(|&marked| marked > 0),
        ];
        for start in starts.into_iter().flatten() {
            let pieces =
                (start + 1..=self.mark.len()).map(|end| vocabulary.spell(&self.mark[start..end]));
            pieces
                .filter(|tokens| tokens.len() == 1)
                .for_each(|tokens| allowed.allow_token(tokens[0]));
        }
        Ok(allowed)
    }
}

#[derive(Clone)]
struct Escaped {
    matcher: Matcher,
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
            b'"' => {
                return Some(Unescaped {
                    text,
                    ends_in_backslash: false,
                    closes: true,
                });
            }
            _ => text.push(byte),
        }
    }
    Some(Unescaped {
        text,
        ends_in_backslash: after_backslash,
        closes: false,
    })
}

impl Vocabulary {
    fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        self.factory.tok_env().tok_trie().greedy_tokenize(bytes)
    }
}

impl Escaped {
    /// Says if the text is over.
    fn accept(&mut self, vocabulary: &Vocabulary, bytes: &[u8]) -> Result<bool, String> {
        let token = unescape(bytes, self.after_backslash).ok_or("an escape is unknown")?;
        self.after_backslash = token.ends_in_backslash;
        if !token.text.is_empty() {
            self.matcher
                .consume_tokens(&vocabulary.spell(&token.text))
                .map_err(|error| error.to_string())?;
        }
        Ok(token.closes)
    }

    /// It is right only for the tokens in `mask`.
    fn allowed(&mut self, vocabulary: &Vocabulary, mask: &SimpleVob) -> Result<SimpleVob, String> {
        let matcher = &mut self.matcher;
        let mut allowed = matcher
            .compute_mask_or_eos()
            .map_err(|error| error.to_string())?;
        let (is_complete, is_over) = (allowed.is_allowed(vocabulary.end()), matcher.is_stopped());
        let mut fits = |text: &[u8]| {
            let tokens = vocabulary.spell(text);
            !is_over
                && matcher
                    .validate_tokens(&tokens)
                    .is_ok_and(|valid| valid == tokens.len())
        };
        // Plain tokens mean what they say, so the mask is right for them. The few others are tried one by one.
        let doubtful = if self.after_backslash {
            allowed.set_all(false);
            &ESCAPES
                .iter()
                .flat_map(|(letter, _)| vocabulary.spell(&[*letter]))
                .collect()
        } else {
            &vocabulary.needing_escapes
        };
        for &id in doubtful.iter().filter(|&&id| mask.is_allowed(id)) {
            let is_allowed = unescape(&vocabulary.bytes[id as usize], self.after_backslash)
                .is_some_and(|token| match token {
                    Unescaped {
                        closes: true, text, ..
                    } => is_complete && text.is_empty(),
                    Unescaped {
                        ends_in_backslash: true,
                        text,
                        ..
                    } => ESCAPES
                        .iter()
                        .any(|(_, next)| fits(&[&text[..], &[*next]].concat())),
                    Unescaped { text, .. } => fits(&text),
                });
            allowed.set(id as usize, is_allowed);
        }
        Ok(allowed)
    }
}
