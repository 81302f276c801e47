//! What this process has recorded since it started, for its metrics and its dashboard.

use std::collections::BTreeMap;

use super::entry::Entry;
use super::health::Health;

#[derive(Clone, Default)]
pub struct Totals {
    /// The number of entries by key, kind, who answered, reason and outcome.
    pub routes: BTreeMap<[String; 5], u64>,
    /// The spending by key and upstream.
    pub spent_usd: BTreeMap<[String; 2], f64>,
    /// The calls that `spent_usd` leaves out, since their upstream has no prices.
    pub unpriced_calls: BTreeMap<[String; 2], u64>,
    /// What the last upstream alone would have cost, by key.
    pub upstream_only_usd: BTreeMap<String, f64>,
    /// How the calls have ended, by upstream.
    pub(super) health: BTreeMap<String, Health>,
}

impl Totals {
    pub(super) fn add(&mut self, entry: &Entry) {
        let outcome = if entry.is_answer() && entry.route.degraded.is_some() {
            "degraded"
        } else {
            entry.outcome.name()
        };
        let labels = [
            &entry.key,
            entry.kind,
            &entry.route.answered_by,
            entry.route.reason.name(),
            outcome,
        ];
        *self.routes.entry(labels.map(str::to_owned)).or_default() += 1;
        *self.upstream_only_usd.entry(entry.key.clone()).or_default() += entry.baseline_usd();
    }
}
