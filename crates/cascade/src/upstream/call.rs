//! Makes one call to an upstream: waits for a slot and for the budget, sends, and retries.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use reflexd_chat::Usage;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Upstream;
use super::billing::{Bill, Charge};
use super::failure::{Failure, FailureKind};
use super::request::UpstreamRequest;
use super::transport::ResponseBody;
use super::usage::RequestSize;
use crate::ledger::{BudgetError, FailedCall};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF_DOUBLINGS: u8 = 4;

/// A call waits this long for a pause that the upstream has asked for. Beyond that, another
/// upstream or the local answer serves the client better.
const MAX_PAUSE_TO_WAIT_FOR: Duration = Duration::from_secs(10);

/// One attempt at a call. Dropping it settles its cost and frees its slot.
pub(super) struct Attempt {
    pub(super) charge: Charge,
    /// The reply must have begun by then.
    pub(super) deadline: Instant,
    pub(super) timeout: Duration,
    _slot: OwnedSemaphorePermit,
}

impl Attempt {
    /// Reads a reply that is not streamed.
    pub(super) async fn read_json(&mut self, body: ResponseBody) -> Result<Value, Failure> {
        match timeout_at(self.deadline, body.json()).await {
            Ok(result) => result,
            Err(_) => Err(self.time_out()),
        }
    }

    fn time_out(&mut self) -> Failure {
        self.time_out_after(self.timeout)
    }

    pub(super) fn time_out_after(&mut self, limit: Duration) -> Failure {
        self.charge.reserve_for_unseen_output();
        let cause = format!("timed out after {} s", limit.as_secs_f64());
        Failure::new(FailureKind::Timeout, cause)
    }
}

impl Upstream {
    /// Makes attempts until `read` accepts a reply, or until a failure is final.
    pub(super) async fn call<R: UpstreamRequest, T, Read: Future<Output = Result<T, Failure>>>(
        &self,
        request: &mut R,
        bill: &Bill,
        read: impl Fn(ResponseBody, Attempt, &R) -> Read,
    ) -> Result<T, Failure> {
        self.breaker()
            .admit(Instant::now())
            .map_err(|cause| Failure::new(FailureKind::Skipped, cause))?;

        let mut retries = 0;
        loop {
            let result = match self.send(request, bill).await {
                Ok((body, attempt)) => read(body, attempt, request).await,
                Err(failure) => Err(failure),
            };
            let mut failure = match result {
                Ok(answer) => {
                    self.corrections
                        .remember(self.name(), request.corrections());
                    return Ok(answer);
                }
                Err(failure) => failure,
            };

            if request.adapt_to(&failure) {
                continue;
            }
            // Each such reply is paid for, so the model gets only one more chance.
            if failure.kind == FailureKind::NoCall && retries < self.config.retries.min(1) {
                retries += 1;
                continue;
            }

            if let FailureKind::Transient { retry_after } = failure.kind {
                if let Some(pause) = retry_after {
                    self.breaker().pause_for(Instant::now(), pause);
                }
                let can_wait = retry_after.is_none_or(|pause| pause <= MAX_PAUSE_TO_WAIT_FOR);
                if can_wait && retries < self.config.retries {
                    sleep(backoff(retries)).await;
                    retries += 1;
                    continue;
                }
            }

            let is_about_the_route = matches!(
                failure.kind,
                FailureKind::Misconfigured | FailureKind::Refused | FailureKind::Transient { .. }
            );
            if is_about_the_route && request.fall_back() {
                continue;
            }

            if failure.quotes_upstream {
                failure.cause = request.redact(&self.sanitize(&failure.cause));
            }
            self.report(&failure, bill);
            return Err(failure);
        }
    }

    pub(super) fn report_success(&self) {
        self.breaker().record_success();
        self.ledger.record_success(self.name());
    }

