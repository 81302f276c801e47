//! Sums of the requests that have ended, for the metrics and the dashboard.

mod prefill_rates;
mod recent;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use reflexd_cascade::CacheUse;
use reflexd_chat::{CacheReport, Usage};

use self::prefill_rates::PrefillRates;
pub(super) use self::recent::{RECENT_REQUESTS, RecentRequest};

/// This many misses are kept for each key.
pub(super) const RECENT_MISSES: usize = 20;

/// A prompt's tokens come from these places.
pub(super) const SOURCES: [&str; 4] = ["device", "host", "disk", "computed"];

/// A histogram of seconds for each route.
pub(super) type Latencies = Family<[(&'static str, String); 1], Histogram>;

/// The latencies are only of requests that succeeded.
pub(super) struct RequestStats {
    pub(super) whole: Latencies,
    pub(super) first_token: Latencies,
    pub(super) each_token: Latencies,
    by_key: Mutex<BTreeMap<String, KeyStats>>,
    prefill_rates: Mutex<PrefillRates>,
}

#[derive(Default)]
pub(super) struct KeyStats {
    /// Requests are counted by route and status.
    pub(super) requests: BTreeMap<(String, u16), u64>,
    /// There is a count for each of `SOURCES`.
    pub(super) prompt_tokens: [u64; SOURCES.len()],
    pub(super) output_tokens: u64,
    /// Misses are counted by reason.
    pub(super) misses: BTreeMap<&'static str, u64>,
    pub(super) recent_misses: VecDeque<RecentMiss>,
    /// The newest comes first.
    pub(super) recent_requests: VecDeque<RecentRequest>,
}

pub(super) struct RecentMiss {
    pub(super) request: String,
    pub(super) time: u64,
    pub(super) report: CacheReport,
    /// The text of a request with a `cache_salt` is hidden even from others who have its key.
    pub(super) is_salted: bool,
}

/// What was seen of a request while it ran.
#[derive(Default)]
pub(super) struct Observations {
    /// The name of the local model that was to write its reply or its draft.
    pub(super) model: Option<String>,
    pub(super) first_output: Option<Duration>,
    pub(super) usage: Option<Usage>,
    pub(super) cache: Option<CacheReport>,
    pub(super) is_salted: bool,
    /// Its model was not loaded when it came.
    pub(super) awaited_model: bool,
    /// `local` or an upstream's name, if the request went to the cascade.
    pub(super) answered_by: Option<String>,
    pub(super) is_degraded: bool,
}

pub(super) struct FinishedRequest<'a> {
    pub(super) id: &'a str,
    /// The name of its API key.
    pub(super) key: &'a str,
    pub(super) route: &'a str,
    pub(super) is_post: bool,
    pub(super) status: u16,
    pub(super) elapsed: Duration,
    pub(super) observed: Observations,
}

pub(super) fn unix_time() -> u64 {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH);
    since_1970.unwrap_or_default().as_secs()
}

fn latencies() -> Latencies {
    // The buckets reach from a millisecond to nine minutes.
    Latencies::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 20)))
}

impl RequestStats {
    pub(super) fn new() -> Self {
        Self {
            whole: latencies(),
            first_token: latencies(),
            each_token: latencies(),
            by_key: Mutex::default(),
            prefill_rates: Mutex::default(),
        }
    }

    /// Returns the sums of each API key, by its name.
    pub(super) fn by_key(&self) -> MutexGuard<'_, BTreeMap<String, KeyStats>> {
        self.by_key.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn count(&self, request: &FinishedRequest<'_>) {
        if request.status == 200 {
            self.observe_latencies(request);
        }
        let mut by_key = self.by_key();
        let stats = by_key.entry(request.key.to_owned()).or_default();
        stats.count(request);
    }

    /// Learns from the request how fast its model is, and returns what the cache did for it.
    pub(super) fn measure_cache_use(&self, request: &FinishedRequest<'_>) -> Option<CacheUse> {
        let observed = &request.observed;
        let report = observed.cache.as_ref()?;
        let model = observed.model.as_deref()?;
        let mut rates = self
            .prefill_rates
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(time) = report.prefill_time
            && !observed.awaited_model
        {
            rates.observe(model, report.computed, time);
        }
        // Its client was owed a better answer, so it counts as no saving.
        if observed.is_degraded {
            return None;
        }

        let cached_tokens = report.device + report.host + report.disk;
        Some(CacheUse {
            prompt_tokens: cached_tokens + report.computed,
            cached_tokens,
            prefill_rate: rates.of(model),
            is_routed: observed.answered_by.is_some(),
        })
    }

    fn observe_latencies(&self, request: &FinishedRequest<'_>) {
        let labels = [("route", request.route.to_owned())];
        let observe = |latencies: &Latencies, seconds| {
            latencies.get_or_create(&labels).observe(seconds);
        };
        observe(&self.whole, request.elapsed.as_secs_f64());

        let observed = &request.observed;
        let Some(first_output) = observed.first_output else {
            return;
        };
        let Some(usage) = observed.usage else {
            return;
        };
        observe(&self.first_token, first_output.as_secs_f64());

        // The cascade holds a draft back and releases it all at once, so its pace says nothing.
        if usage.generated_tokens > 1 && observed.answered_by.is_none() {
            let decoding = request.elapsed.saturating_sub(first_output);
            let later_tokens = (usage.generated_tokens - 1) as f64;
            observe(&self.each_token, decoding.as_secs_f64() / later_tokens);
        }
    }
}

impl KeyStats {
    fn count(&mut self, request: &FinishedRequest<'_>) {
        let labels = (request.route.to_owned(), request.status);
        *self.requests.entry(labels).or_default() += 1;
        // Looking at the dashboard or at a list is no work, and would push the work out of sight.
        if request.is_post {
            self.recent_requests.truncate(RECENT_REQUESTS - 1);
            self.recent_requests.push_front(RecentRequest::new(request));
        }

        let Some(report) = &request.observed.cache else {
            return;
        };
        let by_source = [report.device, report.host, report.disk, report.computed];
        for (sum, tokens) in self.prompt_tokens.iter_mut().zip(by_source) {
            *sum += tokens as u64;
        }
        if let Some(usage) = request.observed.usage {
            self.output_tokens += usage.generated_tokens as u64;
        }

        if let Some(miss) = &report.miss {
            *self.misses.entry(miss.reason()).or_default() += 1;
            self.recent_misses.truncate(RECENT_MISSES - 1);
            self.recent_misses.push_front(RecentMiss {
                request: request.id.to_owned(),
                time: unix_time(),
                report: report.clone(),
                is_salted: request.observed.is_salted,
            });
        }
    }
}
