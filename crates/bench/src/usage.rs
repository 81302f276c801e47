//! The token counts that a server reports.

use std::iter::Sum;

use serde_json::Value;

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub(crate) prompt: u64,
    /// The part of `prompt` that came from the cache, if the server reports it.
    pub(crate) cached: Option<u64>,
    pub(crate) output: u64,
}

/// A count is capped, so that no sum of counts overflows.
fn count(value: &Value) -> Option<u64> {
    Some(value.as_u64()?.min(u32::MAX.into()))
}

impl Usage {
    /// Reads a completion's `usage`.
    pub(crate) fn from_json(usage: &Value) -> Option<Self> {
        let prompt = count(&usage["prompt_tokens"])?;
        let output = count(&usage["completion_tokens"])?;
        let cached = count(&usage["prompt_tokens_details"]["cached_tokens"]);
        Some(Self {
            prompt,
            cached: cached.map(|cached| cached.min(prompt)),
            output,
        })
    }

    pub(crate) fn hit_rate(self) -> Option<f64> {
        Some(self.cached? as f64 / self.prompt as f64)
    }
}

/// The sum's `cached` is unknown only if no reply reported one.
impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(usages: I) -> Self {
        let mut total = Self::default();
        for usage in usages {
            total.prompt += usage.prompt;
            total.output += usage.output;
            if let Some(cached) = usage.cached {
                total.cached = Some(total.cached.unwrap_or(0) + cached);
            }
        }
        total
    }
}
