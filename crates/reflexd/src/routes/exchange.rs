//! One request from its arrival to its end, which is logged and counted exactly once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use reflexd_chat::{ApiError, CacheReport, Event, Events, LOCAL, Miss, Usage};
use reflexd_http::{Ticket, lingering};
use reflexd_wire::decisions::Verdict;
use reflexd_wire::{Caller, Wishes, random_id};
use tracing::Level;

use super::traffic::Traffic;
use super::{App, Failure, NO_ROUTE, audience, is_metered, is_polled};

const REQUEST_ID_HEADER: HeaderName = HeaderName::from_static("x-request-id");

/// What nginx logs for a client that left before its reply was complete.
const CLIENT_LEFT: u16 = 499;

pub(super) type Current = Extension<Arc<Exchange>>;

/// It ends when the last handle is dropped.
pub(super) struct Exchange {
    pub(super) id: String,
    pub(super) caller: Arc<Caller>,
    /// A pattern, so that neither the log nor a label holds a client's text.
    pub(super) route: String,
    method: Method,
    started: Instant,
    traffic: Arc<Traffic>,
    facts: Mutex<Facts>,
}

#[derive(Default)]
pub(super) struct Facts {
    sent_status: Option<u16>,
    /// What its events have come to, which may be after a 200 was sent.
    events_status: Option<u16>,
    pub(super) first_output: Option<Duration>,
    pub(super) usage: Option<Usage>,
    pub(super) cache: Option<CacheReport>,
    pub(super) is_salted: bool,
    /// `None` unless the cascade answered.
    pub(super) tier: Option<String>,
}

/// Stands before every route.
pub(super) async fn around(State(app): State<App>, request: Request, next: Next) -> Response {
    let mut request = request.map(lingering);
    let route = request
        .extensions()
        .get()
        .map_or(NO_ROUTE, MatchedPath::as_str)
        .to_owned();
    let (caller, admission) = app
        .access
        .admit(&request, audience(&route), is_metered(&route));
    let (id, method, uri) = (
        random_id("req_"),
        request.method().clone(),
        request.uri().clone(),
    );
    let (started, traffic, facts) = (Instant::now(), app.traffic, Mutex::default());
    let exchange = Arc::new(Exchange {
        id,
        caller,
        route,
        method,
        started,
        traffic,
        facts,
    });
    request.extensions_mut().insert(Arc::clone(&exchange));
    let mut response = match admission {
        Ok(()) => tokio::select! {
            biased;
            error = app.halt.called() => Failure::at(&uri, error).into_response(),
            response = next.run(request) => response,
        },
        Err(error) => Failure::at(&uri, error).into_response(),
    };
    exchange.facts().sent_status = Some(response.status().as_u16());
    response
        .headers_mut()
        .extend(HeaderValue::from_str(&exchange.id).map(|id| (REQUEST_ID_HEADER, id)));
    response
}

impl Exchange {
    fn facts(&self) -> MutexGuard<'_, Facts> {
        self.facts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lasts as long as the events do, and so does the ticket.
    pub(super) fn watch(
        self: Arc<Self>,
        events: Events,
        wishes: &Wishes,
        ticket: Ticket,
    ) -> Events {
        self.facts().is_salted = !wishes.cache_salt.is_empty();
        self.facts().events_status = Some(CLIENT_LEFT);
        let mut ticket = Some(ticket);
        let note = move |event: &Result<Event, _>| {
            // Whoever has seen the end of a reply finds its place free.
            ticket.take_if(|_| matches!(event, Ok(Event::Usage(_)) | Err(_)));
            let mut facts = self.facts();
            match event {
                Ok(Event::Cached(report)) => *facts.cache.get_or_insert_default() += report.clone(),
                Ok(Event::Routed(route)) => facts.tier = Some(route.tier.clone()),
                Ok(Event::Usage(usage)) => {
                    (facts.usage, facts.events_status) = (Some(*usage), None)
                }
                Ok(_) => drop(
                    facts
                        .first_output
                        .get_or_insert_with(|| self.started.elapsed()),
                ),
                Err(ApiError { kind, .. }) => {
                    facts.events_status = Some(reflexd_wire::http_status(*kind))
                }
            }
        };
        events.inspect(note).boxed()
    }

    pub(super) fn decided(&self, verdict: &Verdict) {
        let escalated = verdict
            .answers
            .iter()
            .map(|answer| answer.route.tier.as_str())
            .find(|tier| *tier != LOCAL);
        let mut facts = self.facts();
        (facts.usage, facts.tier) = (
            Some(verdict.usage),
            Some(escalated.unwrap_or(LOCAL).to_owned()),
        );
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (facts, elapsed) = (std::mem::take(&mut *self.facts()), self.started.elapsed());
        let status = match facts.sent_status {
            Some(200) => facts.events_status.unwrap_or(200),
            sent => sent.unwrap_or(CLIENT_LEFT),
        };
        self.traffic.count(self, &facts, status, elapsed);
        macro_rules! log_at {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    id = %self.id,
                    method = %self.method,
                    route = %self.route,
                    key = Some(self.caller.name.as_str()).filter(|name| !name.is_empty()),
                    status,
                    ms = elapsed.as_millis() as u64,
                    first_token_ms = facts.first_output.map(|time| time.as_millis() as u64),
                    prompt_tokens = facts.usage.map(|usage| usage.prompt_tokens),
                    cached_tokens = facts.usage.map(|usage| usage.cached_tokens),
                    output_tokens = facts.usage.map(|usage| usage.generated_tokens),
                    miss = facts.cache.as_ref().and_then(|report| report.miss.as_ref()).map(Miss::reason),
                    tier = facts.tier.as_deref(),
                    "request"
                )
            };
        }
        if status == 200 && is_polled(&self.route) {
            log_at!(Level::DEBUG)
        } else {
            log_at!(Level::INFO)
        }
    }
}
