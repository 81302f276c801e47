//! What upstream calls have cost, in dollars, in tokens and in time.

use std::time::Duration;

use reflexd_chat::Usage;

const NANOS_PER_USD: f64 = 1e9;

/// Amounts are capped at a billion dollars, so that their sums stay far from overflow.
pub(super) const MAX_NANOS: i64 = 1_000_000_000_000_000_000;

pub(super) fn usd_to_nanos(usd: f64) -> i64 {
    ((usd * NANOS_PER_USD).round() as i64).min(MAX_NANOS)
}

pub(super) fn nanos_to_usd(nanos: i64) -> f64 {
    nanos as f64 / NANOS_PER_USD
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    usd: f64,
    /// An upstream without prices has done some of the work.
    is_unknown: bool,
    pub(crate) usage: Usage,
    pub(crate) time: Duration,
}

impl Cost {
    /// Adds a call. Its `usd` is `None` if the upstream has no prices.
    pub(crate) fn add_call(&mut self, usd: Option<f64>, usage: Usage) {
        match usd {
            Some(usd) => self.usd += usd,
            None => self.is_unknown = true,
        }
        self.usage += usage;
    }

    pub(crate) fn usd(self) -> Option<f64> {
        (!self.is_unknown).then_some(self.usd)
    }

    /// Divides the cost into even shares, whose tokens add up exactly.
    pub(crate) fn split(self, shares: usize) -> impl Iterator<Item = Self> {
        (0..shares).map(move |index| self.share(index, shares))
    }

    fn share(self, index: usize, shares: usize) -> Self {
        let share_of = |tokens: usize| (tokens + index) / shares;
        Self {
            usd: self.usd / shares as f64,
            is_unknown: self.is_unknown,
            time: self.time.div_f64(shares as f64),
            usage: Usage {
                prompt_tokens: share_of(self.usage.prompt_tokens),
                cached_tokens: share_of(self.usage.cached_tokens),
                cache_write_tokens: share_of(self.usage.cache_write_tokens),
                generated_tokens: share_of(self.usage.generated_tokens),
                reasoning_tokens: share_of(self.usage.reasoning_tokens),
            },
        }
    }
}
