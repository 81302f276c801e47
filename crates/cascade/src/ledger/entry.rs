//! The ledger's row for one question or one chat turn.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use reflexd_chat::{LOCAL, Reason, Route, Usage};
use reflexd_wire::decisions::Question;
use rusqlite::{Connection, params};

use super::comparison::Comparison;
use super::cost::Cost;
use super::forecast::Forecast;

/// The kind of a turn that is not a decision.
pub(super) const CHAT: &str = "chat";

#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    Answered,
    Failed,
    /// The client left.
    Cancelled,
}

impl Outcome {
    pub(crate) fn of<T, E>(result: &Result<T, E>) -> Self {
        match result {
            Ok(_) => Self::Answered,
            Err(_) => Self::Failed,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// An entry holds none of the text of its question or turn.
#[derive(Clone)]
pub(crate) struct Entry {
    request: String,
    pub(super) time: Timestamp,
    pub(super) key: String,
    pub(super) kind: &'static str,
    pub(crate) question: Option<String>,
    conversation: Option<String>,
    pub(crate) outcome: Outcome,
    pub(crate) route: Route,
    pub(crate) latency: Duration,
    pub(crate) local: Usage,
    pub(crate) upstream: Usage,
    /// Its share of the time that the calls took.
    pub(super) upstream_time: Duration,
    /// What the last upstream would have charged, if there is one and it has prices.
    pub(crate) upstream_only_usd: Option<f64>,
    /// What the last upstream would have counted for the whole request, if there is one.
    pub(crate) upstream_only_tokens: Option<usize>,
    /// The id of the question's head. It is empty unless the question has recurred.
    pub(crate) head: String,
    pub(crate) max_loss: Option<f64>,
    /// Whether the local answer was kept and differs from the teacher's. This is known only for a
    /// sampled answer that has been compared.
    pub(crate) was_lost: Option<bool>,
    /// There is one once the teacher has answered too, or once the local answer is kept.
    pub(crate) comparison: Option<Comparison>,
    /// In shadow, there is one for each loss budget.
    pub(crate) forecasts: Vec<Forecast>,
}

impl Entry {
    pub(crate) fn for_question(
        request: &str,
        key: &str,
        question: &Question,
        route: Route,
    ) -> Self {
        Self {
            question: Some(question.id.clone()),
            ..Self::new(request, key, question.kind.name(), route)
        }
    }

    pub(crate) fn for_turn(request: &str, key: &str, conversation: String, route: Route) -> Self {
        Self {
            conversation: Some(conversation),
            ..Self::new(request, key, CHAT, route)
        }
    }

    /// The entry for a briefing or a playbook.
    pub(crate) fn for_curation(request: &str, key: &str, route: Route) -> Self {
        Self::new(request, key, CHAT, route)
    }

    /// The entry for one field of this turn's answer.
    pub(crate) fn for_field(&self, question: &Question) -> Self {
        Self {
            kind: question.kind.name(),
            question: Some(question.id.clone()),
            ..self.clone()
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
            upstream_time: Duration::ZERO,
            upstream_only_usd: None,
            upstream_only_tokens: None,
            head: String::new(),
            max_loss: None,
            was_lost: None,
            comparison: None,
            forecasts: Vec::new(),
        }
    }

    /// The entry for an audit of this one.
    pub(crate) fn for_audit(&self, teacher: &str) -> Self {
        let route = Route::new(self.route.id.clone(), teacher, Reason::Audit);
        Self {
            question: self.question.clone(),
            conversation: self.conversation.clone(),
            head: self.head.clone(),
            forecasts: self.forecasts.clone(),
            ..Self::new(&self.request, &self.key, self.kind, route)
        }
    }

    pub(crate) fn finish_audit(&mut self, cost: Cost, started: Instant, outcome: Outcome) {
        self.charge(cost);
        self.latency = started.elapsed();
        self.outcome = outcome;
    }

    /// Once any part of the cost is unknown, so is the sum.
    pub(crate) fn charge(&mut self, cost: Cost) {
        self.route.cost_usd = match (self.route.cost_usd, cost.usd()) {
            (Some(before), Some(more)) => Some(before + more),
            _ => None,
        };
        self.upstream += cost.usage;
        self.upstream_time += cost.time;
    }

    /// Whether a client got an answer.
    pub(super) fn is_answer(&self) -> bool {
        let has_client = !Reason::WITHOUT_A_CLIENT.contains(&self.route.reason);
        has_client && matches!(self.outcome, Outcome::Answered)
    }

    fn is_undegraded_answer(&self) -> bool {
        self.is_answer() && self.route.degraded.is_none()
    }

    pub(super) fn was_kept(&self) -> bool {
        self.is_undegraded_answer() && self.route.answered_by == LOCAL
    }

    /// The cost that savings are measured against. A degraded answer saves nothing.
    pub(super) fn baseline_usd(&self) -> f64 {
        match self.upstream_only_usd {
            Some(usd) if self.is_undegraded_answer() => usd,
            _ => 0.0,
        }
    }

    pub(super) fn insert(&self, connection: &Connection) -> rusqlite::Result<()> {
        let route = &self.route;
        let insert = "INSERT INTO decisions
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        connection.prepare_cached(insert)?.execute(params![
            route.id,
            self.request,
            self.time.as_millisecond(),
            self.kind,
            self.question,
            self.conversation,
            self.outcome.name(),
            route.answered_by,
            route.reason.name(),
            route.probability,
            route.threshold,
            route.is_certified(),
            route.label_mass,
            route.degraded,
            self.latency.as_micros() as f64 / 1000.0,
            self.local.prompt_tokens as i64,
            self.local.cached_tokens as i64,
            self.local.generated_tokens as i64,
            self.upstream.prompt_tokens as i64,
            self.upstream.cached_tokens as i64,
            self.upstream.cache_write_tokens as i64,
            self.upstream.generated_tokens as i64,
            route.cost_usd,
            self.upstream_only_usd,
            self.key,
        ])?;
        self.add_comparison(connection)?;
        self.add_forecasts(connection)?;
        self.add_to_its_minute(connection)
    }

    fn add_to_its_minute(&self, connection: &Connection) -> rusqlite::Result<()> {
        let upsert = "INSERT INTO minutes VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)
            ON CONFLICT DO UPDATE SET
                answers = answers + ?4,
                kept = kept + ?5,
                sampled = sampled + ?6,
                lost = lost + ?7,
                max_loss = coalesce(max(max_loss, ?8), max_loss, ?8),
                upstream_only_usd = upstream_only_usd + ?9";
        connection.prepare_cached(upsert)?.execute(params![
            self.time.as_second() / 60,
            self.key,
            self.head,
            self.is_answer(),
            self.was_kept(),
            self.was_lost.is_some(),
            self.was_lost == Some(true),
            self.max_loss,
            self.baseline_usd(),
        ])?;
        Ok(())
    }
}
