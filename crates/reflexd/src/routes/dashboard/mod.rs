//! The two routes that feed the page at `/`. A key sees its own figures, and an operator sees all.

mod load;
mod upstreams;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use reflexd_cascade::{HeadInterval, LedgerReader, Outlook, StoreError};
use reflexd_chat::{ApiError, LocalModel};
use reflexd_generate::Generator;
use reflexd_wire::{Caller, cache_body};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::load::load;
use self::upstreams::upstreams;
use super::app::App;
use super::journal::read_ledger;
use super::reply::JsonReply;
use super::request_context::Current;
use super::stats::{
    KeyStats, RECENT_MISSES, RECENT_REQUESTS, RecentMiss, RecentRequest, SOURCES, unix_time,
};

/// The chart of money goes back this many days.
const DAYS: i32 = 30;
const MAX_HOURS: u16 = 24 * DAYS as u16;

/// Each question's chart divides its period into this many spans.
const SPANS: u32 = 60;
const MAX_QUESTIONS: usize = 24;

/// These members of a miss say why and where a prompt missed, and nothing of its text.
const MISS_MEMBERS_WITHOUT_TEXT: [&str; 4] = ["reason", "token", "message", "role"];

#[derive(Deserialize)]
pub(super) struct Period {
    hours: u16,
}

#[derive(Serialize)]
struct ServedModel {
    name: String,
    context: usize,
    loaded: bool,
}

/// Lists the models with the default first.
fn served_models(app: &App) -> Vec<ServedModel> {
    let describe = |model: &Arc<Generator>| ServedModel {
        name: model.name().to_owned(),
        context: model.context(),
        loaded: model.counters().is_some(),
    };
    app.models.all().iter().map(describe).collect()
}

/// Reports what is in memory, which is cheap enough to ask for every second.
pub(super) async fn status(State(app): State<App>, Extension(context): Current) -> Json<Value> {
    let caller = &context.caller;
    let models = served_models(&app);
    let load = caller.is_operator.then(|| load(&app));
    let upstreams = upstreams(&app, caller);
    let by_key = app.stats.by_key();
    let visible: Vec<(&String, &KeyStats)> = by_key
        .iter()
        .filter(|(key, _)| caller.is_operator || caller.name == **key)
        .collect();
    let mut prompt_tokens = json!({});
    for (index, source) in SOURCES.into_iter().enumerate() {
        let counts = visible.iter().map(|(_, stats)| stats.prompt_tokens[index]);
        prompt_tokens[source] = counts.sum::<u64>().into();
    }
    let output_tokens: u64 = visible.iter().map(|(_, stats)| stats.output_tokens).sum();

    let status = json!({
        "models": models,
        "upstreams": upstreams,
        "version": env!("CARGO_PKG_VERSION"),
        "uptime_s": unix_time().saturating_sub(app.started),
        "key": caller.name,
        "operator": caller.is_operator,
        "stores_runs": app.runs.is_some(),
        "prefilled_tokens": prompt_tokens["computed"],
        "generated_tokens": output_tokens,
        "prompt_tokens": prompt_tokens,
        "misses": recent_misses(&app, &visible),
        "requests": recent_requests(&visible),
        "load": load,
    });
    Json(status)
}

fn recent_requests<'a>(visible: &[(&String, &'a KeyStats)]) -> Vec<&'a RecentRequest> {
    let mut requests = Vec::new();
    for (_, stats) in visible {
        requests.extend(&stats.recent_requests);
    }
    requests.sort_by_key(|request| Reverse(request.ended_ms));
    requests.truncate(RECENT_REQUESTS);
    requests
}

fn recent_misses(app: &App, visible: &[(&String, &KeyStats)]) -> Vec<Value> {
    let mut misses = Vec::new();
    for (key, stats) in visible {
        for miss in &stats.recent_misses {
            misses.push((key, miss));
        }
    }
    misses.sort_by_key(|(_, miss)| Reverse(miss.time));
    misses
        .into_iter()
        .take(RECENT_MISSES)
        .map(|(key, miss)| miss_body(app, key, miss))
        .collect()
}

fn miss_body(app: &App, key: &str, miss: &RecentMiss) -> Value {
    let mut cache = cache_body(&miss.report);
    // Unless the server is one person's, the prompt may be someone else's.
    let may_quote = app.access.is_personal() && !miss.is_salted;
    if !may_quote && let Some(members) = cache["miss"].as_object_mut() {
        members.retain(|name, _| MISS_MEMBERS_WITHOUT_TEXT.contains(&name.as_str()));
    }
    json!({"request": miss.request, "time": miss.time, "key": key, "cache": cache})
}

