//! One request from its arrival to its end, which is logged and counted exactly once.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use axum::Extension;
use axum::http::Method;
use futures_util::StreamExt;
use reflexd_cascade::Cascade;
use reflexd_chat::{ApiError, Event, Events, LOCAL, LocalModel, Miss, Usage};
use reflexd_generate::Generator;
use reflexd_http::Permit;
use reflexd_wire::decisions::DecisionReply;
use reflexd_wire::{Caller, RoutingOptions, random_id};
use tracing::Level;

use super::rules::is_polled;
use super::stats::{FinishedRequest, Observations, RequestStats};

/// This is what nginx logs for a client that left before its reply was complete.
const CLIENT_LEFT: u16 = 499;

/// A handler extracts its request's context with this.
pub(super) type Current = Extension<Arc<RequestContext>>;

/// The request ends when the last handle to this is dropped.
pub(super) struct RequestContext {
    pub(super) id: String,
    pub(super) caller: Arc<Caller>,
    /// The name of the run that it has joined, for the reply's header.
    pub(super) run: OnceLock<String>,
    /// This is the route's pattern, so that neither the log nor a label holds a client's text.
    route: String,
    method: Method,
    started: Instant,
    stats: Arc<RequestStats>,
    cascade: Arc<Cascade>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    sent_status: Option<u16>,
    /// A stream can still fail, or lose its client, after a 200 was sent.
    stream_status: Option<u16>,
    observed: Observations,
}

impl RequestContext {
    pub(super) fn new(
        caller: Arc<Caller>,
        method: &Method,
        route: &str,
        stats: Arc<RequestStats>,
        cascade: Arc<Cascade>,
    ) -> Self {
        Self {
            id: random_id("req_"),
            caller,
            run: OnceLock::new(),
            route: route.to_owned(),
            method: method.clone(),
            started: Instant::now(),
            stats,
            cascade,
            progress: Mutex::default(),
        }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn record_status(&self, status: u16) {
        self.progress().sent_status = Some(status);
    }

    pub(super) fn record_model(&self, model: &Generator) {
        let is_loaded = model.counters().is_some();
        let observed = &mut self.progress().observed;
        observed.model = Some(model.name().to_owned());
        observed.awaited_model = !is_loaded;
    }

    /// Records the events as they pass. The context and the permit last as long as they do.
    pub(super) fn watch(
        self: Arc<Self>,
        events: Events,
        routing: &RoutingOptions,
        permit: Permit,
    ) -> Events {
        self.progress().observed.is_salted = !routing.cache_salt.is_empty();
        // This status stands unless the events come to an end.
        self.progress().stream_status = Some(CLIENT_LEFT);

        let mut permit = Some(permit);
        let watched = events.map(move |event| {
            // A client that has seen the end of a reply must find its place in the queue free.
            if matches!(event, Ok(Event::Usage(_)) | Err(_)) {
                drop(permit.take());
            }
            self.record_event(&event);
            event
        });
        watched.boxed()
    }

    fn record_event(&self, event: &Result<Event, ApiError>) {
        let mut progress = self.progress();
        let observed = &mut progress.observed;
        match event {
            Ok(Event::Cached(report)) => *observed.cache.get_or_insert_default() += report.clone(),
            Ok(Event::Routed(route)) => {
                observed.answered_by = Some(route.answered_by.clone());
                observed.is_degraded = route.degraded.is_some();
            }
            Ok(Event::Usage(usage)) => {
                observed.usage = Some(*usage);
                progress.stream_status = None;
            }
            Ok(Event::Joined(_) | Event::Prompted { .. }) => {}
            Ok(_) => {
                if observed.first_output.is_none() {
                    observed.first_output = Some(self.started.elapsed());
                }
            }
            Err(error) => progress.stream_status = Some(reflexd_wire::http_status(error.kind)),
        }
    }

    pub(super) fn record_embeddings(&self, prompt_tokens: usize) {
        self.progress().observed.usage = Some(Usage {
            prompt_tokens,
            ..Usage::default()
        });
    }

    pub(super) fn record_decision(&self, reply: &DecisionReply) {
        let upstream = reply
            .answers
            .iter()
            .map(|answer| answer.route.answered_by.as_str())
            .find(|name| *name != LOCAL);
        let observed = &mut self.progress().observed;
        observed.usage = Some(reply.usage);
        observed.is_degraded = reply
            .answers
            .iter()
            .any(|answer| answer.route.degraded.is_some());
        observed.answered_by = Some(upstream.unwrap_or(LOCAL).to_owned());
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        let progress = std::mem::take(&mut *self.progress());
        let status = match progress.sent_status {
            Some(200) => progress.stream_status.unwrap_or(200),
            Some(status) => status,
            None => CLIENT_LEFT,
        };
        let request = FinishedRequest {
            id: &self.id,
            key: &self.caller.name,
            route: &self.route,
            is_post: self.method == Method::POST,
            status,
            elapsed: self.started.elapsed(),
            observed: progress.observed,
        };

        if let Some(used) = self.stats.measure_cache_use(&request) {
            self.cascade.record_cache_use(request.key, &used);
        }
        let is_routine = status == 200 && is_polled(&self.route);
        if !is_routine {
            self.stats.count(&request);
        }
        log(&request, &self.method, is_routine);
    }
}

fn log(request: &FinishedRequest<'_>, method: &Method, is_routine: bool) {
    let observed = &request.observed;
    let miss = observed
        .cache
        .as_ref()
        .and_then(|cache| cache.miss.as_ref());
    // `tracing` needs the level as a constant, so the call is written out once for each level.
    macro_rules! log_at {
        ($level:expr) => {
            tracing::event!(
                $level,
                id = %request.id,
                method = %method,
                route = %request.route,
                key = Some(request.key).filter(|name| !name.is_empty()),
                status = request.status,
                ms = request.elapsed.as_millis() as u64,
                first_token_ms = observed.first_output.map(|time| time.as_millis() as u64),
                prompt_tokens = observed.usage.map(|usage| usage.prompt_tokens),
                cached_tokens = observed.usage.map(|usage| usage.cached_tokens),
                output_tokens = observed.usage.map(|usage| usage.generated_tokens),
                miss = miss.map(Miss::reason),
                tier = observed.answered_by.as_deref(),
                "request"
            )
        };
    }
    if is_routine {
        log_at!(Level::DEBUG);
    } else {
        log_at!(Level::INFO);
    }
}
