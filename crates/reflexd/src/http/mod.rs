//! The routes.

mod body;
mod decisions;
mod delivery;
mod generation;
mod heads;
mod metrics;
mod models;
mod recording;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, FromRequestParts, Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, post};
use axum::{Json, Router};
use reflexd_cascade::{Cascade, Change, Ledger, off_the_runtime};
use reflexd_wire::decisions::{DecisionProtocol, system_one};
use reflexd_wire::responses::Store;
use reflexd_wire::{ApiError, Protocol, random_id};
use serde_json::{Value, json};

pub(crate) use self::body::scope_of_key;
use self::body::{MAX_BODY_BYTES, Received};
pub(crate) use self::metrics::Metrics;
use self::recording::Recording;
use crate::local::LocalModel;

/// For responses that a later request may continue.
const STORE_BYTES: usize = 128 << 20;

const REQUEST_ID_HEADER: &str = "x-request-id";

/// The id in a path. One that is not UTF-8 is empty, and so is not found.
struct Id(String);

impl FromRequestParts<App> for Id {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Infallible> {
        Ok(Self(Path::from_request_parts(parts, app).await.map(|Path(id)| id).unwrap_or_default()))
    }
}

#[derive(Clone)]
struct App {
    model: Arc<LocalModel>,
    cascade: Arc<Cascade>,
    /// The names that go to the cascade. Any other means `model`.
    routed_models: Arc<[String]>,
    trajectories: Option<Ledger>,
    store: Arc<Store>,
    started: u64,
}

pub(crate) fn router(
    model: Arc<LocalModel>,
    cascade: Cascade,
    trajectories: Option<Ledger>,
    metrics: Metrics,
) -> Router {
    let (routed_models, store) = (cascade.models().into(), Arc::new(Store::new(STORE_BYTES)));
    let mut router = Router::new();
    for protocol in [Protocol::Chat, Protocol::Completions, Protocol::Responses, Protocol::Messages] {
        router = router.route(protocol.path(), generating(protocol));
    }
    for protocol in [DecisionProtocol::SystemOne, DecisionProtocol::OpenAi] {
        router = router.route(protocol.path(), deciding(protocol));
    }
    router
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", metrics::route(metrics))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route("/v1/responses/{id}", get(retrieve_response).delete(delete_response))
        .route("/v1/messages/count_tokens", computing(Protocol::Messages, App::count_tokens))
        .route("/v1/feedback", post(heads::take_feedback))
        .route("/v1/heads", get(heads::list))
        .route("/v1/heads/{id}", delete(heads::forget))
        .route("/v1/heads/{id}/pin", heads::changing(Change::Pin))
        .route("/v1/heads/{id}/unpin", heads::changing(|_| Change::Unpin))
        .route("/v1/heads/{id}/rollback", heads::changing(|_| Change::RollBack))
        .route("/tokenize", computing(Protocol::Chat, App::tokenize))
        .route("/detokenize", computing(Protocol::Chat, App::detokenize))
        .fallback(async |method: Method, uri: Uri| {
            let hint = if uri.path().starts_with("/v1/") { "" } else { " The API is under /v1." };
            Failure::at(&uri, 404, format!("There is no route {method} {}.{hint}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure::at(&uri, 405, format!("{} does not take {method}.", uri.path()))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(App { model, cascade: Arc::new(cascade), routed_models, trajectories, store, started: now() })
}

/// An error's status, and its body in a protocol's shape.
struct Failure(u16, Value);

impl Failure {
    fn of(protocol: Protocol, error: ApiError) -> Self {
        Self(error.status, protocol.error_body(&error))
    }

    fn of_decision(protocol: DecisionProtocol, error: ApiError) -> Self {
        Self(error.status, protocol.error_body(&error))
    }

    fn at(uri: &Uri, status: u16, message: String) -> Self {
        let error = ApiError::new(status, message);
        match uri.path() {
            path if path.contains(DecisionProtocol::SystemOne.path()) => {
                Self::of_decision(DecisionProtocol::SystemOne, error)
            }
            path if path.contains(Protocol::Messages.path()) => Self::of(Protocol::Messages, error),
            _ => Self::of(Protocol::Chat, error),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (StatusCode::from_u16(self.0).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), Json(self.1)).into_response()
    }
}

impl App {
    fn recording(&self, request: &str, path: &'static str, body: &[u8]) -> Option<Recording> {
        self.trajectories.as_ref().map(|ledger| Recording::new(ledger, request, path, body))
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn json_text(body: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.into()).into_response()
}

fn generating(protocol: Protocol) -> MethodRouter<App> {
    post(move |State(app): State<App>, body: Received| async move {
        let request = random_id("req_");
        let reply = app.generate(protocol, request.clone(), body).await.map_err(|error| Failure::of(protocol, error));
        ([(REQUEST_ID_HEADER, request)], reply)
    })
}

fn deciding(protocol: DecisionProtocol) -> MethodRouter<App> {
    post(move |State(app): State<App>, body: Received| async move {
        let request = random_id("req_");
        let reply = app.decide(protocol, &request, body).await.map_err(|error| Failure::of_decision(protocol, error));
        ([(REQUEST_ID_HEADER, request.clone()), (system_one::REQUEST_ID_HEADER, request)], reply)
    })
}

/// A route that needs no model, only its tokenizer.
fn computing(protocol: Protocol, answer: fn(&App, &[u8]) -> Result<Value, ApiError>) -> MethodRouter<App> {
    post(move |State(app): State<App>, body: Received| async move {
        let text = off_the_runtime(move || answer(&app, &body.open()?).map(|value| value.to_string()));
        text.await.map(json_text).map_err(|error| Failure::of(protocol, error))
    })
}

async fn retrieve_response(State(app): State<App>, Id(id): Id) -> Result<Response, Failure> {
    app.store.response(&id).map(json_text).map_err(|error| Failure::of(Protocol::Responses, error))
}

async fn delete_response(State(app): State<App>, Id(id): Id) -> Result<Json<Value>, Failure> {
    app.store.delete(&id).map_err(|error| Failure::of(Protocol::Responses, error))?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
