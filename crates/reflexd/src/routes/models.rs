//! The list of the names that a request's `model` may have.

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use reflexd_cascade::AUTO;
use reflexd_chat::{ApiError, ErrorKind, LOCAL, LocalModel};
use reflexd_wire::decisions::system_one;
use reflexd_wire::{Protocol, openai};
use serde_json::Value;

use super::{App, Failure, Id};

impl App {
    /// An upstream's context is not known.
    fn models(&self) -> impl Iterator<Item = Value> {
        let local = [self.model.name(), LOCAL].map(|name| (name, true));
        let routed = self.routed_models.iter().map(|name| {
            (
                name.as_str(),
                name == AUTO && !self.cascade.escalates_chat(),
            )
        });
        let describe = |(name, is_local): (_, bool)| {
            openai::model_body(name, self.started, is_local.then(|| self.model.context()))
        };
        local.into_iter().chain(routed).map(describe)
    }
}

pub(super) async fn list(State(app): State<App>) -> Json<Value> {
    let date = Timestamp::from_second(app.started as i64)
        .unwrap_or_default()
        .strftime("%Y-%m-%d")
        .to_string();
    let deciders = app
        .cascade
        .deciders()
        .into_iter()
        .map(|(name, about)| system_one::model_body(name, &about, &date));
    Json(openai::list_body(
        app.models().collect(),
        deciders.collect(),
    ))
}

pub(super) async fn retrieve(State(app): State<App>, Id(id): Id) -> Result<Json<Value>, Failure> {
    app.models()
        .find(|model| model["id"] == id)
        .map(Json)
        .ok_or_else(|| {
            let error = ApiError::invalid(
                "model",
                "There is no such model. /v1/models lists those that are served.",
            );
            Failure::of(
                Protocol::Chat,
                ApiError {
                    kind: ErrorKind::NotFound,
                    code: Some("model_not_found"),
                    ..error
                },
            )
        })
}
