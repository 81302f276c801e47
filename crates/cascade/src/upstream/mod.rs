//! A paid model behind another server's API, with its limits, retries and prices.

mod billing;
mod breaker;
mod call;
mod chat;
mod checkup;
mod config;
mod corrections;
mod decisions;
mod estimate;
mod failure;
mod list_prices;
mod liveness;
mod meter;
mod passback_memory;
mod prices;
mod providers;
mod question_prompt;
mod redaction;
mod request;
mod single_flight;
mod transport;
mod turn_request;
mod usage;
mod wording;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_chat::Usage;
use reflexd_wire::upstream::Dialect;
use tokio::sync::{Semaphore, SemaphorePermit};

pub(crate) use self::billing::Bill;
use self::breaker::CircuitBreaker;
pub(crate) use self::chat::{Delivery, UpstreamReply};
pub use self::checkup::{Check, Checkup, Problem};
pub use self::config::UpstreamConfig;
use self::corrections::Corrections;
use self::decisions::SharedResult;
use self::estimate::UsageEstimator;
pub(crate) use self::estimate::{Purpose, RequestShape};
pub(crate) use self::failure::{Failure, Failures};
pub use self::meter::Meter;
pub(crate) use self::passback_memory::PassbackMemory;
use self::single_flight::SingleFlight;
use self::transport::Transport;
use crate::ledger::Ledger;

const MAX_CAUSE_CHARACTERS: usize = 400;

/// A shorter key is a placeholder, and to hide it would garble every word that it is part of.
const MIN_SECRET_BYTES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) enum RequestKind {
    Decision,
    Chat,
}

pub struct Upstream {
    config: UpstreamConfig,
    /// This stays the same for as long as the same model is asked, as far as the config shows.
    pub(crate) identity: String,
    api_key: Option<String>,
    transport: Transport,
    /// Each call holds one of these slots, which bounds the calls that run at once.
    slots: Arc<Semaphore>,
    /// Audits may use only half as many, which leaves room for the calls that a client waits for.
    audit_slots: Semaphore,
    ledger: Ledger,
    breaker: Mutex<CircuitBreaker>,
    /// It is `None` for an upstream that speaks System One.
    dialect: Option<Dialect>,
    corrections: Corrections,
    decisions_in_flight: SingleFlight<SharedResult>,
    pub(crate) estimator: UsageEstimator,
}

impl Upstream {
    /// An error is worded to follow the upstream's name.
    pub fn new(config: UpstreamConfig, ledger: Ledger) -> Result<Self, String> {
        config.check()?;
        let api_key = config.api_key()?;
        let endpoint = config.endpoint()?;
        let model = config.model.as_deref().unwrap_or_default();
        let concurrency = usize::from(config.concurrency.get());

        Ok(Self {
            identity: format!("{endpoint}\n{model}"),
            dialect: config.dialect(&endpoint),
            transport: Transport::new(endpoint, config.api(), api_key.as_deref())?,
            api_key,
            slots: Arc::new(Semaphore::new(concurrency)),
            audit_slots: Semaphore::new(concurrency.div_ceil(2)),
            ledger,
            breaker: Mutex::default(),
            corrections: Corrections::default(),
            decisions_in_flight: SingleFlight::default(),
            estimator: UsageEstimator::default(),
            config,
        })
    }

    pub fn config(&self) -> &UpstreamConfig {
        &self.config
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Whether its answers may be learned from.
    pub fn may_teach(&self) -> bool {
        self.config.learn.unwrap_or(true)
    }

    pub fn writes_text(&self) -> bool {
        self.serves(RequestKind::Chat)
    }

    pub(crate) fn serves(&self, kind: RequestKind) -> bool {
        match kind {
            RequestKind::Decision => true,
            RequestKind::Chat => self.config.api().is_some(),
        }
    }

    pub(crate) async fn audit_slot(&self) -> Option<SemaphorePermit<'_>> {
        self.audit_slots.acquire().await.ok()
    }

    /// The price in dollars, or `None` if the upstream has no prices.
    pub(crate) fn price(&self, usage: Usage) -> Option<f64> {
        self.config.prices.map(|prices| prices.cost_of(usage))
    }

    /// Puts the upstream's message on one short line, without the API key that it may quote.
    fn sanitize(&self, message: &str) -> String {
        let message = match &self.api_key {
            Some(key) if key.len() >= MIN_SECRET_BYTES => message.replace(key, "[key]"),
            _ => message.to_owned(),
        };
        message
            .chars()
            .take(MAX_CAUSE_CHARACTERS)
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect()
    }

    fn breaker(&self) -> MutexGuard<'_, CircuitBreaker> {
        self.breaker.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
