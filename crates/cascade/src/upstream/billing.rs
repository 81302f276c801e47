//! What calls cost.

use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::Duration;

use reflexd_chat::Usage;
use reflexd_wire::Caller;
use reflexd_wire::upstream::ReplyDecoder;
use serde::Deserialize;

use super::failure::{Failure, Kind};
use super::usage::Size;
use crate::ledger::Reservation;

const TOKENS_PRICED: f64 = 1e6;
const MAX_PRICE: f64 = 1e6;

/// Dollars for a million tokens.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Prices {
    input: f64,
    cached_input: Option<f64>,
    cache_write: Option<f64>,
    output: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cost {
    usd: f64,
    /// An upstream without prices has done some of the work.
    is_unknown: bool,
    pub(crate) usage: Usage,
}

/// Adds up the attempts that are made for one answer, failed ones too.
#[derive(Clone, Default)]
pub(crate) struct Bill {
    pub(super) payer: Arc<Caller>,
    /// Stands for the payer and its own salt, and tells an upstream nothing else of them.
    pub(super) cache_salt: Arc<str>,
    /// Whether the payer has a checked key or a salt, and so expects its prompts to be kept apart from others'.
    pub(super) is_private: bool,
    total: Arc<Mutex<Cost>>,
}

/// The cost of one attempt. It is settled when this is dropped, so also when the client leaves.
pub(super) struct Charge {
    /// The best that is known so far.
    pub(super) usage: Usage,
    size: Size,
    prices: Option<Prices>,
    reservation: Reservation,
    bill: Bill,
}

impl Prices {
    pub(super) fn check(&self) -> Result<(), String> {
        let mut all = [
            Some(self.input),
            self.cached_input,
            self.cache_write,
            Some(self.output),
        ]
        .into_iter()
        .flatten();
        let is_valid = all.all(|price| (0.0..=MAX_PRICE).contains(&price));
        if is_valid {
            Ok(())
        } else {
            Err(format!(
                "its prices must be from 0 to {MAX_PRICE} dollars for a million tokens"
            ))
        }
    }

    pub(super) fn of(&self, usage: Usage) -> f64 {
        let fresh = usage
            .prompt_tokens
            .saturating_sub(usage.cached_tokens + usage.cache_write_tokens);
        let parts = [
            (fresh, self.input),
            (usage.cached_tokens, self.cached_input.unwrap_or(self.input)),
            (
                usage.cache_write_tokens,
                self.cache_write.unwrap_or(self.input),
            ),
            (usage.generated_tokens, self.output),
        ];
        parts
            .into_iter()
            .map(|(tokens, price)| tokens as f64 * price)
            .sum::<f64>()
            / TOKENS_PRICED
    }

    /// With every input token at the dearest of its prices.
    pub(super) fn at_most(&self, input_tokens: usize, output_tokens: usize) -> f64 {
        let input = [self.cached_input, self.cache_write]
            .into_iter()
            .flatten()
            .fold(self.input, f64::max);
        (input_tokens as f64 * input + output_tokens as f64 * self.output) / TOKENS_PRICED
    }
}

impl Cost {
    pub(crate) fn usd(self) -> Option<f64> {
        (!self.is_unknown).then_some(self.usd)
    }

    /// Even shares, whose tokens add up exactly.
    pub(crate) fn split(self, shares: usize) -> impl Iterator<Item = Self> {
        (0..shares).map(move |index| {
            let share = |tokens: usize| (tokens + index) / shares;
            let usage = Usage {
                prompt_tokens: share(self.usage.prompt_tokens),
                cached_tokens: share(self.usage.cached_tokens),
                cache_write_tokens: share(self.usage.cache_write_tokens),
                generated_tokens: share(self.usage.generated_tokens),
                reasoning_tokens: share(self.usage.reasoning_tokens),
            };
            Self {
                usd: self.usd / shares as f64,
                usage,
                ..self
            }
        })
    }
}

impl Bill {
    pub(crate) fn new(payer: &Arc<Caller>, cache_scope: &str) -> Self {
        let salt = blake3::Hash::from(blake3::derive_key(
            "reflexd: a salt for an upstream's cache",
            cache_scope.as_bytes(),
        ));
        let is_private = !payer.name.is_empty() || cache_scope != payer.scope;
        Self {
            payer: Arc::clone(payer),
            cache_salt: salt.to_hex().as_str().into(),
            is_private,
            total: Arc::default(),
        }
    }

    pub(super) fn usage(&self) -> Usage {
        self.total
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .usage
    }

    /// Leaves it empty, so that of several who share a call only one pays.
    pub(crate) fn take(&self) -> Cost {
        std::mem::take(&mut self.total.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn checked(size: Size, counted: Usage, reply_bytes: usize) -> Usage {
    static WARNING: Once = Once::new();
    let booked = size.checked(counted, reply_bytes);
    if booked != counted {
        let Usage {
            prompt_tokens,
            generated_tokens,
            ..
        } = counted;
        WARNING.call_once(|| {
            tracing::warn!(
                "an upstream counted {prompt_tokens} tokens in and {generated_tokens} out, which cannot be true of its \
                 call; such counts are corrected, so compare the ledger with the provider's bill"
            );
        });
    }
    booked
}

impl Charge {
    pub(super) fn new(
        size: Size,
        prices: Option<Prices>,
        reservation: Reservation,
        bill: &Bill,
    ) -> Self {
        Self {
            usage: size.estimate(0),
            size,
            prices,
            reservation,
            bill: bill.clone(),
        }
    }

    /// A silent upstream may be reasoning, up to its limit and at our cost.
    pub(super) fn timed_out(&mut self, after: Duration) -> Failure {
        let unseen = self
            .size
            .max_output_tokens
            .unwrap_or(0)
            .saturating_sub(self.usage.generated_tokens);
        self.reservation.unknown_usd = self.prices.unwrap_or_default().at_most(0, unseen);
        Failure::new(
            Kind::Timeout,
            format!("timed out after {} s", after.as_secs_f64()),
        )
    }

    /// Takes the upstream's own count of a System One reply, which has no text and was given no limit.
    pub(super) fn correct(&mut self, counted: Option<Usage>) {
        let size = Size {
            max_output_tokens: None,
            ..self.size
        };
        self.usage = counted.map_or(self.usage, |counted| checked(size, counted, 0));
    }

    /// Takes the upstream's own count, and until there is one an estimate.
    pub(super) fn follow(&mut self, reply: &ReplyDecoder) {
        let bytes = reply.generated_bytes();
        let estimate = self.size.estimate(bytes);
        let so_far = Usage {
            generated_tokens: estimate.generated_tokens,
            ..reply.usage_so_far().unwrap_or(estimate)
        };
        self.usage = match reply.usage() {
            Some(counted) => checked(self.size, counted, bytes),
            None => self.size.checked(so_far, bytes),
        };
    }

    /// For a reply that could not be read. A refusal is free, if nothing came before it.
    pub(super) fn failure(&mut self, cause: String) -> Failure {
        let failure = Failure::within_reply(cause);
        if matches!(failure.kind, Kind::Refused | Kind::Overflow)
            && self.usage.generated_tokens == 0
        {
            self.usage = Usage::default();
        }
        failure
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.reservation.spent_usd = self.prices.unwrap_or_default().of(self.usage);
        self.reservation.is_unpriced = self.prices.is_none() && self.usage != Usage::default();
        let mut total = self
            .bill
            .total
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        total.usd += self.reservation.spent_usd;
        total.is_unknown |= self.reservation.is_unpriced;
        total.usage += self.usage;
    }
}
