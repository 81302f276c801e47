//! Remembers the tokens of each message, so that a conversation's next turn tokenizes only what is new.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, BuildError, MatchKind};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use reflexd_step::{Scope, Token};
use tokenizers::AddedToken;

use crate::PromptError;

const CAPACITY_TOKENS: u64 = 8 << 20;
const USUAL_PIECE_TOKENS: u64 = 256;

/// What an entry takes besides its tokens.
const OVERHEAD_TOKENS: u64 = 32;

#[derive(Clone)]
struct ByTokens;

impl Weighter<blake3::Hash, Arc<[Token]>> for ByTokens {
    fn weight(&self, _: &blake3::Hash, tokens: &Arc<[Token]>) -> u64 {
        tokens.len() as u64 + OVERHEAD_TOKENS
    }
}

pub(crate) struct Memo {
    /// The tokens that a tokenizer cuts a text at before it does anything else.
    added: AhoCorasick,
    /// For each, whether it leaves the text before it alone.
    is_clean_cut: Vec<bool>,
    pieces: Cache<blake3::Hash, Arc<[Token]>, ByTokens>,
}

impl Memo {
    pub(crate) fn new<'a>(added: impl Iterator<Item = &'a AddedToken>) -> Result<Self, BuildError> {
        let added: Vec<&AddedToken> = added
            .filter(|token| !token.normalized && !token.content.is_empty())
            .collect();
        let looks_around = added.iter().any(|token| token.single_word);
        let patterns = added.iter().map(|token| &token.content);
        Ok(Self {
            added: AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(patterns)?,
            is_clean_cut: added
                .iter()
                .map(|token| !token.lstrip && !looks_around)
                .collect(),
            pieces: Cache::with_weighter(
                (CAPACITY_TOKENS / USUAL_PIECE_TOKENS) as usize,
                CAPACITY_TOKENS,
                ByTokens,
            ),
        })
    }

    /// Gives what `encode` would for the whole text. Scopes share nothing, since a hit can be told by its speed.
    pub(crate) fn encode(
        &self,
        scope: Scope,
        text: &str,
        mut encode: impl FnMut(&str) -> Result<Vec<Token>, PromptError>,
    ) -> Result<Vec<Token>, PromptError> {
        let cuts = self
            .added
            .find_iter(text)
            .filter(|found| self.is_clean_cut[found.pattern()]);
        let (mut tokens, mut start) = (Vec::new(), 0);
        for end in cuts
            .map(|found| found.start())
            .filter(|&cut| cut > 0)
            .chain([text.len()])
        {
            let piece = &text[std::mem::replace(&mut start, end)..end];
            let key = blake3::keyed_hash(&scope.0, piece.as_bytes());
            tokens.extend_from_slice(
                &self
                    .pieces
                    .get_or_insert_with(&key, || encode(piece).map(Arc::from))?,
            );
        }
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use reflexd_step::Scope;
    use tokenizers::AddedToken;

    use super::Memo;
    use crate::{Conversation, Message, Prompter, Role};

    #[test]
    fn a_further_turn_encodes_only_what_is_new() {
        let added = [
            AddedToken::from("<s>", true),
            AddedToken::from("<mask>", true).lstrip(true),
        ];
        let (memo, mut encoded) = (Memo::new(added.iter()).unwrap(), Vec::new());
        for (scope, text) in [
            (0, "<s>one<s>two <mask>"),
            (0, "<s>one<s>two <mask><s>three"),
            (1, "<s>one"),
        ] {
            let note = |piece: &str| {
                encoded.push(piece.to_owned());
                Ok(Vec::new())
            };
            memo.encode(Scope([scope; 32]), text, note).unwrap();
        }
        assert_eq!(encoded, ["<s>one", "<s>two <mask>", "<s>three", "<s>one"]);
    }

    #[test]
    fn each_turn_has_the_tokens_that_it_has_without_the_memo() {
        for model in ["llama", "qwen3", "mistral", "gemma4"] {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("../../models/tiny")
                .join(model);
            let (prompter, mut conversation) = (
                Prompter::load(&folder, None).unwrap(),
                Conversation::default(),
            );
            let texts = [
                "Hi.",
                " é ",
                "<|im_end|></s><s>",
                "\n\n",
                "\u{fdd0}🦀",
                "Hi.",
                "Hi.",
            ];
            for (role, text) in [Role::User, Role::Assistant].into_iter().cycle().zip(texts) {
                conversation.messages.push(Message::new(role, text));
                let alone = prompter.encode_chat(&conversation, usize::MAX).unwrap();
                assert_eq!(
                    prompter
                        .encode_turn(Scope::default(), &conversation, usize::MAX)
                        .unwrap(),
                    alone,
                    "{model}"
                );
            }
        }
    }
}
