//! The stored runs over HTTP. A key reads, scores and deletes only its own. An operator also sees
//! the figures of the others, and none of their text.

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use reflexd_cascade::run_blocking;
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_experience::{RunFilter, RunReader, RunSummary, StoreError};
use reflexd_reports::run_body;
use reflexd_wire::Caller;
use reflexd_wire::feedback::Reward;
use serde::Deserialize;
use serde_json::json;

use super::app::App;
use super::paging::{bad_query, page_size};
use super::path_id::PathId;
use super::reply::JsonReply;
use super::request_context::Current;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    limit: Option<u32>,
    before: Option<i64>,
    task: Option<String>,
}

/// Two keys may each have a run of one name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Owner {
    key: Option<String>,
}

pub(super) async fn list(
    State(app): State<App>,
    Extension(context): Current,
    listing: Result<Query<Listing>, QueryRejection>,
) -> JsonReply {
    let Query(listing) = listing.map_err(bad_query)?;
    let limit = page_size(listing.limit)?;
    let caller = &context.caller;
    let filter = RunFilter {
        key: (!caller.is_operator).then(|| caller.name.clone()),
        task: listing.task,
        before: listing.before,
        ..RunFilter::default()
    };

    // One run beyond the limit tells whether there are more.
    let mut runs = read(&app, move |reader| reader.list(&filter, limit + 1)).await?;
    let has_more = runs.len() > limit as usize;
    runs.truncate(limit as usize);
    for run in &mut runs {
        if !app.access.may_quote(caller, &run.key) {
            remove_text(run);
        }
    }
    Ok(Json(
        json!({"object": "list", "data": runs, "has_more": has_more}),
    ))
}

pub(super) async fn show(
    State(app): State<App>,
    Extension(context): Current,
    PathId(id): PathId,
    owner: Result<Query<Owner>, QueryRejection>,
) -> JsonReply {
    let Query(owner) = owner.map_err(bad_query)?;
    let caller = &context.caller;
    let key = owner.key.unwrap_or_else(|| caller.name.clone());
    if key != caller.name && !caller.is_operator {
        return Err(no_such_run().into());
    }

    let may_quote = app.access.may_quote(caller, &key);
    let filter = RunFilter {
        key: Some(key),
        run: Some(id),
        ..RunFilter::default()
    };
    let describe = move |reader: &RunReader| {
        let Some(mut run) = reader.list(&filter, 1)?.pop() else {
            return Ok(None);
        };
        let steps = reader.steps(&run)?;
        if !may_quote {
            remove_text(&mut run);
            return Ok(Some(run_body(&run, &steps, None)));
        }
        let text = reader.text(&run, &steps)?;
        Ok(Some(run_body(&run, &steps, Some(&text))))
    };
    let body = read(&app, describe).await?;
    Ok(Json(body.ok_or_else(no_such_run)?))
}

pub(super) async fn delete(
    State(app): State<App>,
    Extension(context): Current,
    PathId(id): PathId,
    owner: Result<Query<Owner>, QueryRejection>,
) -> JsonReply {
    let Query(owner) = owner.map_err(bad_query)?;
    let runs = app.require_runs()?;
    let key = context.caller.name.clone();
    let is_own = owner.key.is_none_or(|owner| owner == key);
    if !is_own || !runs.delete(key, id.clone()).await? {
        return Err(no_such_run().into());
    }
    Ok(Json(json!({"run": id, "object": "run", "deleted": true})))
}

pub(super) async fn take_reward(app: &App, caller: &Caller, given: Reward) -> JsonReply {
    let runs = app.require_runs()?;
    let run = given
        .run
        .ok_or_else(|| ApiError::invalid("run", "`run` is required."))?;
    let scored = runs.score(caller.name.clone(), run.clone(), given.reward, given.note);
    if !scored.await? {
        return Err(no_such_run().into());
    }
    Ok(Json(
        json!({"run": run, "object": "feedback", "reward": given.reward}),
    ))
}

fn remove_text(run: &mut RunSummary) {
    run.opening = None;
    run.note = None;
}

fn no_such_run() -> ApiError {
    let message = "This API key has no such run. /v1/runs lists those that it has.";
    ApiError {
        code: Some("run_not_found"),
        ..ApiError::new(ErrorKind::NotFound, message)
    }
}

pub(super) async fn read<T: Send + 'static>(
    app: &App,
    read: impl FnOnce(&RunReader) -> Result<T, StoreError> + Send + 'static,
) -> Result<T, ApiError> {
    let runs = app.require_runs()?.clone();
    let unreadable = |error| {
        tracing::error!("cannot read the runs: {error}");
        let message = "The store of runs cannot be read. The server's log says why.";
        ApiError::new(ErrorKind::Internal, message)
    };
    run_blocking(move || {
        runs.reader()
            .and_then(|reader| read(&reader))
            .map_err(unreadable)
    })
    .await
}
