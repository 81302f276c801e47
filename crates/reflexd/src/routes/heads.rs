//! The routes for labels and for what has been learned. Each sees only what belongs to its
//! caller's API key.

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::routing::{MethodRouter, post};
use axum::{Extension, Json};
use reflexd_cascade::{HeadChange, HeadReport, Learner, LedgerReader};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_http::RequestBody;
use reflexd_wire::Caller;
use reflexd_wire::feedback::{self, Label};
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::App;
use super::journal::read_ledger;
use super::path_id::PathId;
use super::reply::{JsonReply, decode};
use super::request_context::Current;

#[derive(Deserialize)]
pub(super) struct Details {
    #[serde(default)]
    quality: bool,
}

pub(super) async fn take_label(app: &App, caller: &Caller, given: Label) -> JsonReply {
    let (head, label) = learner(app)?
        .take_feedback(caller, given.decision.clone(), &given.outcome)
        .await?;
    app.cascade
        .ledger()
        .correct(given.decision.clone(), label)
        .await;
    let reply = json!({"id": given.decision, "object": "feedback", "head": head});
    Ok(Json(reply))
}

pub(super) async fn list(
    State(app): State<App>,
    Extension(context): Current,
    details: Result<Query<Details>, QueryRejection>,
) -> JsonReply {
    let details =
        details.map_err(|_| ApiError::invalid("quality", "`quality` must be true or false."))?;
    let learner = learner(&app)?;
    let heads = learner.list_heads(&context.caller).await?;

    let mut qualities = Vec::new();
    if details.quality {
        let named: Vec<_> = heads
            .iter()
            .map(|head| (head.id.clone(), learner.option_names(&head.id)))
            .collect();
        let read = move |reader: &LedgerReader| {
            named
                .iter()
                .map(|(head, names)| reader.quality(head, names))
                .collect()
        };
        qualities = read_ledger(&app, &context.caller, None, read).await?;
    }

    let mut data: Vec<Value> = heads.into_iter().map(head_body).collect();
    for (head, quality) in data.iter_mut().zip(qualities) {
        head["quality"] = json!(quality);
    }
    Ok(Json(json!({"object": "list", "data": data})))
}

/// Makes a route that changes a head. `change` is given the version that the body names, if any.
pub(super) fn route(change: fn(Option<u32>) -> HeadChange) -> MethodRouter<App> {
    let handler = move |State(app): State<App>,
                        Extension(context): Current,
                        PathId(id): PathId,
                        body: RequestBody| async move {
        let version = decode(body, feedback::decode_version).await?;
        let head = learner(&app)?
            .change_head(&context.caller, &id, change(version))
            .await?;
        JsonReply::Ok(Json(head_body(head)))
    };
    post(handler)
}

pub(super) async fn forget(
    State(app): State<App>,
    Extension(context): Current,
    PathId(id): PathId,
) -> JsonReply {
    learner(&app)?.forget(&context.caller, &id).await?;
    app.cascade.ledger().forget_comparisons(id.clone()).await;
    Ok(Json(json!({"id": id, "object": "head", "deleted": true})))
}

fn learner(app: &App) -> Result<&Learner, ApiError> {
    let message = "This server learns nothing, since it has no --state-dir of its own.";
    app.cascade
        .learner()
        .ok_or_else(|| ApiError::new(ErrorKind::Conflict, message))
}

fn head_body(head: HeadReport) -> Value {
    let [fast, balanced, quality] = head.thresholds;
    let mut versions = Vec::new();
    for version in &head.versions {
        versions.push(json!({
            "version": version.version,
            "created": version.created,
            "inputs": version.inputs,
            "examples": version.examples,
        }));
    }
    json!({
        "id": head.id,
        "object": "head",
        "type": head.kind,
        "instructions": head.instructions,
        "decisions": head.decisions,
        "last_used": head.last_used,
        "withdrawals": head.withdrawals,
        "sample": head.sample,
        "sample_by_answer": head.sample_by_answer,
        "thresholds": {"fast": fast, "balanced": balanced, "quality": quality},
        "version": head.version,
        "pinned": head.is_pinned,
        "skips_judge": head.skips_judge,
        "calibrated": head.is_calibrated,
        "stale": head.is_stale,
        "versions": versions,
    })
}
