//! How each upstream's calls have ended since the server started.

use jiff::Timestamp;

use super::Ledger;

/// A call counts once, however often it was retried.
#[derive(Clone, Default)]
pub struct Health {
    pub calls: u64,
    pub failures: u64,
    /// A failure that is about its request ends the row, since the upstream has answered it.
    pub outages_in_a_row: u64,
    pub has_last_call_failed: bool,
    pub last_failure: Option<FailedCall>,
}

#[derive(Clone)]
pub struct FailedCall {
    pub time: Timestamp,
    /// Whether another request might have been answered.
    pub is_about_the_request: bool,
    /// The name of the API key that the call was made for.
    pub key: String,
    /// This is in reflexd's own words, so anyone may read it.
    pub summary: String,
    /// This may quote the request, so it is only for that key. A salted request leaves none.
    pub details: Option<String>,
}

impl Ledger {
    pub fn health_of(&self, upstream: &str) -> Health {
        let totals = self.totals();
        totals.health.get(upstream).cloned().unwrap_or_default()
    }

    pub(crate) fn record_success(&self, upstream: &str) {
        let mut totals = self.totals();
        let health = totals.health.entry(upstream.to_owned()).or_default();
        health.calls += 1;
        health.outages_in_a_row = 0;
        health.has_last_call_failed = false;
    }

    pub(crate) fn record_failure(&self, upstream: &str, failure: FailedCall) {
        let mut totals = self.totals();
        let health = totals.health.entry(upstream.to_owned()).or_default();
        health.calls += 1;
        health.failures += 1;
        if failure.is_about_the_request {
            health.outages_in_a_row = 0;
        } else {
            health.outages_in_a_row += 1;
        }
        health.has_last_call_failed = true;
        health.last_failure = Some(failure);
    }
}
