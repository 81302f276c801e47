//! Text to tokens and back.

use std::collections::HashSet;

use reflexd_step::{Scope, Token};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{Model, NormalizerWrapper, OffsetType, PreTokenizer};

use crate::files::TokenizerConfig;
use crate::memo::Memo;
use crate::shield::{self, Shield};
use crate::token_bytes::Spelling;
use crate::{PromptError, TokenText};

/// Ids index a table, so a file must not be able to make it arbitrarily large.
const MAX_VOCABULARY: usize = 1 << 24;

/// A text counts as at least a token for so many bytes. Only runs of one character ever come to fewer.
const MOST_BYTES_PER_TOKEN: usize = 16;

/// Tokenizing takes some hundred bytes of memory for each byte. A text of more bytes than this for each token of the
/// context hardly ever fits, so it is first counted a piece at a time.
const USUAL_BYTES_PER_TOKEN_AT_MOST: usize = 6;
const PIECE_BYTES: usize = 16 << 10;

/// More than a cut between two pieces can add.
const TOKENS_OF_A_CUT: usize = 32;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    bytes: Vec<Vec<u8>>,
    longest_token: usize,
    control: HashSet<Token>,
    shield: Shield,
    memo: Memo,
}

impl Tokenizer {
    pub(crate) fn parse(json: &str, config: &TokenizerConfig) -> tokenizers::Result<Self> {
        let mut inner: tokenizers::Tokenizer = json.parse()?;
        // Some files keep these from training, and a prompt must never be cut silently.
        inner.with_padding(None).with_truncation(None)?;
        let mut spelling = Spelling::of(&serde_json::to_value(inner.get_decoder())?);
        if let Some(scheme) = config.llama_prepend_scheme()
            && prepends_to_every_piece(&serde_json::to_value(inner.get_normalizer())?)
        {
            inner.with_normalizer(None::<NormalizerWrapper>)?;
            inner.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
            spelling = Spelling::Pieces {
                leading_space: scheme != PrependScheme::Never,
            };
        }
        // Some faults of a file show only when it is used.
        inner.encode_fast("a", true)?;

        let mut added = inner.get_added_tokens_decoder();
        let mut bytes = Vec::new();
        for (entry, id) in inner.get_vocab(true) {
            if id as usize >= MAX_VOCABULARY {
                return Err(format!("the token id {id} is too large").into());
            }
            bytes.resize(bytes.len().max(id as usize + 1), Vec::new());
            let is_verbatim = spelling == Spelling::ByteLevel && added.contains_key(&id);
            bytes[id as usize] = if is_verbatim {
                entry.into_bytes()
            } else {
                spelling.bytes(&entry)
            };
        }
        let memo = Memo::new(added.values())?;
        added.retain(|_, token| {
            token.special || config.named_tokens().any(|(_, text)| text == token.content)
        });
        Ok(Self {
            inner,
            spelling,
            memo,
            longest_token: bytes.iter().map(Vec::len).max().unwrap_or(0).max(1),
            bytes,
            control: added.keys().copied().map(Token).collect(),
            shield: Shield::new(added.values().map(|token| token.content.as_str()))?,
        })
    }

    pub(crate) fn find(&self, entry: &str) -> Option<Token> {
        self.inner.token_to_id(entry).map(Token)
    }

    pub fn control_token(&self, text: &str) -> Option<Token> {
        self.find(text).filter(|&token| self.is_control(token))
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.control.contains(&token)
    }

    /// A model may have more rows than its tokenizer has tokens. Those have no bytes.
    pub fn bytes(&self, token: Token) -> &[u8] {
        self.bytes.get(token.index()).map_or(&[], Vec::as_slice)
    }

