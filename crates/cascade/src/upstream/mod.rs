//! An upstream tier: calls to it, with their limits, retries and cost.

mod billing;
mod breaker;
mod config;
mod decisions;
mod estimate;
mod failure;
mod flights;
mod order;
mod redaction;
mod reply;
mod transport;
mod usage;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use reflexd_chat::Usage;
use reqwest::Response;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use self::billing::Charge;
pub(crate) use self::billing::{Bill, Cost};
use self::breaker::{Breaker, MAX_WAIT};
pub use self::config::UpstreamConfig;
use self::decisions::Decided;
use self::estimate::Estimator;
pub(crate) use self::estimate::{Occasion, Outline};
use self::failure::Kind;
pub(crate) use self::failure::{Failure, Failures};
use self::flights::Flights;
use self::order::{Concessions, Order};
pub(crate) use self::reply::UpstreamReply;
use self::transport::{Transport, Unanswered};
use crate::Ledger;
use crate::ledger::Denial;

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_CAUSE_CHARACTERS: usize = 400;

pub struct Upstream {
    config: UpstreamConfig,
    /// Stays the same as long as the same model is asked, as far as the config shows.
    pub(crate) identity: String,
    key: Option<String>,
    transport: Transport,
    slots: Arc<Semaphore>,
    /// Half as many, so that audits leave room for calls that a client waits for.
    audit_slots: Semaphore,
    ledger: Ledger,
    breaker: Mutex<Breaker>,
    concessions: Concessions,
    flights: Flights<Decided>,
    estimator: Estimator,
}

/// What an attempt holds until its reply has been read.
struct Ticket {
    charge: Charge,
    _slot: OwnedSemaphorePermit,
}

impl Upstream {
    /// An error is what follows the tier's name.
    pub fn new(config: UpstreamConfig, ledger: Ledger) -> Result<Self, String> {
        config.check()?;
        let key = config.key()?;
        Ok(Self {
            transport: Transport::new(config.endpoint()?, config.api(), key.as_deref())?,
            identity: format!(
                "{}\n{}",
                config.endpoint()?,
                config.model.as_deref().unwrap_or_default()
            ),
            key,
            slots: Arc::new(Semaphore::new(config.concurrency.get().into())),
            audit_slots: Semaphore::new(config.concurrency.get().div_ceil(2).into()),
            ledger,
            breaker: Mutex::default(),
            concessions: Concessions::default(),
            flights: Flights::default(),
            estimator: Estimator::default(),
            config,
        })
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Whether its answers may be learned from.
    pub fn teaches(&self) -> bool {
        self.config.learn.unwrap_or(true)
    }

    pub(crate) async fn audit_slot(&self) -> Option<SemaphorePermit<'_>> {
        self.audit_slots.acquire().await.ok()
    }

    pub(crate) fn can_chat(&self) -> bool {
        self.config.api().is_some()
    }

    /// `None` if it has no prices.
    pub(crate) fn price(&self, usage: Usage) -> Option<f64> {
        self.config.prices.map(|prices| prices.of(usage))
    }

    /// Notes what it has counted for a request that it answered.
    pub(crate) fn observe(&self, outline: Outline, occasion: Occasion, usage: Usage) {
        self.estimator.observe(outline, occasion, usage);
    }

    /// What it would count for a request. `guess` is what the local model counted, or what the size suggests.
    pub(crate) fn estimate(&self, outline: Outline, guess: Usage) -> Usage {
        self.estimator.estimate(outline, guess)
    }

    /// An upstream's words on one short line, without the key that they may quote.
    fn printable(&self, cause: &str) -> String {
        let cause = self
            .key
            .as_ref()
            .map_or_else(|| cause.to_owned(), |key| cause.replace(key, "[key]"));
        cause
            .chars()
            .take(MAX_CAUSE_CHARACTERS)
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect()
    }

