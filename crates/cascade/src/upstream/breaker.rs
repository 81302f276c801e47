//! A circuit breaker, which keeps calls from an upstream that is down or has asked for a pause.
//!
//! A 400, 413 or 422 and a bad answer do not count as failures, since they show that the upstream
//! works.

use std::time::Duration;

use tokio::time::Instant;

const FAILURES_TO_OPEN: u32 = 3;
const COOLDOWN: Duration = Duration::from_secs(30);
const MAX_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct CircuitBreaker {
    failures_in_a_row: u32,
    last_cause: String,
    open_until: Option<Instant>,
    paused_until: Option<Instant>,
}

impl CircuitBreaker {
    /// Once the cooldown is over, one call is admitted to probe whether the upstream is back.
    pub(super) fn admit(&mut self, now: Instant) -> Result<(), String> {
        let Some(open_until) = self.open_until else {
            return Ok(());
        };
        if now < open_until {
            return Err(format!(
                "was skipped, after {} failures in a row; it last {}",
                self.failures_in_a_row, self.last_cause
            ));
        }
        self.open_until = Some(now + COOLDOWN);
        Ok(())
    }

    pub(super) fn remaining_pause(&self, now: Instant) -> Duration {
        self.paused_until
            .map_or(Duration::ZERO, |until| until.saturating_duration_since(now))
    }

    pub(super) fn pause_for(&mut self, now: Instant, pause: Duration) {
        self.paused_until = self.paused_until.max(Some(now + pause.min(MAX_PAUSE)));
    }

    /// Other calls need not wait for a long reply to end. The failures still count, since the reply
    /// may yet be cut off.
    pub(super) fn record_output(&mut self) {
        self.open_until = None;
    }

    pub(super) fn record_success(&mut self) {
        self.failures_in_a_row = 0;
        self.open_until = None;
    }

    pub(super) fn record_failure(&mut self, now: Instant, cause: &str) {
        // The upstream's own message is left out. It may quote one key's request, and callers with
        // any key are told this cause.
        let own_words = cause.split(": ").next().unwrap_or_default();
        self.last_cause = own_words.to_owned();

        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failures_in_a_row >= FAILURES_TO_OPEN {
            self.open_until = Some(now + COOLDOWN);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::{COOLDOWN, CircuitBreaker};

    #[test]
    fn three_failures_open_it_and_one_probe_closes_it() {
        let mut breaker = CircuitBreaker::default();
        let start = Instant::now();
        for _ in 0..3 {
            assert!(breaker.admit(start).is_ok());
            breaker.record_failure(start, "sent an error: private");
        }
        let cause = breaker.admit(start + COOLDOWN / 2).unwrap_err();
        assert!(cause.ends_with("it last sent an error"));

        let later = start + COOLDOWN;
        assert!(breaker.admit(later).is_ok());
        assert!(breaker.admit(later).is_err());

        breaker.record_success();
        breaker.record_failure(later, "");
        assert!(breaker.admit(later).is_ok());
    }

    #[test]
    fn replies_that_begin_and_never_end_open_it_too() {
        let mut breaker = CircuitBreaker::default();
        let now = Instant::now();
        for _ in 0..3 {
            breaker.record_output();
            breaker.record_failure(now, "");
        }
        assert!(breaker.admit(now).is_err());
    }
}
