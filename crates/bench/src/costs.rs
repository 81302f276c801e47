//! Turns time and tokens into dollars.

use std::str::FromStr;
use std::time::Duration;

use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::usage::Usage;

pub(crate) const MILLION: f64 = 1e6;
const SECONDS_PER_HOUR: f64 = 3600.0;

#[derive(Args, Clone, Copy, Deserialize, Serialize)]
pub struct Prices {
    /// What the server's machine costs
    #[arg(long, value_name = "DOLLARS", value_parser = parse_dollars)]
    pub(crate) machine_usd_per_hour: Option<f64>,

    /// What a million tokens would cost at a provider, as in 3,0.3,15
    #[arg(long, value_name = "INPUT,CACHED,OUTPUT")]
    pub(crate) upstream_prices: Option<TokenPrices>,
}

/// Dollars for a million tokens of each kind.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct TokenPrices {
    pub(crate) input: f64,
    pub(crate) cached_input: f64,
    pub(crate) output: f64,
}

fn parse_dollars(text: &str) -> Result<f64, &'static str> {
    match text.trim().trim_start_matches('$').parse() {
        Ok(price) if (0.0..=MILLION).contains(&price) => Ok(price),
        _ => Err("a price is a number of dollars from 0 to 1000000"),
    }
}

impl FromStr for TokenPrices {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let prices = text
            .split(',')
            .map(parse_dollars)
            .collect::<Result<Vec<_>, _>>()?;
        let [input, cached_input, output] = prices[..] else {
            return Err("give three prices: of input, of cached input and of output");
        };
        Ok(Self {
            input,
            cached_input,
            output,
        })
    }
}

impl Prices {
    pub(crate) fn machine_cost(self, time: Duration) -> Option<f64> {
        Some(self.machine_usd_per_hour? * time.as_secs_f64() / SECONDS_PER_HOUR)
    }

    /// The cost of the machine and the fees together. Without the machine's price it is unknown,
    /// since the fees alone would look cheap.
    pub(crate) fn total_cost(self, time: Duration, fee_usd: Option<f64>) -> Option<f64> {
        Some(self.machine_cost(time)? + fee_usd.unwrap_or(0.0))
    }

    /// What a provider would charge for the same tokens.
    pub(crate) fn upstream_cost(self, usage: Usage) -> Option<f64> {
        let prices = self.upstream_prices?;
        let cached = usage.cached?;
        let uncached = usage.prompt - cached;
        let input = uncached as f64 * prices.input + cached as f64 * prices.cached_input;
        let output = usage.output as f64 * prices.output;
        Some((input + output) / MILLION)
    }
}

/// The fee in a reply's `reflexd` object. A fee that is stated as unknown becomes NaN, which makes
/// every sum of it unknown too.
pub(crate) fn stated_fee(routing: &Value) -> Option<f64> {
    let fee = routing.get("cost_usd")?;
    Some(fee.as_f64().unwrap_or(f64::NAN))
}

/// The sum of the fees that were stated, or `None` if none was.
pub(crate) fn total_fee(fees: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    fees.flatten().reduce(|sum, fee| sum + fee)
}
