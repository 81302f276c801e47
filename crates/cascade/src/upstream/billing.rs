//! Tracks what each attempt costs, and adds up the attempts that are made for one answer.

use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::Instant;

use reflexd_chat::Usage;
use reflexd_wire::Caller;
use reflexd_wire::upstream::ReplyDecoder;

use super::config::UpstreamConfig;
use super::failure::Failure;
use super::meter::Meter;
use super::prices::Prices;
use super::usage::RequestSize;
use crate::ledger::{Cost, Reservation};

/// No hosted model that reasons writes faster than this.
const MAX_TOKENS_PER_SECOND: f64 = 500.0;

/// The cost of all attempts for one answer, including those that failed. Clones share the total.
#[derive(Clone)]
pub(crate) struct Bill {
    pub(super) payer: Arc<Caller>,
    /// A hash of the payer's scope and salt, which tells an upstream nothing else about them.
    pub(super) cache_salt: Arc<str>,
    /// Whether the payer has a checked key or a salt, and so expects its prompts to be kept apart
    /// from others'.
    pub(super) is_private: bool,
    pub(super) is_salted: bool,
    total: Arc<Mutex<Cost>>,
    meter: Meter,
}

impl Bill {
    pub(crate) fn new(payer: &Arc<Caller>, cache_scope: &str) -> Self {
        let context = "reflexd: a salt for an upstream's cache";
        let salt = blake3::Hash::from(blake3::derive_key(context, cache_scope.as_bytes()));
        let is_salted = cache_scope != payer.scope;
        Self {
            payer: Arc::clone(payer),
            cache_salt: salt.to_hex().as_str().into(),
            is_private: !payer.name.is_empty() || is_salted,
            is_salted,
            total: Arc::default(),
            meter: Meter::default(),
        }
    }

    pub(crate) fn shown_on(self, meter: Meter) -> Self {
        Self { meter, ..self }
    }

    pub(super) fn usage(&self) -> Usage {
        self.total().usage
    }

    /// Leaves the bill empty, so that of several callers who share a call only one pays.
    pub(crate) fn take(&self) -> Cost {
        std::mem::take(&mut self.total())
    }

    fn total(&self) -> MutexGuard<'_, Cost> {
        self.total.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The cost of one attempt. It is settled when this is dropped, so also when the client leaves.
pub(super) struct Charge {
    /// The best count that is known so far.
    pub(super) usage: Usage,
    size: RequestSize,
    prices: Option<Prices>,
    believes_reported_cost: bool,
    reported_usd: Option<f64>,
    /// Since when a provider may have been reasoning out of sight. It is `None` once the provider
    /// has counted its output, and for other servers, which stream their reasoning.
    uncounted_since: Option<Instant>,
    started: Instant,
    reservation: Reservation,
    pub(super) bill: Bill,
}

impl Charge {
    pub(super) fn new(
        size: RequestSize,
        config: &UpstreamConfig,
        reservation: Reservation,
        bill: &Bill,
    ) -> Self {
        Self {
            usage: size.estimate(0),
            size,
            prices: config.prices,
            believes_reported_cost: config.believes_reported_cost(),
            reported_usd: None,
            uncounted_since: config.provider.is_some().then(Instant::now),
            started: Instant::now(),
            reservation,
            bill: bill.clone(),
        }
    }

    /// An upstream that has timed out may still be reasoning, up to its limit and at our cost.
    pub(super) fn reserve_for_unseen_output(&mut self) {
        self.uncounted_since = None;
        self.reserve_for_output(usize::MAX);
    }

    fn reserve_for_output(&mut self, max_tokens: usize) {
        let limit = self.size.max_output_tokens.unwrap_or(0).min(max_tokens);
        let unseen_tokens = limit.saturating_sub(self.usage.generated_tokens);
        let prices = self.prices.unwrap_or_default();
        self.reservation.unknown_usd = prices.output_cost(self.usage.prompt_tokens, unseen_tokens);
    }

    /// Takes the counts of a System One reply, which has no text and was given no limit.
    pub(super) fn update_from_system_one(&mut self, reported: Usage) {
        let size = RequestSize {
            max_output_tokens: None,
            ..self.size
        };
        self.usage = correct_and_warn(size, reported, 0);
    }

    /// Takes the upstream's own counts, and until there are any an estimate.
    pub(super) fn update(&mut self, reply: &ReplyDecoder) {
        if self.believes_reported_cost {
            self.reported_usd = reply.reported_usd();
        }
        let reply_bytes = reply.generated_bytes();
        if let Some(reported) = reply.usage() {
            self.uncounted_since = None;
            self.usage = correct_and_warn(self.size, reported, reply_bytes);
            return;
        }

        let estimate = self.size.estimate(reply_bytes);
        let mut so_far = reply.usage_so_far().unwrap_or(estimate);
        so_far.generated_tokens = estimate.generated_tokens;
        self.usage = self.size.correct(so_far, reply_bytes);
    }

    /// Classifies an error inside a reply. A refusal is free if no output came before it.
    pub(super) fn fail(&mut self, cause: String) -> Failure {
        let failure = Failure::within_reply(cause);
        if !failure.is_transient() && self.usage.generated_tokens == 0 {
            self.usage = Usage::default();
        }
        failure
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        // A call that was cut short is billed for the reasoning that it had time for.
        if let Some(since) = self.uncounted_since
            && self.usage != Usage::default()
        {
            let tokens = since.elapsed().as_secs_f64() * MAX_TOKENS_PER_SECOND;
            self.reserve_for_output(tokens.ceil() as usize);
        }

        let listed_usd = self.prices.map(|prices| prices.cost_of(self.usage));
        let known_usd = self.reported_usd.or(listed_usd);
        let usd = known_usd.unwrap_or(0.0);
        let is_unpriced = known_usd.is_none() && self.usage != Usage::default();
        self.reservation.spent_usd = usd;
        self.reservation.is_unpriced = is_unpriced;

        let known_usd = if is_unpriced { None } else { Some(usd) };
        self.bill.meter.add(known_usd);
        let mut total = self.bill.total();
        total.add_call(known_usd, self.usage);
        total.time += self.started.elapsed();
    }
}

fn correct_and_warn(size: RequestSize, reported: Usage, reply_bytes: usize) -> Usage {
    static WARNING: Once = Once::new();

    let corrected = size.correct(reported, reply_bytes);
    if corrected != reported {
        WARNING.call_once(|| {
            tracing::warn!(
                "an upstream counted {} tokens in and {} out, which cannot be true of its call; \
                 such counts are corrected, so compare the ledger with the provider's bill",
                reported.prompt_tokens,
                reported.generated_tokens
            );
        });
    }
    corrected
}