    fn breaker(&self) -> MutexGuard<'_, Breaker> {
        self.breaker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tries until `read` has made something of a reply. It has until the instant that it is given.
    async fn call<T, Read: Future<Output = Result<T, Failure>>>(
        &self,
        mut order: Order,
        bill: &Bill,
        read: impl Fn(Response, Ticket, Instant) -> Read,
    ) -> Result<T, Failure> {
        self.breaker()
            .admit(Instant::now())
            .map_err(|cause| Failure::new(Kind::Skipped, cause))?;
        self.concessions.apply_to(&mut order);
        let (mut retries, mut conceded) = (0, Vec::new());
        loop {
            let failure = match self.attempt(&order, bill, &read).await {
                Ok(answer) => {
                    self.concessions.remember(self.name(), conceded);
                    return Ok(answer);
                }
                Err(failure) => failure,
            };
            if let Kind::Passing(Some(pause)) = failure.kind {
                self.breaker().asked_for_pause(Instant::now(), pause);
            }
            match failure.kind {
                Kind::Refused if let Some(concession) = order.concede(&failure.cause) => {
                    conceded.push(concession)
                }
                Kind::Refused if order.put_format_in_words(&failure.cause) => {
                    tracing::warn!(
                        "the tier {} refuses an answer's schema, so it is asked in words",
                        self.name()
                    );
                }
                Kind::Passing(pause)
                    if retries < self.config.retries
                        && pause.is_none_or(|pause| pause <= MAX_WAIT) =>
                {
                    let backoff = FIRST_BACKOFF
                        .mul_f64(2_f64.powi(retries.min(4).into()) * (1.0 + fastrand::f64()));
                    sleep(backoff).await;
                    retries += 1;
                }
                _ if !failure.has_upstreams_words => return Err(self.noting(failure)),
                _ => {
                    let cause = order.redact(&self.printable(&failure.cause));
                    return Err(self.noting(Failure { cause, ..failure }));
                }
            }
        }
    }

    /// Tells the log and the breaker.
    fn noting(&self, failure: Failure) -> Failure {
        match failure.kind {
            Kind::Skipped | Kind::BudgetSpent => return failure,
            Kind::Passing(_) | Kind::Timeout | Kind::Misconfigured => {
                self.breaker().failed(Instant::now(), &failure.cause)
            }
            Kind::Refused | Kind::Overflow | Kind::BadAnswer => self.breaker().answered(),
        }
        tracing::warn!(
            "the tier {} {}",
            self.name(),
            self.printable(&failure.cause)
        );
        failure
    }

    async fn attempt<T, Read: Future<Output = Result<T, Failure>>>(
        &self,
        order: &Order,
        bill: &Bill,
        read: impl Fn(Response, Ticket, Instant) -> Read,
    ) -> Result<T, Failure> {
        let body = order.text();
        let mut ticket = self.ticket(order, &body, bill).await?;
        let deadline = Instant::now() + order.timeout;
        let sent = timeout_at(deadline, self.transport.post(body)).await;
        match sent.map_err(|_| ticket.charge.timed_out(order.timeout))? {
            Ok(response) => read(response, ticket, deadline).await,
            Err(Unanswered {
                failure,
                may_be_charged,
            }) => {
                if !may_be_charged {
                    ticket.charge.usage = Usage::default();
                }
                Err(failure)
            }
        }
    }

    /// Waits for a free slot, for the end of a pause, and for room in the budget for this call.
    async fn ticket(&self, order: &Order, body: &str, bill: &Bill) -> Result<Ticket, Failure> {
        let skipped = |why: &str| Failure::new(Kind::Skipped, format!("was skipped, as {why}"));
        let take_slot = || async {
            let slot = timeout(order.timeout, Arc::clone(&self.slots).acquire_owned())
                .await
                .ok()
                .and_then(Result::ok);
            slot.ok_or_else(|| skipped("it stayed at its limit of concurrent calls"))
        };
        let mut slot = Some(take_slot().await?);
        let pause = self.breaker().pause(Instant::now());
        if pause > MAX_WAIT {
            return Err(skipped(&format!(
                "it asked for a pause of {} s more",
                pause.as_secs()
            )));
        } else if !pause.is_zero() {
            sleep(pause).await;
        }
        let size = order.size(body);
        let prices = self.config.prices.unwrap_or_default();
        let at_most_usd = prices.at_most(
            size.most_input_tokens(),
            size.max_output_tokens.unwrap_or(0),
        );
        let reserved = timeout(
            order.timeout,
            self.ledger
                .reserve(self.name(), &bill.payer, at_most_usd, &mut slot),
        );
        match reserved
            .await
            .map_err(|_| skipped("other calls held the rest of the daily budget"))?
        {
            Ok(mut reservation) => {
                let _slot = if let Some(slot) = slot {
                    slot
                } else {
                    take_slot().await?
                };
                reservation.is_used = true;
                Ok(Ticket {
                    charge: Charge::new(size, self.config.prices, reservation, bill),
                    _slot,
                })
            }
            Err(denial @ Denial::Spent { .. }) => Err(Failure {
                kind: Kind::BudgetSpent,
                ..skipped(&denial.to_string())
            }),
            Err(denial) => Err(skipped(&denial.to_string())),
        }
    }
}
