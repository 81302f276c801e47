//! The page at `/`, and the two routes that feed it. A key sees its own figures, and an operator all.

use std::collections::BTreeMap;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::{MethodRouter, get};
use axum::{Extension, Json};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use reflexd_cascade::{Journal, Stretch};
use reflexd_chat::{ApiError, LocalModel};
use reflexd_wire::{Caller, cache_body};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::exchange::Current;
use super::traffic::{RECENT_MISSES, RecentMiss, SOURCES};
use super::{App, Failure, now, reply};

/// By path, with their types.
pub(super) const FILES: [(&str, &str, &str); 5] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    (
        "/dashboard/style.css",
        "text/css; charset=utf-8",
        include_str!("style.css"),
    ),
    ("/dashboard/app.js", SCRIPT, include_str!("app.js")),
    ("/dashboard/draw.js", SCRIPT, include_str!("draw.js")),
    ("/dashboard/try.js", SCRIPT, include_str!("try.js")),
];

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Text that slipped into the page as markup could neither run nor load anything.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const DAYS: i32 = 30;

/// Of each question's chart.
const SPANS: u32 = 60;
const MAX_QUESTIONS: usize = 24;

#[derive(Deserialize)]
pub(super) struct Window {
    hours: u16,
}

pub(super) fn file(kind: &'static str, text: &'static str) -> MethodRouter<App> {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-cache"),
    ];
    get(async move || (headers, text))
}

fn may_see(caller: &Caller, key: &str) -> bool {
    caller.is_operator || caller.name == key
}

fn miss_body(key: &str, miss: &RecentMiss, may_quote: bool) -> Value {
    let mut body = cache_body(&miss.report);
    // The reader may learn why and where another's prompt missed, and nothing of what it says.
    if let Some(members) = body["miss"]
        .as_object_mut()
        .filter(|_| !may_quote || miss.is_salted)
    {
        members.retain(|name, _| ["reason", "token", "message", "role"].contains(&name.as_str()));
    }
    json!({"request": miss.request, "time": miss.time, "key": key, "cache": body})
}

/// What is in memory, and so is cheap enough to ask for every second.
pub(super) async fn status(State(app): State<App>, Extension(exchange): Current) -> Json<Value> {
    let (caller, tallies) = (&exchange.caller, app.traffic.tallies());
    let visible = || tallies.iter().filter(|(key, _)| may_see(caller, key));
    let prompt_tokens: [u64; SOURCES.len()] = std::array::from_fn(|source| {
        visible()
            .map(|(_, tally)| tally.prompt_tokens[source])
            .sum()
    });
    let mut misses: Vec<_> = visible()
        .flat_map(|(key, tally)| tally.recent_misses.iter().map(move |miss| (key, miss)))
        .collect();
    misses.sort_by_key(|(_, miss)| std::cmp::Reverse(miss.time));
    let describe = |(key, miss): (&String, _)| miss_body(key, miss, app.access.is_personal());

    let (counters, [.., computed]) = (&app.model.counters, prompt_tokens);
    let occupancy = counters.occupancy.read();
    let (prefilled, generated) = match caller.is_operator {
        true => (occupancy.prefilled_tokens, counters.generated_tokens()),
        false => (
            computed,
            visible().map(|(_, tally)| tally.output_tokens).sum(),
        ),
    };
    Json(json!({
        "model": app.model.name(), "version": env!("CARGO_PKG_VERSION"), "uptime_s": now().saturating_sub(app.started),
        "key": caller.name, "operator": caller.is_operator, "prefilled_tokens": prefilled, "generated_tokens": generated,
        "prompt_tokens": SOURCES.into_iter().zip(prompt_tokens).map(|(source, n)| (source.into(), n.into())).collect::<Map<_, _>>(),
        "misses": misses.into_iter().take(RECENT_MISSES).map(describe).collect::<Value>(),
        "load": caller.is_operator.then(|| json!({"waiting": occupancy.waiting, "running": occupancy.running, "tiers": counters.fills()})),
    }))
}

impl App {
    /// The most asked first. What was forgotten is left out.
    fn questions(&self, caller: &Caller, stretches: Vec<Stretch>) -> Vec<Value> {
        let mut by_head: BTreeMap<String, Vec<Stretch>> = BTreeMap::new();
        stretches.into_iter().for_each(|stretch| {
            by_head
                .entry(stretch.head.clone())
                .or_default()
                .push(stretch)
        });
        let mut heads: Vec<_> = by_head.into_iter().collect();
        heads.sort_by_key(|(_, stretches)| {
            -stretches.iter().map(|stretch| stretch.answers).sum::<i64>()
        });
        let describe = |(head, stretches): (String, Vec<Stretch>)| {
            let (title, key) = (
                self.cascade.learner()?.title(&head)?,
                &stretches.first()?.key,
            );
            let title = self.access.may_quote(caller, key).then_some(title);
            Some(json!({"head": head, "key": key, "title": title, "stretches": stretches}))
        };
        heads
            .into_iter()
            .filter_map(describe)
            .take(MAX_QUESTIONS)
            .collect()
    }
}

/// What is in the ledger.
pub(super) async fn savings(
    State(app): State<App>,
    Extension(exchange): Current,
    window: Result<Query<Window>, QueryRejection>,
) -> Result<Json<Value>, Failure> {
    let read = async {
        let hours = window
            .ok()
            .map(|window| window.hours)
            .filter(|hours| (1..=24 * DAYS as u16).contains(hours));
        let hours = hours.ok_or_else(|| {
            ApiError::invalid("hours", format!("`hours` must be from 1 to {}.", 24 * DAYS))
        })?;
        let (minutes, today) = (
            u32::from(hours) * 60 / SPANS,
            Timestamp::now().to_zoned_datetime(TimeZone::UTC).date(),
        );
        let since = today.saturating_sub((DAYS - 1).days());
        let read =
            move |journal: &Journal| Ok((journal.balances()?, journal.stretches(SPANS, minutes)?));
        let (balances, stretches) = app
            .read_journal(&exchange.caller, Some(since), read)
            .await?;
        Ok(json!({
            "now": now(), "today": today.to_string(), "days": DAYS, "spans": SPANS, "span_s": minutes * 60,
            "daily_budget_usd": exchange.caller.daily_budget_usd, "balances": balances,
            "questions": app.questions(&exchange.caller, stretches),
        }))
    };
    reply(read.await)
}
