//! Sums of the requests that have ended, for the metrics and the dashboard.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use reflexd_chat::CacheReport;

use super::exchange::{Exchange, Facts};
use super::{is_polled, now};

/// For each key.
pub(super) const RECENT_MISSES: usize = 20;

/// Where a prompt's tokens came from.
pub(super) const SOURCES: [&str; 4] = ["device", "host", "disk", "computed"];

pub(super) type Latencies = Family<[(&'static str, String); 1], Histogram>;

pub(super) struct Traffic {
    /// By route, of requests that succeeded.
    pub(super) whole: Latencies,
    pub(super) first_token: Latencies,
    pub(super) each_token: Latencies,
    tallies: Mutex<BTreeMap<String, Tally>>,
}

/// One key's.
#[derive(Default)]
pub(super) struct Tally {
    /// By route and status.
    pub(super) requests: BTreeMap<(String, u16), u64>,
    pub(super) prompt_tokens: [u64; SOURCES.len()],
    pub(super) output_tokens: u64,
    /// By reason.
    pub(super) misses: BTreeMap<&'static str, u64>,
    pub(super) recent_misses: VecDeque<RecentMiss>,
}

pub(super) struct RecentMiss {
    pub(super) request: String,
    pub(super) time: u64,
    pub(super) report: CacheReport,
    /// If so, others who have its key must not read it.
    pub(super) is_salted: bool,
}

impl Traffic {
    pub(super) fn new() -> Self {
        // From a millisecond to nine minutes.
        let latencies = || {
            Latencies::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 20)))
        };
        Self {
            whole: latencies(),
            first_token: latencies(),
            each_token: latencies(),
            tallies: Mutex::default(),
        }
    }

    /// By the key's name.
    pub(super) fn tallies(&self) -> MutexGuard<'_, BTreeMap<String, Tally>> {
        self.tallies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn count(&self, exchange: &Exchange, facts: &Facts, status: u16, elapsed: Duration) {
        if status == 200 && is_polled(&exchange.route) {
            return;
        } else if status == 200 {
            self.time(&exchange.route, facts, elapsed);
        }
        let mut tallies = self.tallies();
        let tally = tallies.entry(exchange.caller.name.clone()).or_default();
        *tally
            .requests
            .entry((exchange.route.clone(), status))
            .or_default() += 1;
        let Some(
            report @ CacheReport {
                device,
                host,
                disk,
                computed,
                miss,
            },
        ) = &facts.cache
        else {
            return;
        };
        for (sum, tokens) in tally
            .prompt_tokens
            .iter_mut()
            .zip([device, host, disk, computed])
        {
            *sum += *tokens as u64;
        }
        tally.output_tokens += facts.usage.map_or(0, |usage| usage.generated_tokens as u64);
        if let Some(miss) = miss {
            *tally.misses.entry(miss.reason()).or_default() += 1;
            tally.recent_misses.truncate(RECENT_MISSES - 1);
            tally.recent_misses.push_front(RecentMiss {
                request: exchange.id.clone(),
                time: now(),
                report: report.clone(),
                is_salted: facts.is_salted,
            });
        }
    }

    fn time(&self, route: &str, facts: &Facts, elapsed: Duration) {
        let observe = |latencies: &Latencies, seconds| {
            latencies
                .get_or_create(&[("route", route.to_owned())])
                .observe(seconds)
        };
        observe(&self.whole, elapsed.as_secs_f64());
        let Some((first, usage)) = facts.first_output.zip(facts.usage) else {
            return;
        };
        observe(&self.first_token, first.as_secs_f64());
        // The cascade holds a draft back, and releases it all at once.
        if usage.generated_tokens > 1 && facts.tier.is_none() {
            observe(
                &self.each_token,
                elapsed.saturating_sub(first).as_secs_f64() / (usage.generated_tokens - 1) as f64,
            );
        }
    }
}