    /// Control tokens included.
    pub fn decode(&self, tokens: &[Token]) -> String {
        let bytes: Vec<u8> = tokens
            .iter()
            .flat_map(|&token| self.bytes(token))
            .copied()
            .collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn text(&self, token: Token) -> TokenText {
        TokenText {
            token,
            bytes: self.bytes(token).to_vec(),
        }
    }

    /// What a token adds to a reply: nothing, if it is a control token.
    pub fn visible_bytes(&self, token: Token) -> &[u8] {
        if self.is_control(token) {
            &[]
        } else {
            self.bytes(token)
        }
    }

    /// Each token, with what it adds to a reply.
    pub fn entries(&self) -> impl Iterator<Item = (Token, &[u8])> {
        (0..self.bytes.len() as u32).map(|id| (Token(id), self.visible_bytes(Token(id))))
    }

    /// Whether a text's first token carries a space that is not part of the text.
    pub fn adds_leading_space(&self) -> bool {
        self.spelling
            == Spelling::Pieces {
                leading_space: true,
            }
    }

    /// Refuses so many bytes of text if they cannot fit, whatever they are.
    pub fn check_size(&self, bytes: usize, context: usize) -> Result<(), PromptError> {
        match bytes / self.longest_token.min(MOST_BYTES_PER_TOKEN) {
            at_least if at_least > context => Err(PromptError::TooLong { at_least }),
            _ => Ok(()),
        }
    }

    /// Refuses a text that is far too long, in time and memory that the context bounds.
    pub(crate) fn check_length(&self, text: &str, context: usize) -> Result<(), PromptError> {
        self.check_size(text.len(), context)?;
        if text.len()
            <= context
                .saturating_mul(USUAL_BYTES_PER_TOKEN_AT_MOST)
                .max(PIECE_BYTES)
        {
            return Ok(());
        }
        let mut at_least = 0;
        let mut rest = text;
        while !rest.is_empty() && at_least <= context {
            let (piece, after) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            at_least += self
                .encode_rendered(piece)?
                .len()
                .saturating_sub(TOKENS_OF_A_CUT);
            rest = after;
        }
        if at_least > context {
            Err(PromptError::TooLong { at_least })
        } else {
            Ok(())
        }
    }

    /// Control tokens in the text are taken as such.
    pub(crate) fn encode(
        &self,
        text: &str,
        with_opening_tokens: bool,
    ) -> Result<Vec<Token>, PromptError> {
        let encoding = self
            .inner
            .encode_fast(text, with_opening_tokens)
            .map_err(|error| PromptError::Tokenizer(error.to_string()))?;
        Ok(encoding.get_ids().iter().copied().map(Token).collect())
    }

    /// Marks users' text so that `encode_rendered` finds no control token in it.
    pub(crate) fn protect(&self, text: &str) -> String {
        self.shield.protect(text)
    }

    /// The same as `encode_rendered`, and faster for a text that has grown since it was last seen in this scope.
    pub(crate) fn encode_growing(
        &self,
        scope: Scope,
        text: &str,
    ) -> Result<Vec<Token>, PromptError> {
        self.memo
            .encode(scope, text, |piece| self.encode_rendered(piece))
    }

    /// Encodes a template's output as it is, but for the marks of `protect`.
    pub(crate) fn encode_rendered(&self, text: &str) -> Result<Vec<Token>, PromptError> {
        let encode = || {
            let mut pieces = self
                .inner
                .get_added_vocabulary()
                .extract_and_normalize(self.inner.get_normalizer(), text);
            if text.contains(shield::ESCAPE) {
                pieces.normalize(|piece| {
                    shield::UNDO
                        .into_iter()
                        .try_for_each(|(from, to)| piece.replace(from, to))
                })?;
            }
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        let encoding = encode().map_err(|error| PromptError::Tokenizer(error.to_string()))?;
        Ok(encoding.get_ids().iter().copied().map(Token).collect())
    }
}

/// Files from the time of Llama 2 put a space after every control token. `transformers` overrides that, and so do we.
fn prepends_to_every_piece(normalizer: &Value) -> bool {
    normalizer["normalizers"]
        .as_array()
        .is_some_and(|steps| steps.iter().any(|step| step["type"] == "Prepend"))
}
