//! Turns time and tokens into dollars.

use std::iter::Sum;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) const MILLION: f64 = 1e6;

#[derive(Args, Clone, Copy, Deserialize, Serialize)]
pub struct Prices {
    /// What the server's machine costs
    #[arg(long, value_name = "DOLLARS", value_parser = dollars)]
    pub(super) machine_usd_per_hour: Option<f64>,

    /// What a million tokens would cost at a provider, as in 3,0.3,15
    #[arg(long, value_name = "INPUT,CACHED,OUTPUT")]
    pub(super) upstream_prices: Option<TokenPrices>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct TokenPrices {
    pub(super) input: f64,
    pub(super) cached_input: f64,
    pub(super) output: f64,
}

/// `cached` is a part of `prompt`, and is unknown if the server does not report it.
#[derive(Clone, Copy, Default)]
pub(super) struct Tokens {
    pub(super) prompt: u64,
    pub(super) cached: Option<u64>,
    pub(super) output: u64,
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    let price = text.trim().trim_start_matches('$').parse().ok();
    price
        .filter(|price| (0.0..=MILLION).contains(price))
        .ok_or("a price is a number of dollars from 0 to 1000000")
}

impl FromStr for TokenPrices {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text
            .split(',')
            .map(dollars)
            .collect::<Result<Vec<_>, _>>()?[..]
        {
            [input, cached_input, output] => Ok(Self {
                input,
                cached_input,
                output,
            }),
            _ => Err("give three prices: of input, of cached input and of output"),
        }
    }
}

impl Tokens {
    pub(super) fn of_usage(usage: &Value) -> Option<Self> {
        // Bounded, so that no sum overflows.
        let count = |value: &Value| value.as_u64().map(|count| count.min(u32::MAX.into()));
        let (prompt, output) = (
            count(&usage["prompt_tokens"])?,
            count(&usage["completion_tokens"])?,
        );
        let cached = count(&usage["prompt_tokens_details"]["cached_tokens"])
            .map(|cached| cached.min(prompt));
        Some(Self {
            prompt,
            cached,
            output,
        })
    }

    pub(super) fn hit_rate(self) -> Option<f64> {
        Some(self.cached? as f64 / self.prompt as f64)
    }
}

impl Sum for Tokens {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            prompt: sum.prompt + next.prompt,
            cached: sum
                .cached
                .into_iter()
                .chain(next.cached)
                .reduce(|a, b| a + b),
            output: sum.output + next.output,
        })
    }
}

impl Prices {
    pub(super) fn machine(self, time: Duration) -> Option<f64> {
        Some(self.machine_usd_per_hour? * time.as_secs_f64() / 3600.0)
    }

    /// The machine and the fees. Without the machine's price that is unknown, not cheap.
    pub(super) fn total(self, time: Duration, fee_usd: Option<f64>) -> Option<f64> {
        Some(self.machine(time)? + fee_usd.unwrap_or(0.0))
    }

    pub(super) fn upstream(self, tokens: Tokens) -> Option<f64> {
        let (prices, cached) = (self.upstream_prices?, tokens.cached?);
        let input =
            (tokens.prompt - cached) as f64 * prices.input + cached as f64 * prices.cached_input;
        Some((input + tokens.output as f64 * prices.output) / MILLION)
    }
}
