//! Keeps calls from a tier that is down, or that has asked for a pause.

use std::time::Duration;

use tokio::time::Instant;

const FAILURES_TO_OPEN: u32 = 3;
const COOLDOWN: Duration = Duration::from_secs(30);

/// A call waits so long for a pause to end. Beyond that, another tier or the local answer serves its client better.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(10);
const MAX_PAUSE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct Breaker {
    failures_in_a_row: u32,
    last_cause: String,
    open_until: Option<Instant>,
    paused_until: Option<Instant>,
}

impl Breaker {
    /// Once the cooldown is over it admits one call, which finds out whether the tier is back.
    pub(super) fn admit(&mut self, now: Instant) -> Result<(), String> {
        match &mut self.open_until {
            Some(until) if now < *until => Err(format!(
                "was skipped, after {} failures in a row; it last {}",
                self.failures_in_a_row, self.last_cause
            )),
            Some(until) => {
                *until = now + COOLDOWN;
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// What is left of the pause that the tier asked for.
    pub(super) fn pause(&self, now: Instant) -> Duration {
        self.paused_until
            .map_or(Duration::ZERO, |until| until.saturating_duration_since(now))
    }

    pub(super) fn asked_for_pause(&mut self, now: Instant, pause: Duration) {
        self.paused_until = self.paused_until.max(Some(now + pause.min(MAX_PAUSE)));
    }

    /// Other calls need not wait for a long reply to end, though it may yet be cut off.
    pub(super) fn began_to_answer(&mut self) {
        self.open_until = None;
    }

    pub(super) fn answered(&mut self) {
        (self.failures_in_a_row, self.open_until) = (0, None);
    }

    pub(super) fn failed(&mut self, now: Instant, cause: &str) {
        // The upstream's own words may quote one key's request, and every key hears this.
        cause
            .split(": ")
            .next()
            .unwrap_or_default()
            .clone_into(&mut self.last_cause);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        if self.failures_in_a_row >= FAILURES_TO_OPEN {
            self.open_until = Some(now + COOLDOWN);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::{Breaker, COOLDOWN};

    #[test]
    fn three_failures_open_it_and_one_probe_closes_it() {
        let (mut breaker, start) = (Breaker::default(), Instant::now());
        for _ in 0..3 {
            assert!(breaker.admit(start).is_ok());
            breaker.failed(start, "answered 500: private");
        }
        assert!(
            breaker
                .admit(start + COOLDOWN / 2)
                .unwrap_err()
                .ends_with("it last answered 500")
        );
        let later = start + COOLDOWN;
        assert_eq!(
            [(); 2].map(|()| breaker.admit(later).is_ok()),
            [true, false]
        );
        breaker.answered();
        breaker.failed(later, "");
        assert!(breaker.admit(later).is_ok());
    }

    #[test]
    fn replies_that_begin_and_never_end_open_it_too() {
        let (mut breaker, now) = (Breaker::default(), Instant::now());
        for _ in 0..3 {
            breaker.began_to_answer();
            breaker.failed(now, "");
        }
        assert!(breaker.admit(now).is_err());
    }
}
