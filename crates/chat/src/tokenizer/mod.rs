//! Turns text into tokens and back, and refuses text that is too long to be worth tokenizing.

mod cache;
mod decoder;
mod tekken;

use std::collections::HashSet;

use reflexd_step::{Scope, Token};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{Encoding, Model, NormalizedString, NormalizerWrapper, OffsetType, PreTokenizer};

use self::cache::TokenizerCache;
use self::decoder::Decoder;
use crate::escape::{ESCAPE, Escaper, UNESCAPE};
use crate::event::TokenText;
use crate::files::TokenizerConfig;
use crate::prompt_error::PromptError;

/// Ids index a table, so a file must not be able to make it arbitrarily large.
const MAX_VOCABULARY: usize = 1 << 24;

/// A text is taken to have at least one token for this many bytes. Only runs of one character ever
/// have fewer.
const MAX_BYTES_PER_TOKEN: usize = 16;

/// Tokenizing takes some hundred bytes of memory for each byte. A text with more bytes than this
/// for each token of the context hardly ever fits, so it is first counted one chunk at a time.
const MAX_USUAL_BYTES_PER_TOKEN: usize = 6;
const CHUNK_BYTES: usize = 16 << 10;

/// Cutting a text between two chunks adds fewer tokens than this.
const MAX_TOKENS_PER_CUT: usize = 32;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    decoder: Decoder,
    /// The bytes of each token, by its id.
    token_bytes: Vec<Vec<u8>>,
    longest_token_bytes: usize,
    control_tokens: HashSet<Token>,
    escaper: Escaper,
    cache: TokenizerCache,
}

impl Tokenizer {
    pub(crate) fn parse(json: &str, config: &TokenizerConfig) -> tokenizers::Result<Self> {
        let mut inner: tokenizers::Tokenizer = json.parse()?;
        // Some files keep these from training, and a prompt must never be cut silently.
        inner.with_padding(None).with_truncation(None)?;

        let mut decoder = Decoder::from_json(&serde_json::to_value(inner.get_decoder())?);
        // Files from the time of Llama 2 put a space after every control token. `transformers`
        // overrides that, and so do we.
        if let Some(scheme) = config.llama_prepend_scheme()
            && has_prepend_step(&serde_json::to_value(inner.get_normalizer())?)
        {
            inner.with_normalizer(None::<NormalizerWrapper>)?;
            inner.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
            decoder = Decoder::SentencePiece {
                leading_space: scheme != PrependScheme::Never,
            };
        }
        let is_tekken = tekken::is_tekken(&inner, decoder);
        if is_tekken {
            tekken::restore_pattern(&mut inner)?;
        }
        // Some faults of a file show only when it is used.
        inner.encode_fast("a", true)?;

        let token_bytes = decode_vocabulary(&inner, decoder)?;
        let longest_token_bytes = token_bytes.iter().map(Vec::len).max().unwrap_or(0).max(1);

        let added_tokens = inner.get_added_tokens_decoder();
        let cache = TokenizerCache::new(added_tokens.values())?;
        let mut control_tokens = HashSet::new();
        let mut control_texts = Vec::new();
        for (&id, token) in &added_tokens {
            let is_named = config.named_tokens().any(|(_, text)| text == token.content);
            if token.special || is_named || (is_tekken && tekken::is_control(&token.content)) {
                control_tokens.insert(Token(id));
                control_texts.push(token.content.as_str());
            }
        }

        Ok(Self {
            inner,
            decoder,
            token_bytes,
            longest_token_bytes,
            control_tokens,
            escaper: Escaper::new(control_texts)?,
            cache,
        })
    }

    pub(crate) fn find(&self, entry: &str) -> Option<Token> {
        self.inner.token_to_id(entry).map(Token)
    }

    pub fn control_token(&self, text: &str) -> Option<Token> {
        self.find(text).filter(|&token| self.is_control(token))
    }

    pub fn is_control(&self, token: Token) -> bool {
        self.control_tokens.contains(&token)
    }

    /// A model may have more rows than its tokenizer has tokens. Those rows have no bytes.
    pub fn bytes(&self, token: Token) -> &[u8] {
        self.token_bytes
            .get(token.index())
            .map_or(&[], Vec::as_slice)
    }

    /// The text of the tokens, with that of the control tokens among them.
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

    /// The bytes that a token adds to a reply. A control token adds none.
    pub fn visible_bytes(&self, token: Token) -> &[u8] {
        if self.is_control(token) {
            &[]
        } else {
            self.bytes(token)
        }
    }

    /// Each token, with the bytes that it adds to a reply.
    pub fn entries(&self) -> impl Iterator<Item = (Token, &[u8])> {
        (0..self.token_bytes.len() as u32)
            .map(Token)
            .map(|token| (token, self.visible_bytes(token)))
    }

    /// Whether a text's first token carries a space that is not part of the text.
    pub fn adds_leading_space(&self) -> bool {
        match self.decoder {
            Decoder::SentencePiece { leading_space } => leading_space,
            Decoder::ByteLevel | Decoder::Plain => false,
        }
    }

