//! Explains what the cache did for one prompt, and then remembers it for the prompts to come.

use std::sync::Arc;

use reflexd_chat::{CacheReport, Divergence, Loss, Miss, Prompt, Prompter};
use reflexd_compute::PAGE_TOKENS;
use reflexd_engine::{Obstacle, Reuse};
use reflexd_step::{Scope, Token};

use super::relatives::Relatives;

const QUOTED_TOKENS: usize = 24;
const QUOTED_CHARACTERS: usize = 48;

pub(super) struct Witness {
    relatives: Arc<Relatives>,
    scope: Scope,
    /// The prompt, then the reply.
    tokens: Vec<Token>,
    prompt_len: usize,
    /// How many of those are known to have been computed.
    computed: usize,
    /// What the cache could have supplied, had it kept everything.
    reusable: usize,
    divergence: Option<Divergence>,
}

/// A prompt, and what reads its tokens.
pub(super) struct Subject<'a> {
    pub(super) prompt: &'a Prompt,
    pub(super) tokens: Vec<Token>,
    pub(super) is_scored: bool,
    pub(super) prompter: &'a Prompter,
    pub(super) end_tokens: &'a [Token],
}

impl Subject<'_> {
    fn divergence(&self, relative: &[Token], token: usize) -> Divergence {
        let tokenizer = self.prompter.tokenizer();
        // Bytes, since the two may part in the middle of a character.
        let bytes = |tokens: &[Token]| {
            tokens
                .iter()
                .flat_map(|&token| tokenizer.bytes(token))
                .copied()
                .collect::<Vec<u8>>()
        };
        let mut before = bytes(&self.tokens[token.saturating_sub(QUOTED_TOKENS)..token]);
        let cut = before.split_off(
            before.len()
                - before
                    .utf8_chunks()
                    .last()
                    .map_or(0, |last| last.invalid().len()),
        );
        let [cached, sent] = [relative, &self.tokens].map(|text| {
            let after = [
                cut.clone(),
                bytes(&text[token..text.len().min(token + QUOTED_TOKENS)]),
            ]
            .concat();
            String::from_utf8_lossy(&after)
                .trim_end_matches(char::REPLACEMENT_CHARACTER)
                .chars()
                .take(QUOTED_CHARACTERS)
                .collect::<String>()
        });
        let before: Vec<char> = String::from_utf8_lossy(&before)
            .trim_start_matches(char::REPLACEMENT_CHARACTER)
            .chars()
            .collect();
        let place = match self.prompt {
            Prompt::Chat(conversation) => {
                self.prompter
                    .locate(conversation, &self.tokens[..token], self.end_tokens)
            }
            Prompt::Text(_) | Prompt::Tokens(_) => None,
        };
        let is_retokenized = |short: &str, long: &str| {
            short.chars().nth(QUOTED_TOKENS / 2).is_some() && long.starts_with(short)
        };
        Divergence {
            token,
            place,
            before: before[before.len().saturating_sub(QUOTED_CHARACTERS)..]
                .iter()
                .collect(),
            is_only_in_tokens: is_retokenized(&cached, &sent) || is_retokenized(&sent, &cached),
            sent,
        }
    }
}

impl Witness {
    /// This may render the conversation, so it belongs on a thread that may block.
    pub(super) fn new(relatives: &Arc<Relatives>, scope: Scope, subject: Subject<'_>) -> Self {
        // A scored prompt is computed in full, whatever came before.
        let kinship = if subject.is_scored {
            Default::default()
        } else {
            relatives.of(scope, &subject.tokens)
        };
        Self {
            relatives: Arc::clone(relatives),
            scope,
            divergence: kinship
                .parting
                .map(|(relative, token)| subject.divergence(&relative, token)),
            reusable: kinship.shared.min(subject.tokens.len().saturating_sub(1)),
            prompt_len: subject.tokens.len(),
            computed: 0,
            tokens: subject.tokens,
        }
    }

    pub(super) fn report(&mut self, reuse: Reuse) -> CacheReport {
        let token = reuse.tokens();
        // The tiers below the device keep whole pages, so less than one is no loss.
        let has_lost = token + PAGE_TOKENS <= self.reusable;
        let divergence = self
            .divergence
            .take()
            .filter(|divergence| divergence.token >= token);
        let lost = |cause| Some(Miss::Lost { token, cause });
        let miss = match (reuse.obstacle, divergence) {
            (Some(Obstacle::Unreadable), _) => lost(Loss::Unreadable),
            (Some(Obstacle::SlowTier), _) => lost(Loss::SlowerToRestore),
            (None, _) if has_lost => lost(Loss::Evicted),
            (_, Some(divergence)) => Some(Miss::Diverged(divergence.into())),
            (Some(Obstacle::NotResumable), None) => lost(Loss::NoSnapshot),
            (None, None) => None,
        };
        CacheReport {
            device: reuse.device,
            host: reuse.host,
            disk: reuse.disk,
            computed: self.prompt_len - token,
            miss,
        }
    }

    /// A token is drawn once all before it have been computed.
    pub(super) fn generated(&mut self, token: Token) {
        self.computed = self.tokens.len();
        self.tokens.push(token);
    }

    pub(super) fn finished(&mut self) {
        self.computed = self.computed.max(self.prompt_len);
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.tokens.truncate(self.computed);
        if !self.tokens.is_empty() {
            self.relatives
                .remember(self.scope, std::mem::take(&mut self.tokens));
        }
    }
}
