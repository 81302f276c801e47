//! What an upstream charges for tokens.

use reflexd_chat::Usage;
use serde::Deserialize;

const TOKENS_PER_PRICE: f64 = 1e6;
const MAX_PRICE: f64 = 1e6;

/// Each price is in dollars for a million tokens.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Prices {
    input: f64,
    cached_input: Option<f64>,
    cache_write: Option<f64>,
    output: f64,
}

impl Prices {
    fn cached_input(&self) -> f64 {
        self.cached_input.unwrap_or(self.input)
    }

    fn cache_write(&self) -> f64 {
        self.cache_write.unwrap_or(self.input)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        for price in [
            self.input,
            self.cached_input(),
            self.cache_write(),
            self.output,
        ] {
            if !(0.0..=MAX_PRICE).contains(&price) {
                return Err(format!(
                    "its prices must be from 0 to {MAX_PRICE} dollars for a million tokens"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn cost_of(&self, usage: Usage) -> f64 {
        let uncached_tokens = usage
            .prompt_tokens
            .saturating_sub(usage.cached_tokens + usage.cache_write_tokens);
        let total = uncached_tokens as f64 * self.input
            + usage.cached_tokens as f64 * self.cached_input()
            + usage.cache_write_tokens as f64 * self.cache_write()
            + usage.generated_tokens as f64 * self.output;
        total / TOKENS_PER_PRICE
    }

    /// The cost if every input token is charged at the highest of the three input prices.
    pub(super) fn max_cost(&self, input_tokens: usize, output_tokens: usize) -> f64 {
        let input = self.input.max(self.cached_input()).max(self.cache_write());
        (input_tokens as f64 * input + output_tokens as f64 * self.output) / TOKENS_PER_PRICE
    }
}
