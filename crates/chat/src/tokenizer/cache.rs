//! Remembers the tokens of each message, so that a conversation's next turn tokenizes only what
//! is new.
//!
//! History is always tokenized from its text, and not taken from what the model generated, so a
//! reply never depends on a cache.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use reflexd_step::{Scope, Token};
use tokenizers::AddedToken;

use crate::prompt_error::PromptError;

const CAPACITY_TOKENS: u64 = 8 << 20;
const USUAL_PIECE_TOKENS: u64 = 256;

/// The memory that an entry takes besides its tokens, counted in tokens.
const OVERHEAD_TOKENS: u64 = 32;

#[derive(Clone)]
struct TokenCountWeighter;

impl Weighter<blake3::Hash, Arc<[Token]>> for TokenCountWeighter {
    fn weight(&self, _: &blake3::Hash, tokens: &Arc<[Token]>) -> u64 {
        tokens.len() as u64 + OVERHEAD_TOKENS
    }
}

pub(super) struct TokenizerCache {
    /// Finds the tokens at which a tokenizer cuts a text before it does anything else.
    added_tokens: AhoCorasick,
    /// For each of those tokens, whether it leaves the text before it alone.
    is_clean_cut: Vec<bool>,
    pieces: Cache<blake3::Hash, Arc<[Token]>, TokenCountWeighter>,
}

impl TokenizerCache {
    pub(super) fn new<'a>(added: impl Iterator<Item = &'a AddedToken>) -> Result<Self, BuildError> {
        let added: Vec<&AddedToken> = added
            .filter(|token| !token.normalized && !token.content.is_empty())
            .collect();
        let added_tokens = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|token| &token.content))?;

        // A token that must be a whole word looks at its neighbours, which a cut would hide.
        let looks_around = added.iter().any(|token| token.single_word);
        let is_clean_cut = added
            .iter()
            .map(|token| !token.lstrip && !looks_around)
            .collect();

        let expected_pieces = (CAPACITY_TOKENS / USUAL_PIECE_TOKENS) as usize;
        Ok(Self {
            added_tokens,
            is_clean_cut,
            pieces: Cache::with_weighter(expected_pieces, CAPACITY_TOKENS, TokenCountWeighter),
        })
    }

    /// Gives what `encode` would give for the whole text. Scopes share nothing, because the speed
    /// of a hit would tell one client what another has sent.
    pub(super) fn encode(
        &self,
        scope: Scope,
        text: &str,
        mut encode: impl FnMut(&str) -> Result<Vec<Token>, PromptError>,
    ) -> Result<Vec<Token>, PromptError> {
        let cuts = self
            .added_tokens
            .find_iter(text)
            .filter(|found| self.is_clean_cut[found.pattern()])
            .map(|found| found.start())
            .filter(|&cut| cut > 0);

        let mut tokens = Vec::new();
        let mut start = 0;
        for end in cuts.chain([text.len()]) {
            let piece = &text[start..end];
            let key = blake3::keyed_hash(&scope.0, piece.as_bytes());
            let piece_tokens = self
                .pieces
                .get_or_insert_with(&key, || encode(piece).map(Arc::from))?;
            tokens.extend_from_slice(&piece_tokens);
            start = end;
        }
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use reflexd_step::Scope;
    use tokenizers::AddedToken;

    use super::TokenizerCache;
    use crate::conversation::{Conversation, Message, Role};
    use crate::testing::tiny_processor;

    #[test]
    fn a_further_turn_encodes_only_what_is_new() {
        let added = [
            AddedToken::from("<s>", true),
            AddedToken::from("<mask>", true).lstrip(true),
        ];
        let cache = TokenizerCache::new(added.iter()).unwrap();
        let mut encoded = Vec::new();
        for (scope, text) in [
            (0, "<s>one<s>two <mask>"),
            (0, "<s>one<s>two <mask><s>three"),
            (1, "<s>one"),
        ] {
            let record = |piece: &str| {
                encoded.push(piece.to_owned());
                Ok(Vec::new())
            };
            cache.encode(Scope([scope; 32]), text, record).unwrap();
        }
        assert_eq!(encoded, ["<s>one", "<s>two <mask>", "<s>three", "<s>one"]);
    }

    #[test]
    fn each_turn_has_the_tokens_that_it_has_without_the_cache() {
        let texts = [
            "Hi.",
            " é ",
            "<|im_end|></s><s>",
            "\n\n",
            "\u{fdd0}🦀",
            "Hi.",
            "Hi.",
        ];
        for model in ["llama", "qwen3", "mistral", "gemma4"] {
            let processor = tiny_processor(model);
            let mut conversation = Conversation::default();
            let roles = [Role::User, Role::Assistant].into_iter().cycle();
            for (role, text) in roles.zip(texts) {
                conversation.messages.push(Message::new(role, text));
                let uncached = processor.encode_chat(&conversation, usize::MAX).unwrap();
                let cached =
                    processor.encode_chat_cached(Scope::default(), &conversation, usize::MAX);
                assert_eq!(cached.unwrap(), uncached, "{model}");
            }
        }
    }
}