    /// Tells the circuit breaker, the log and the ledger of a failure that will not be retried.
    pub(super) fn report(&self, failure: &Failure, bill: &Bill) {
        match failure.kind {
            FailureKind::Skipped | FailureKind::BudgetSpent => return,
            FailureKind::Transient { .. } | FailureKind::Timeout | FailureKind::Misconfigured => {
                self.breaker()
                    .record_failure(Instant::now(), &failure.cause);
            }
            // A refusal comes at once and is free, and its client should hear the real cause.
            FailureKind::Refused
            | FailureKind::Overflow
            | FailureKind::TooLarge
            | FailureKind::BadAnswer
            | FailureKind::NoCall
            | FailureKind::BadKey
            | FailureKind::NoCredit => self.breaker().record_success(),
        }
        let cause = self.sanitize(&failure.cause);
        tracing::warn!("the upstream {} {cause}", self.name());
        let call = FailedCall {
            time: Timestamp::now(),
            is_about_the_request: failure.is_about_the_request(),
            key: bill.payer.name.clone(),
            summary: self.sanitize(failure.summary()),
            details: (!bill.is_salted).then_some(cause),
        };
        self.ledger.record_failure(self.name(), call);
    }

    async fn send(
        &self,
        request: &impl UpstreamRequest,
        bill: &Bill,
    ) -> Result<(ResponseBody, Attempt), Failure> {
        let (text, size) = request.body();
        let time_limit = request.timeout(&self.config);
        let mut attempt = self.begin_attempt(size, time_limit, bill).await?;

        match timeout_at(attempt.deadline, self.transport.post(request.api(), text)).await {
            Ok(Ok(body)) => Ok((body, attempt)),
            Ok(Err(error)) => {
                if !error.may_be_charged {
                    attempt.charge.usage = Usage::default();
                }
                Err(error.failure)
            }
            Err(_) => Err(attempt.time_out()),
        }
    }

    /// Waits for a free slot, for the end of a pause, and for room in the budget.
    async fn begin_attempt(
        &self,
        size: RequestSize,
        time_limit: Duration,
        bill: &Bill,
    ) -> Result<Attempt, Failure> {
        let mut slot = Some(self.acquire_slot(time_limit).await?);
        self.wait_out_pause().await?;

        let prices = self.config.prices.unwrap_or_default();
        let max_output_tokens = size.max_output_tokens.unwrap_or(0);
        let max_usd = prices.max_cost(size.max_input_tokens(), max_output_tokens);
        let reserve = self
            .ledger
            .reserve(self.name(), &bill.payer, max_usd, &mut slot);
        let mut reservation = match timeout(time_limit, reserve).await {
            Ok(Ok(reservation)) => reservation,
            Ok(Err(error)) => return Err(skipped_for_budget(&error)),
            Err(_) => return Err(skipped("other calls held the rest of the daily budget")),
        };

        // The slot was given up if the call had to wait for the budget.
        let slot = match slot {
            Some(slot) => slot,
            None => self.acquire_slot(time_limit).await?,
        };
        reservation.is_used = true;
        Ok(Attempt {
            charge: Charge::new(size, &self.config, reservation, bill),
            deadline: Instant::now() + time_limit,
            timeout: time_limit,
            _slot: slot,
        })
    }

    async fn acquire_slot(&self, time_limit: Duration) -> Result<OwnedSemaphorePermit, Failure> {
        match timeout(time_limit, Arc::clone(&self.slots).acquire_owned()).await {
            Ok(Ok(slot)) => Ok(slot),
            _ => Err(skipped("it stayed at its limit of concurrent calls")),
        }
    }

    async fn wait_out_pause(&self) -> Result<(), Failure> {
        let pause = self.breaker().remaining_pause(Instant::now());
        if pause > MAX_PAUSE_TO_WAIT_FOR {
            let why = format!("it asked for a pause of {} s more", pause.as_secs());
            return Err(skipped(&why));
        }
        if !pause.is_zero() {
            sleep(pause).await;
        }
        Ok(())
    }
}

/// Exponential backoff with jitter.
fn backoff(retries: u8) -> Duration {
    let doublings = retries.min(MAX_BACKOFF_DOUBLINGS);
    let jitter = 1.0 + fastrand::f64();
    FIRST_BACKOFF.mul_f64(2_f64.powi(doublings.into()) * jitter)
}

fn skipped(why: &str) -> Failure {
    Failure::new(FailureKind::Skipped, format!("was skipped, as {why}"))
}

fn skipped_for_budget(error: &BudgetError) -> Failure {
    let mut failure = skipped(&error.to_string());
    if matches!(error, BudgetError::Spent { .. }) {
        failure.kind = FailureKind::BudgetSpent;
    }
    failure
}
