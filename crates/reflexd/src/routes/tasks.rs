//! Tasks and their playbooks over HTTP. Each key has its own, and an operator sees no other's.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::routing::{MethodRouter, delete, get, post};
use axum::{Extension, Router};
use reflexd_cascade::{CuratorModel, run_blocking};
use reflexd_chat::{AUTO, ApiError, ErrorKind};
use reflexd_experience::TaskChange;
use reflexd_http::RequestBody;
use reflexd_wire::playbooks::{
    decode_pin, decode_playbook, decode_proposal_request, decode_reason,
};
use reflexd_wire::{Protocol, RoutingOptions, RunNames};
use serde::Deserialize;
use serde_json::json;

use super::app::App;
use super::curator::ServerCurator;
use super::reply::{ErrorReply, JsonReply, decode, object};
use super::request_context::{Current, RequestContext};
use super::runs::read;

pub(super) fn routes() -> Router<App> {
    let accept = |playbook, body: &[u8]| {
        let reason = decode_reason(body)?;
        Ok(TaskChange::Accept { playbook, reason })
    };
    let reject = |playbook, body: &[u8]| {
        let reason = decode_reason(body)?;
        Ok(TaskChange::Reject { playbook, reason })
    };
    let pin = |_, body: &[u8]| decode_pin(body).map(TaskChange::Pin);
    Router::new()
        .route("/v1/tasks", get(list))
        .route("/v1/tasks/{task}", get(show).delete(forget))
        .route("/v1/tasks/{task}/pin", changing(pin))
        .route(
            "/v1/tasks/{task}/unpin",
            changing(|_, _| Ok(TaskChange::Unpin)),
        )
        .route(
            "/v1/tasks/{task}/rollback",
            changing(|_, _| Ok(TaskChange::RollBack)),
        )
        .route("/v1/tasks/{task}/proposals", post(propose))
        .route("/v1/tasks/{task}/playbooks", post(add))
        .route("/v1/tasks/{task}/playbooks/{playbook}", delete(erase))
        .route(
            "/v1/tasks/{task}/playbooks/{playbook}/accept",
            changing(accept),
        )
        .route(
            "/v1/tasks/{task}/playbooks/{playbook}/reject",
            changing(reject),
        )
}

/// What a route acts on, once its caller is known to have the right.
struct Target {
    key: String,
    task: String,
    /// It is empty where the path names none.
    playbook: String,
}

#[derive(Deserialize)]
struct PathNames {
    task: String,
    playbook: Option<String>,
}

impl FromRequestParts<App> for Target {
    type Rejection = ErrorReply;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ErrorReply> {
        let invalid = |problem: &str| {
            ApiError::new(
                ErrorKind::Invalid,
                format!("The name in the URL {problem}."),
            )
        };
        let names: Result<Path<PathNames>, PathRejection> =
            Path::from_request_parts(parts, app).await;
        let Path(names) = names.map_err(|_| invalid("must be UTF-8"))?;
        RunNames::check(&names.task).map_err(|problem| invalid(&problem))?;

        let context = parts.extensions.get::<Arc<RequestContext>>();
        let context =
            context.ok_or_else(|| ApiError::new(ErrorKind::Internal, "It has no caller."))?;
        app.require_runs()?;
        app.require_known_caller(&context.caller)?;
        Ok(Self {
            key: context.caller.name.clone(),
            task: names.task,
            playbook: names.playbook.unwrap_or_default(),
        })
    }
}

async fn list(State(app): State<App>, Extension(context): Current) -> JsonReply {
    app.require_known_caller(&context.caller)?;
    let key = context.caller.name.clone();
    let tasks = read(&app, move |reader| reader.tasks(&key)).await?;
    object("list", json!({"data": tasks}))
}

async fn show(State(app): State<App>, target: Target) -> JsonReply {
    let report = read(&app, move |reader| reader.task(&target.key, &target.task)).await??;
    object("task", report)
}

async fn forget(State(app): State<App>, target: Target) -> JsonReply {
    app.require_runs()?
        .delete_task(target.key, target.task.clone())
        .await?;
    object("task", json!({"task": target.task, "deleted": true}))
}

async fn add(State(app): State<App>, target: Target, body: RequestBody) -> JsonReply {
    let new = decode(body, decode_playbook).await?;
    let added = app
        .require_runs()?
        .add_playbook(target.key, target.task, new);
    object("playbook", added.await?)
}

async fn erase(State(app): State<App>, target: Target) -> JsonReply {
    let change = TaskChange::Delete(target.playbook);
    let changed = app
        .require_runs()?
        .change_task(target.key, target.task, change);
    object("task", changed.await?)
}

/// Makes a route that changes a task. `change` is given the path's playbook and the body.
fn changing(change: fn(String, &[u8]) -> Result<TaskChange, ApiError>) -> MethodRouter<App> {
    post(
        async move |State(app): State<App>, target: Target, body: RequestBody| {
            let change = decode(body, move |body| change(target.playbook, body)).await?;
            let changed = app
                .require_runs()?
                .change_task(target.key, target.task, change);
            object("task", changed.await?)
        },
    )
}

async fn propose(
    State(app): State<App>,
    Extension(context): Current,
    target: Target,
    mut body: RequestBody,
) -> JsonReply {
    body.enqueue()?;
    let receive = move || {
        let (bytes, permit) = body.open()?;
        Ok((decode_proposal_request(&bytes)?, permit))
    };
    let (request, _permit) = run_blocking(receive).await?;
    let experience = app.require_experience()?;
    let routing = RoutingOptions {
        model: request.model.clone().or(experience.curator.clone()),
        caller: Arc::clone(&context.caller),
        ..RoutingOptions::default()
    };
    let author = ServerCurator {
        cascade: &app.cascade,
        request: &context.id,
        routing: &routing,
        model: proposing_model(&app, &routing)?,
    };
    let proposal = experience
        .playbooks
        .propose(target.key, target.task, request, &author);
    object("proposal", proposal.await?)
}

/// A name that the server does not know is refused, since a local model would answer for it.
fn proposing_model(app: &App, routing: &RoutingOptions) -> Result<CuratorModel, ApiError> {
    let name = routing.model.as_deref();
    let Some(upstream) = name.filter(|&name| app.routed_models.iter().any(|it| it == name)) else {
        let model = app.models.choose(name, Protocol::Chat)?;
        if name.is_some_and(|name| !app.models.has_name(name)) && !model.has_adapter() {
            let message =
                "`model` is neither an upstream nor a local model. /v1/models lists them.";
            return Err(ApiError::invalid("model", message));
        }
        return Ok(CuratorModel::Local(model));
    };
    if upstream == AUTO {
        return Err(ApiError::invalid(
            "model",
            "`model` must be `local` or one upstream.",
        ));
    }
    if !app.cascade.may_learn_from(upstream) {
        let message = "That upstream has `learn = false`, but playbooks are part of the prompts \
                       that exports train on.";
        return Err(ApiError::invalid("model", message));
    }
    Ok(CuratorModel::Upstream(upstream.to_owned()))
}
