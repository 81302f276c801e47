//! The ledger's rows.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use reflexd_chat::{LOCAL, Reason, Route, Usage};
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

impl Outcome {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// One question or one chat turn. It holds none of their text.
#[derive(Clone)]
pub(crate) struct Entry {
    request: String,
    time: Timestamp,
    pub(super) key: String,
    pub(super) kind: &'static str,
    question: Option<String>,
    conversation: Option<String>,
    pub(crate) outcome: Outcome,
    pub(crate) route: Route,
    pub(crate) latency: Duration,
    pub(crate) local: Usage,
    pub(crate) upstream: Usage,
    /// What the last tier would have charged. `None` without one, or without its prices.
    pub(crate) upstream_only_usd: Option<f64>,
    /// Empty unless its question has recurred.
    pub(crate) head: String,
    pub(crate) max_loss: Option<f64>,
    /// For a sampled answer that the teacher has judged: whether it was kept, and differs.
    pub(crate) was_lost: Option<bool>,
}

/// A request and its reply, in full.
#[derive(Default)]
pub struct Trajectory {
    pub request: String,
    pub key: String,
    pub conversation: String,
    pub path: &'static str,
    /// Both are JSON.
    pub body: String,
    pub reply: String,
}

impl Entry {
    pub(crate) fn of_question(request: &str, key: &str, question: &Question, route: Route) -> Self {
        Self {
            question: Some(question.id.clone()),
            ..Self::new(request, key, question.kind.name(), route)
        }
    }

    pub(crate) fn of_turn(request: &str, key: &str, conversation: String, route: Route) -> Self {
        Self {
            conversation: Some(conversation),
            ..Self::new(request, key, "chat", route)
        }
    }

    fn new(request: &str, key: &str, kind: &'static str, route: Route) -> Self {
        Self {
            request: request.to_owned(),
            time: Timestamp::now(),
            key: key.to_owned(),
            kind,
            question: None,
            conversation: None,
            outcome: Outcome::Cancelled,
            route,
            latency: Duration::ZERO,
            local: Usage::default(),
            upstream: Usage::default(),
            upstream_only_usd: None,
            head: String::new(),
            max_loss: None,
            was_lost: None,
        }
    }

    /// The row for an audit of this one.
    pub(crate) fn audit(&self, teacher: &str) -> Self {
        let blank = Self::new(
            &self.request,
            &self.key,
            self.kind,
            Route::new(self.route.id.clone(), teacher, Reason::Audit),
        );
        Self {
            question: self.question.clone(),
            conversation: self.conversation.clone(),
            head: self.head.clone(),
            ..blank
        }
    }

    pub(crate) fn end_audit(&mut self, cost: Cost, started: Instant, was_answered: bool) {
        self.charge(cost);
        self.latency = started.elapsed();
        self.outcome = if was_answered {
            Outcome::Answered
        } else {
            Outcome::Failed
        };
    }

    pub(crate) fn charge(&mut self, cost: Cost) {
        self.route.cost_usd = self
            .route
            .cost_usd
            .zip(cost.usd())
            .map(|(before, more)| before + more);
        self.upstream += cost.usage;
    }

    pub(super) fn is_answer(&self) -> bool {
        matches!(self.outcome, Outcome::Answered) && self.route.reason != Reason::Audit
    }

    fn is_sound_answer(&self) -> bool {
        self.is_answer() && self.route.degraded.is_none()
    }

    /// A degraded answer saves nothing.
    pub(super) fn worth_usd(&self) -> f64 {
        self.upstream_only_usd
            .filter(|_| self.is_sound_answer())
            .unwrap_or(0.0)
    }

    fn add_to_its_minute(&self, connection: &Connection) -> rusqlite::Result<usize> {
        let upsert = "INSERT INTO minutes VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE SET
            answers = answers + ?4, kept = kept + ?5, sampled = sampled + ?6, lost = lost + ?7,
            max_loss = coalesce(max(max_loss, ?8), max_loss, ?8), upstream_only_usd = upstream_only_usd + ?9";
        connection.prepare_cached(upsert)?.execute(params![
            self.time.as_second() / 60,
            self.key,
            self.head,
            self.is_answer(),
            self.is_sound_answer() && self.route.tier == LOCAL,
            self.was_lost.is_some(),
            self.was_lost == Some(true),
            self.max_loss,
            self.worth_usd(),
        ])
    }

    pub(super) fn insert(&self, connection: &Connection) -> rusqlite::Result<()> {
        let counts = |usage: Usage| {
            [
                usage.prompt_tokens,
                usage.cached_tokens,
                usage.generated_tokens,
            ]
            .map(|n| n as i64)
        };
        let (route, local, upstream) = (&self.route, counts(self.local), counts(self.upstream));
        let insert = "INSERT INTO decisions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        connection.prepare_cached(insert)?.execute(params![
            route.id,
            self.request,
            self.time.as_millisecond(),
            self.kind,
            self.question,
            self.conversation,
            self.outcome.name(),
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
            self.key,
        ])?;
        self.add_to_its_minute(connection).map(drop)
    }
}

impl Trajectory {
    pub(super) fn insert(&self, connection: &Connection) -> rusqlite::Result<usize> {
        let Self {
            request,
            key,
            conversation,
            path,
            body,
            reply,
        } = self;
        let values = params![
            request,
            conversation,
            Timestamp::now().as_millisecond(),
            path,
            body,
            reply,
            key
        ];
        connection.execute(
            "INSERT INTO trajectories VALUES (?, ?, ?, ?, ?, ?, ?)",
            values,
        )
    }
}
