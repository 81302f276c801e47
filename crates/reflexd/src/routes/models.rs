//! The list of the names that a request's `model` may have.

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use reflexd_chat::{AUTO, ApiError, ErrorKind, LOCAL, LocalModel};
use reflexd_wire::decisions::system_one;
use reflexd_wire::openai;
use serde_json::Value;

use super::app::App;
use super::path_id::PathId;
use super::reply::JsonReply;

fn models(app: &App) -> Vec<Value> {
    let local_context = app.models.first().context();
    let mut models = Vec::new();
    for model in app.models.all() {
        let mut body = openai::model_body(model.name(), app.started, Some(model.context()));
        body["loaded"] = model.counters().is_some().into();
        models.push(body);
    }
    for adapted in app.models.adapters.all() {
        let mut body = openai::model_body(adapted.name(), app.started, Some(local_context));
        body["parent"] = app.models.first().name().into();
        models.push(body);
    }
    models.push(openai::model_body(LOCAL, app.started, Some(local_context)));
    for name in app.routed_models.iter() {
        // An upstream's context is not known.
        let is_local = name == AUTO && !app.cascade.escalates_chat();
        let context = is_local.then_some(local_context);
        models.push(openai::model_body(name, app.started, context));
    }
    models
}

pub(super) async fn list(State(app): State<App>) -> Json<Value> {
    let started = Timestamp::from_second(app.started as i64).unwrap_or_default();
    let date = started.strftime("%Y-%m-%d").to_string();
    let decision_models = app
        .cascade
        .decision_models()
        .into_iter()
        .map(|(name, about)| system_one::model_body(name, &about, &date))
        .collect();
    Json(openai::list_body(models(&app), decision_models))
}

pub(super) async fn retrieve(State(app): State<App>, PathId(id): PathId) -> JsonReply {
    if let Some(model) = models(&app).into_iter().find(|model| model["id"] == id) {
        return Ok(Json(model));
    }
    let message = "There is no such model. /v1/models lists those that are served.";
    let error = ApiError {
        kind: ErrorKind::NotFound,
        code: Some("model_not_found"),
        ..ApiError::invalid("model", message)
    };
    Err(error.into())
}
