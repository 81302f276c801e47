//! The ledger's rows.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use reflexd_chat::{Reason, Route, Usage};
use reflexd_wire::decisions::Question;
use rusqlite::{Connection, params};

use crate::upstream::Cost;

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Answered,
    Failed,
    /// The client left.
    Cancelled,
}

/// One question or one chat turn. It holds none of their text.
#[derive(Clone)]
pub(crate) struct Entry {
    request: String,
    time: Timestamp,
    kind: &'static str,
    question: Option<String>,
    conversation: Option<String>,
    pub(crate) outcome: Outcome,
    pub(crate) route: Route,
    pub(crate) latency: Duration,
    pub(crate) local: Usage,
    pub(crate) upstream: Usage,
    /// What the last tier would have charged. `None` without one.
    pub(crate) upstream_only_usd: Option<f64>,
}

/// A request and its reply, in full.
#[derive(Default)]
pub struct Trajectory {
    pub request: String,
    pub conversation: String,
    pub path: &'static str,
    /// Both are JSON.
    pub body: String,
    pub reply: String,
}

impl Entry {
    pub(crate) fn of_question(request: &str, question: &Question, route: Route) -> Self {
        Self { question: Some(question.id.clone()), ..Self::new(request, question.kind.name(), route) }
    }

    pub(crate) fn of_turn(request: &str, conversation: String, route: Route) -> Self {
        Self { conversation: Some(conversation), ..Self::new(request, "chat", route) }
    }

    fn new(request: &str, kind: &'static str, route: Route) -> Self {
        Self {
            request: request.to_owned(),
            time: Timestamp::now(),
            kind,
            question: None,
            conversation: None,
            outcome: Outcome::Cancelled,
            route,
            latency: Duration::ZERO,
            local: Usage::default(),
            upstream: Usage::default(),
            upstream_only_usd: None,
        }
    }

    /// The row for an audit of this one.
    pub(crate) fn audit(&self, teacher: &str) -> Self {
        let blank = Self::new(&self.request, self.kind, Route::new(self.route.id.clone(), teacher, Reason::Audit));
        Self { question: self.question.clone(), conversation: self.conversation.clone(), ..blank }
    }

    pub(crate) fn end_audit(&mut self, cost: Cost, started: Instant, was_answered: bool) {
        self.charge(cost);
        self.latency = started.elapsed();
        self.outcome = if was_answered { Outcome::Answered } else { Outcome::Failed };
    }

    pub(crate) fn charge(&mut self, cost: Cost) {
        self.route.cost_usd += cost.usd;
        self.upstream += cost.usage;
    }

    pub(super) fn insert(&self, connection: &Connection) -> rusqlite::Result<usize> {
        let outcome = match self.outcome {
            Outcome::Answered => "answered",
            Outcome::Failed => "failed",
            Outcome::Cancelled => "cancelled",
        };
        let counts =
            |usage: Usage| [usage.prompt_tokens, usage.cached_tokens, usage.generated_tokens].map(|n| n as i64);
        let (route, local, upstream) = (&self.route, counts(self.local), counts(self.upstream));
        let insert =
            "INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        connection.prepare_cached(insert)?.execute(params![
            route.id,
            self.request,
            self.time.as_millisecond(),
            self.kind,
            self.question,
            self.conversation,
            outcome,
            route.tier,
            route.reason.name(),
            route.probability,
            route.threshold,
            route.is_certified(),
            route.label_mass,
            route.degraded,
            self.latency.as_micros() as f64 / 1000.0,
            local[0],
            local[1],
            local[2],
            upstream[0],
            upstream[1],
            self.upstream.cache_write_tokens as i64,
            upstream[2],
            route.cost_usd,
            self.upstream_only_usd,
        ])
    }
}

impl Trajectory {
    pub(super) fn insert(&self, connection: &Connection) -> rusqlite::Result<usize> {
        let Self { request, conversation, path, body, reply } = self;
        let values = params![request, conversation, Timestamp::now().as_millisecond(), path, body, reply];
        connection.execute("INSERT INTO trajectories VALUES (?, ?, ?, ?, ?, ?)", values)
    }
}
