//! Explains what the cache did for one prompt, and then remembers it for the prompts to come.

use std::sync::Arc;

use reflexd_chat::{CacheReport, Divergence, Miss, MissCause};
use reflexd_compute::PAGE_TOKENS;
use reflexd_engine::{CachedTokens, Obstacle};
use reflexd_step::{Request, Scope, Scored, Token};

use crate::divergence::TokenizedPrompt;
use crate::recent_prompts::{PrefixMatch, RecentPrompts};

pub(crate) struct CacheObserver {
    recent_prompts: Arc<RecentPrompts>,
    scope: Scope,
    /// The prompt, followed by the reply so far.
    tokens: Vec<Token>,
    prompt_len: usize,
    /// How many of `tokens` are known to have been computed.
    computed: usize,
    /// How many tokens the cache could have supplied, had it kept everything.
    reusable: usize,
    divergence: Option<Divergence>,
}

impl CacheObserver {
    /// This may render the conversation, so it belongs on a thread that may block.
    pub(crate) fn new(
        recent_prompts: &Arc<RecentPrompts>,
        request: &Request,
        prompt: &TokenizedPrompt<'_>,
    ) -> Self {
        // A scored prompt is computed in full, whatever came before.
        let matched = if request.scored == Scored::All {
            PrefixMatch::default()
        } else {
            recent_prompts.match_prefix(request.scope, prompt.tokens)
        };
        let divergence = matched
            .diverged
            .map(|earlier| prompt.divergence(&earlier.tokens, earlier.shared));
        let prompt_len = prompt.tokens.len();
        Self {
            recent_prompts: Arc::clone(recent_prompts),
            scope: request.scope,
            tokens: prompt.tokens.to_vec(),
            prompt_len,
            computed: 0,
            reusable: matched.longest.min(prompt_len.saturating_sub(1)),
            divergence,
        }
    }
    pub(crate) fn report(&mut self, cached_tokens: CachedTokens) -> CacheReport {
        let token = cached_tokens.tokens();
        // The tiers below the device keep whole pages, so less than one is no loss.
        let has_lost = token + PAGE_TOKENS <= self.reusable;
        let divergence = self
            .divergence
            .take()
            .filter(|divergence| divergence.token >= token);
        let lost = |cause| Some(Miss::Lost { token, cause });
        let miss = match (cached_tokens.obstacle, divergence) {
            (Some(Obstacle::Unreadable), _) => lost(MissCause::Unreadable),
            (Some(Obstacle::SlowTier), _) => lost(MissCause::SlowerToRestore),
            (None, _) if has_lost => lost(MissCause::Evicted),
            (_, Some(divergence)) => Some(Miss::Diverged(divergence.into())),
            (Some(Obstacle::NotResumable), None) => lost(MissCause::NoSnapshot),
            (None, None) => None,
        };
        CacheReport {
            device: cached_tokens.device,
            host: cached_tokens.host,
            disk: cached_tokens.disk,
            computed: self.prompt_len - token,
            miss,
            prefill_time: None,
        }
    }

    /// A token is sampled only once all before it have been computed.
    pub(crate) fn generated(&mut self, token: Token) {
        self.computed = self.tokens.len();
        self.tokens.push(token);
    }

    pub(crate) fn finished(&mut self) {
        self.computed = self.computed.max(self.prompt_len);
    }
}

impl Drop for CacheObserver {
    fn drop(&mut self) {
        self.tokens.truncate(self.computed);
        if !self.tokens.is_empty() {
            self.recent_prompts
                .remember(self.scope, std::mem::take(&mut self.tokens));
        }
    }
}
