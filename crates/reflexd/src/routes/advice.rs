//! `GET /v1/advice`: what `reflexd advise` says of the caller's own runs and ledger.

use std::sync::Arc;

use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use reflexd_advice::Advice;
use reflexd_cascade::LedgerReader;
use reflexd_experience::{RunFilter, RunReader};
use serde::Deserialize;

use super::app::App;
use super::journal::read_ledger;
use super::paging::{bad_query, page_size};
use super::reply::{JsonReply, object};
use super::request_context::Current;
use super::runs;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Scope {
    task: Option<String>,
    limit: Option<u32>,
}

pub(super) async fn give(
    State(app): State<App>,
    Extension(context): Current,
    scope: Result<Query<Scope>, QueryRejection>,
) -> JsonReply {
    let Query(scope) = scope.map_err(bad_query)?;
    let limit = page_size(scope.limit)?;
    let caller = &context.caller;
    app.require_known_caller(caller)?;
    let filter = RunFilter {
        key: Some(caller.name.clone()),
        task: scope.task.clone(),
        ..RunFilter::default()
    };

    let mut advice = Advice::default();
    if app.runs.is_some() {
        // This reads every step in full, so one at a time must leave the threads to requests.
        let turn = Arc::clone(&app.advising).lock_owned().await;
        let study = move |reader: &RunReader| {
            let _turn = turn;
            Advice::on_runs(reader, &filter, limit)
        };
        advice = runs::read(&app, study).await?;
    }
    if scope.task.is_none() && app.ledger_folder.is_some() {
        let study = move |reader: &LedgerReader| advice.with_ledger(reader);
        advice = read_ledger(&app, caller, None, study).await?;
    }
    object("advice", advice)
}