/// Reports what is in the ledger.
pub(super) async fn savings(
    State(app): State<App>,
    Extension(context): Current,
    period: Result<Query<Period>, QueryRejection>,
) -> JsonReply {
    let hours = period.map_or(0, |period| period.hours);
    if !(1..=MAX_HOURS).contains(&hours) {
        let message = format!("`hours` must be from 1 to {MAX_HOURS}.");
        return Err(ApiError::invalid("hours", message).into());
    }
    let span_minutes = u32::from(hours) * 60 / SPANS;
    let today = Timestamp::now().to_zoned_datetime(TimeZone::UTC).date();
    let since = today.saturating_sub((DAYS - 1).days());

    let readers_app = app.clone();
    let caller = Arc::clone(&context.caller);
    let read = move |reader: &LedgerReader| {
        let intervals = reader.head_series(SPANS, span_minutes)?;
        Ok(json!({
            "now": unix_time(),
            "today": today.to_string(),
            "days": DAYS,
            "spans": SPANS,
            "span_s": span_minutes * 60,
            "daily_budget_usd": caller.daily_budget_usd,
            "balances": reader.balances()?,
            "cache": reader.cache_savings()?,
            "cascade": reader.cascade_savings()?,
            "questions": questions(&readers_app, &caller, reader, intervals)?,
            "shadow": shadow(&readers_app, &caller, &reader.outlooks()?),
        }))
    };
    let body = read_ledger(&app, &context.caller, Some(since), read).await?;
    Ok(Json(body))
}

/// Groups the forecasts by question, with the most asked first.
fn shadow(app: &App, caller: &Caller, outlooks: &[Outlook]) -> Vec<Value> {
    let groups = outlooks.chunk_by(|a, b| a.key == b.key && a.head == b.head);
    let mut questions = Vec::new();
    for budgets in groups.take(MAX_QUESTIONS) {
        let Outlook { key, head, .. } = &budgets[0];
        let learner = app.cascade.learner();
        let title = learner.and_then(|learner| learner.title(head));
        let title = title.filter(|_| app.access.may_quote(caller, key));
        questions.push(json!({
            "head": head,
            "key": key,
            "title": title,
            "pooled": learner.is_some_and(|learner| learner.is_pooled(head)),
            "budgets": budgets,
        }));
    }
    questions
}

/// Groups the ledger's sums by question, with the most asked first.
fn questions(
    app: &App,
    caller: &Caller,
    reader: &LedgerReader,
    intervals: Vec<HeadInterval>,
) -> Result<Vec<Value>, StoreError> {
    let mut by_head: BTreeMap<String, Vec<HeadInterval>> = BTreeMap::new();
    for interval in intervals {
        let group = by_head.entry(interval.head.clone()).or_default();
        group.push(interval);
    }
    let mut heads: Vec<_> = by_head.into_iter().collect();
    heads.sort_by_key(|(_, intervals)| {
        let answers: i64 = intervals.iter().map(|interval| interval.answers).sum();
        Reverse(answers)
    });

    let mut questions = Vec::new();
    for (head, intervals) in &heads {
        if questions.len() == MAX_QUESTIONS {
            break;
        }
        questions.extend(question_body(app, caller, reader, head, intervals)?);
    }
    Ok(questions)
}

/// Returns `None` for a head that has been forgotten.
fn question_body(
    app: &App,
    caller: &Caller,
    reader: &LedgerReader,
    head: &str,
    intervals: &[HeadInterval],
) -> Result<Option<Value>, StoreError> {
    let (Some(learner), Some(HeadInterval { key, .. })) =
        (app.cascade.learner(), intervals.first())
    else {
        return Ok(None);
    };
    let Some(title) = learner.title(head) else {
        return Ok(None);
    };

    // The names of the options are as private as the question.
    let may_quote = app.access.may_quote(caller, key);
    let names = if may_quote {
        learner.option_names(head)
    } else {
        Arc::default()
    };
    Ok(Some(json!({
        "head": head,
        "key": key,
        "title": may_quote.then_some(title),
        "pooled": learner.is_pooled(head),
        "stretches": intervals,
        "quality": reader.quality(head, &names)?,
    })))
}
