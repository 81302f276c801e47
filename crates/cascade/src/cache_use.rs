//! Values what the prefix cache did for a request, and books it in the ledger.

use reflexd_chat::Usage;

use crate::cascade::Cascade;
use crate::ledger::CacheSaving;
use crate::upstream::RequestKind;

/// What the cache did for one reply of a local model.
pub struct CacheUse {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    /// How many tokens of a prompt the model computes in a second, if that has been measured.
    pub prefill_rate: Option<f64>,
    /// Whether the request went through the cascade.
    pub is_routed: bool,
}

impl Cascade {
    /// Never waits for the ledger's file.
    pub fn record_cache_use(&self, key: &str, used: &CacheUse) {
        let mut saving = CacheSaving {
            prompt_tokens: used.prompt_tokens as i64,
            cached_tokens: used.cached_tokens as i64,
            ..CacheSaving::default()
        };
        if let Some(rate) = used.prefill_rate {
            saving.timed_tokens = saving.cached_tokens;
            saving.seconds = used.cached_tokens as f64 / rate;
        }
        // The whole price of a routed turn is among the cascade's savings already.
        if !used.is_routed
            && let Some(usd) = self.price_of_cached(used.cached_tokens)
        {
            saving.priced_tokens = saving.cached_tokens;
            saving.usd = usd;
        }
        self.ledger.record_cache_saving(key, saving);
    }

    /// An upstream has a cache too, so it would not have charged its full price for these.
    fn price_of_cached(&self, tokens: usize) -> Option<f64> {
        self.last_upstream(RequestKind::Chat)?.price(Usage {
            prompt_tokens: tokens,
            cached_tokens: tokens,
            ..Usage::default()
        })
    }
}