    /// Refuses a text by its size alone, if no text of that size could fit in `context` tokens.
    pub fn check_size(&self, bytes: usize, context: usize) -> Result<(), PromptError> {
        let at_least = bytes / self.longest_token_bytes.min(MAX_BYTES_PER_TOKEN);
        if at_least > context {
            return Err(PromptError::TooLong { at_least });
        }
        Ok(())
    }

    /// Refuses a text that is far too long, in time and memory that the context bounds.
    pub(crate) fn check_length(&self, text: &str, context: usize) -> Result<(), PromptError> {
        self.check_size(text.len(), context)?;
        let usual_bytes = context.saturating_mul(MAX_USUAL_BYTES_PER_TOKEN);
        if text.len() <= usual_bytes.max(CHUNK_BYTES) {
            return Ok(());
        }

        let mut at_least = 0;
        let mut rest = text;
        while !rest.is_empty() {
            let (chunk, after) = rest.split_at(rest.floor_char_boundary(CHUNK_BYTES));
            let chunk_tokens = self.encode_rendered(chunk)?.len();
            at_least += chunk_tokens.saturating_sub(MAX_TOKENS_PER_CUT);
            if at_least > context {
                return Err(PromptError::TooLong { at_least });
            }
            rest = after;
        }
        Ok(())
    }

    /// Control tokens in the text are taken as such. `add_special_tokens` adds those that the
    /// tokenizer puts around any text, such as BOS.
    pub(crate) fn encode(
        &self,
        text: &str,
        add_special_tokens: bool,
    ) -> Result<Vec<Token>, PromptError> {
        into_tokens(self.inner.encode_fast(text, add_special_tokens))
    }

    /// The token that the tokenizer puts before any text, such as BOS.
    pub(crate) fn opening_token(&self) -> Result<Option<Token>, PromptError> {
        let framed = self.encode("a", true)?.first().copied();
        let bare = self.encode("a", false)?.first().copied();
        Ok(framed.filter(|_| framed != bare))
    }

    /// Marks users' text so that `encode_rendered` finds no control token in it.
    pub(crate) fn escape(&self, text: &str) -> String {
        self.escaper.escape(text)
    }

    /// Gives the same tokens as `encode_rendered`, and is faster for a text that has grown since it
    /// was last seen in this scope.
    pub(crate) fn encode_cached(
        &self,
        scope: Scope,
        text: &str,
    ) -> Result<Vec<Token>, PromptError> {
        self.cache
            .encode(scope, text, |piece| self.encode_rendered(piece))
    }

    /// Encodes a template's output. Nothing is added to it, and the marks of `escape` are removed.
    pub(crate) fn encode_rendered(&self, text: &str) -> Result<Vec<Token>, PromptError> {
        into_tokens(self.run_pipeline(text))
    }

    /// Runs the stages of `tokenizers` by hand, because the marks must be removed between two of
    /// them: after the control tokens have been found, and before the rest is split into words.
    fn run_pipeline(&self, text: &str) -> tokenizers::Result<Encoding> {
        let mut pieces = self
            .inner
            .get_added_vocabulary()
            .extract_and_normalize(self.inner.get_normalizer(), text);
        if text.contains(ESCAPE) {
            pieces.normalize(unescape)?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
        pieces.into_encoding(None, 0, OffsetType::None)
    }
}

fn unescape(piece: &mut NormalizedString) -> tokenizers::Result<()> {
    for (mark, text) in UNESCAPE {
        piece.replace(mark, text)?;
    }
    Ok(())
}

fn into_tokens(encoding: tokenizers::Result<Encoding>) -> Result<Vec<Token>, PromptError> {
    let encoding = encoding.map_err(|error| PromptError::Tokenizer(error.to_string()))?;
    Ok(encoding.get_ids().iter().copied().map(Token).collect())
}

/// Gives the bytes of each token, by its id.
fn decode_vocabulary(
    tokenizer: &tokenizers::Tokenizer,
    decoder: Decoder,
) -> tokenizers::Result<Vec<Vec<u8>>> {
    let added_tokens = tokenizer.get_added_tokens_decoder();
    let mut token_bytes = Vec::new();
    for (entry, id) in tokenizer.get_vocab(true) {
        let index = id as usize;
        if index >= MAX_VOCABULARY {
            return Err(format!("the token id {id} is too large").into());
        }
        if index >= token_bytes.len() {
            token_bytes.resize(index + 1, Vec::new());
        }
        let is_verbatim = decoder == Decoder::ByteLevel && added_tokens.contains_key(&id);
        token_bytes[index] = if is_verbatim {
            entry.into_bytes()
        } else {
            decoder.bytes(&entry)
        };
    }
    Ok(token_bytes)
}

fn has_prepend_step(normalizer: &Value) -> bool {
    normalizer["normalizers"]
        .as_array()
        .is_some_and(|steps| steps.iter().any(|step| step["type"] == "Prepend"))
}
