//! The routes for feedback and for what has been learned. Each sees only what belongs to its caller's API key.

use axum::extract::State;
use axum::routing::{MethodRouter, post};
use axum::{Extension, Json};
use reflexd_cascade::{Change, HeadReport, Learner, off_the_runtime};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_http::Received;
use reflexd_wire::feedback;
use serde_json::{Value, json};

use super::exchange::Current;
use super::{App, Failure, Id, reply};

fn learner(app: &App) -> Result<&Learner, ApiError> {
    app.cascade.learner().ok_or_else(|| {
        ApiError::new(
            ErrorKind::Conflict,
            "This server learns nothing, since it has no --state-dir of its own.",
        )
    })
}

fn head_body(head: HeadReport) -> Value {
    let [fast, balanced, quality] = head.thresholds;
    let versions = head.versions.iter().map(|each| {
        json!({"version": each.version, "created": each.created, "inputs": each.inputs, "examples": each.examples})
    });
    json!({
        "id": head.id, "object": "head", "type": head.kind, "instructions": head.instructions,
        "decisions": head.decisions, "last_used": head.last_used, "withdrawals": head.withdrawals,
        "sample": head.sample, "sample_by_answer": head.sample_by_answer,
        "thresholds": {"fast": fast, "balanced": balanced, "quality": quality},
        "version": head.version, "pinned": head.is_pinned, "skips_judge": head.skips_judge,
        "calibrated": head.is_from_a_file, "stale": head.is_stale, "versions": versions.collect::<Value>(),
    })
}

pub(super) async fn take_feedback(
    State(app): State<App>,
    Extension(exchange): Current,
    body: Received,
) -> Result<Json<Value>, Failure> {
    let take = async {
        let given = off_the_runtime(move || feedback::decode(&body.open()?.0)).await?;
        let head = learner(&app)?
            .take_feedback(&exchange.caller, given.decision.clone(), &given.outcome)
            .await?;
        Ok(json!({"id": given.decision, "object": "feedback", "head": head}))
    };
    reply(take.await)
}

pub(super) async fn list(
    State(app): State<App>,
    Extension(exchange): Current,
) -> Result<Json<Value>, Failure> {
    let heads = async { learner(&app)?.list(&exchange.caller).await }.await;
    reply(heads.map(|heads| json!({"object": "list", "data": heads.into_iter().map(head_body).collect::<Value>()})))
}

/// `change` is given the version that the body names.
pub(super) fn changing(change: fn(Option<u32>) -> Change) -> MethodRouter<App> {
    post(
        move |State(app): State<App>, Extension(exchange): Current, Id(id): Id, body: Received| async move {
            let changed = async {
                let version =
                    off_the_runtime(move || feedback::decode_version(&body.open()?.0)).await?;
                learner(&app)?
                    .change(&exchange.caller, &id, change(version))
                    .await
            };
            reply(changed.await.map(head_body))
        },
    )
}

pub(super) async fn forget(
    State(app): State<App>,
    Extension(exchange): Current,
    Id(id): Id,
) -> Result<Json<Value>, Failure> {
    let forgotten = async { learner(&app)?.forget(&exchange.caller, &id).await }.await;
    reply(forgotten.map(|()| json!({"id": id, "object": "head", "deleted": true})))
}
