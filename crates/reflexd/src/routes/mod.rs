//! The routes.

mod dashboard;
mod decisions;
mod delivery;
mod exchange;
mod failure;
mod generation;
mod heads;
mod journal;
mod metrics;
mod models;
mod recording;
mod stored_responses;
mod traffic;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::{FromRef, FromRequestParts, Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{Method, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, post};
use axum::{Extension, Json, Router, middleware};
use reflexd_cascade::{Cascade, Change, Ledger, off_the_runtime};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_generate::{Counters, Generator};
use reflexd_http::{Access, Audience, Halt, Queue, Received};
use reflexd_wire::Protocol;
use reflexd_wire::decisions::{DecisionProtocol, system_one};
use serde_json::{Value, json};

use self::exchange::{Current, Exchange};
use self::failure::Failure;
use self::recording::Recording;
use self::stored_responses::Store;
use self::traffic::Traffic;

/// For responses that a later request may continue.
const STORE_BYTES: usize = 128 << 20;

const STORED_RESPONSE: &str = "/v1/responses/{id}";

/// What the log and the metrics call any path that is not served.
const NO_ROUTE: &str = "other";

/// The id in a path. One that is not UTF-8 is empty, and so is not found.
struct Id(String);

impl FromRequestParts<App> for Id {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Infallible> {
        Ok(Self(
            Path::from_request_parts(parts, app)
                .await
                .map(|Path(id)| id)
                .unwrap_or_default(),
        ))
    }
}

/// What the routes are built on.
pub(crate) struct Services {
    pub(crate) model: Arc<Generator>,
    /// Those of each model, with its role: `served` or `judge`.
    pub(crate) counters: Vec<(&'static str, Counters)>,
    pub(crate) cascade: Cascade,
    pub(crate) trajectories: Option<Ledger>,
    pub(crate) ledger_folder: Option<PathBuf>,
    pub(crate) access: Access,
    pub(crate) max_queue: usize,
    pub(crate) halt: Halt,
}

#[derive(Clone)]
struct App {
    model: Arc<Generator>,
    counters: Arc<[(&'static str, Counters)]>,
    cascade: Arc<Cascade>,
    /// The names that go to the cascade. Any other means `model`.
    routed_models: Arc<[String]>,
    trajectories: Option<Ledger>,
    ledger_folder: Option<Arc<std::path::Path>>,
    store: Arc<Store>,
    access: Arc<Access>,
    queue: Arc<Queue>,
    traffic: Arc<Traffic>,
    halt: Halt,
    started: u64,
}

impl FromRef<App> for Arc<Queue> {
    fn from_ref(app: &App) -> Self {
        Arc::clone(&app.queue)
    }
}

/// A route that is not named here needs a key.
fn audience(route: &str) -> Audience {
    match route {
        "/health" => Audience::Anyone,
        "/metrics" => Audience::Operators,
        _ if dashboard::FILES.iter().any(|(path, ..)| *path == route) => Audience::Anyone,
        _ => Audience::KeyHolders,
    }
}

/// Before each request, vllm-router tries a route of vLLM's own. That must not use up a key's rate.
fn is_metered(route: &str) -> bool {
    ![NO_ROUTE, STORED_RESPONSE].contains(&route)
}

/// These would drown out the rest, in the log and in the figures.
fn is_polled(route: &str) -> bool {
    matches!(route, "/health" | "/metrics") || route.starts_with("/dashboard/")
}

pub(crate) fn router(services: Services) -> Router {
    let app = App::new(services);
    let mut router = Router::new();
    for (path, kind, text) in dashboard::FILES {
        router = router.route(path, dashboard::file(kind, text));
    }
    for protocol in [
        Protocol::Chat,
        Protocol::Completions,
        Protocol::Responses,
        Protocol::Messages,
    ] {
        router = router.route(protocol.path(), generating(protocol));
    }
    for protocol in [DecisionProtocol::SystemOne, DecisionProtocol::OpenAi] {
        router = router.route(protocol.path(), deciding(protocol));
    }
    router
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics::scrape))
        .route("/dashboard/status", get(dashboard::status))
        .route("/dashboard/savings", get(dashboard::savings))
        .route("/v1/journal", get(journal::list))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route(
            STORED_RESPONSE,
            get(retrieve_response).delete(delete_response),
        )
        .route(
            "/v1/messages/count_tokens",
            computing(Protocol::Messages, App::count_tokens),
        )
        .route("/v1/feedback", post(heads::take_feedback))
        .route("/v1/heads", get(heads::list))
        .route("/v1/heads/{id}", delete(heads::forget))
        .route("/v1/heads/{id}/pin", heads::changing(Change::Pin))
        .route("/v1/heads/{id}/unpin", heads::changing(|_| Change::Unpin))
        .route(
            "/v1/heads/{id}/rollback",
            heads::changing(|_| Change::RollBack),
        )
        .route("/tokenize", computing(Protocol::Chat, App::tokenize))
        .route("/detokenize", computing(Protocol::Chat, App::detokenize))
        .fallback(async |method: Method, uri: Uri| {
            let hint = if uri.path().starts_with("/v1/") {
                ""
            } else {
                " The API is under /v1."
            };
            Failure::at(
                &uri,
                ApiError::new(
                    ErrorKind::NotFound,
                    format!("There is no route {method} {}.{hint}", uri.path()),
                ),
            )
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure::at(
                &uri,
                ApiError::new(
                    ErrorKind::WrongMethod,
                    format!("{} does not take {method}.", uri.path()),
                ),
            )
        })
        .layer(middleware::from_fn_with_state(
            app.clone(),
            exchange::around,
        ))
        .with_state(app)
}

impl App {
    fn new(services: Services) -> Self {
        Self {
            model: services.model,
            counters: services.counters.into(),
            routed_models: services.cascade.models().into(),
            cascade: Arc::new(services.cascade),
            trajectories: services.trajectories,
            ledger_folder: services.ledger_folder.map(Into::into),
            store: Arc::new(Store::new(STORE_BYTES)),
            access: Arc::new(services.access),
            queue: Arc::new(Queue::new(services.max_queue)),
            traffic: Arc::new(Traffic::new()),
            halt: services.halt,
            started: now(),
        }
    }

    fn recording(&self, exchange: &Exchange, path: &'static str, body: &[u8]) -> Option<Recording> {
        self.trajectories
            .as_ref()
            .map(|ledger| Recording::new(ledger, exchange, path, body))
    }
}

fn now() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs()
}

fn json_text(body: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.into()).into_response()
}

fn reply(outcome: Result<Value, ApiError>) -> Result<Json<Value>, Failure> {
    outcome
        .map(Json)
        .map_err(|error| Failure::of(Protocol::Chat, error))
}

fn generating(protocol: Protocol) -> MethodRouter<App> {
    post(
        move |State(app): State<App>, Extension(exchange): Current, body: Received| async move {
            app.generate(protocol, exchange, body)
                .await
                .map_err(|error| Failure::of(protocol, error))
        },
    )
}

fn deciding(protocol: DecisionProtocol) -> MethodRouter<App> {
    post(
        move |State(app): State<App>, Extension(exchange): Current, body: Received| async move {
            let reply = app
                .decide(protocol, &exchange, body)
                .await
                .map_err(|error| Failure::of_decision(protocol, error));
            (
                [(system_one::REQUEST_ID_HEADER, exchange.id.clone())],
                reply,
            )
        },
    )
}

/// A route that needs no model, only its tokenizer.
fn computing(
    protocol: Protocol,
    answer: fn(&App, &[u8]) -> Result<Value, ApiError>,
) -> MethodRouter<App> {
    post(move |State(app): State<App>, body: Received| async move {
        let compute = move || {
            body.open()
                .and_then(|(body, _ticket)| answer(&app, &body))
                .map(|value| value.to_string())
        };
        off_the_runtime(compute)
            .await
            .map(json_text)
            .map_err(|error| Failure::of(protocol, error))
    })
}

async fn retrieve_response(
    State(app): State<App>,
    Extension(exchange): Current,
    Id(id): Id,
) -> Result<Response, Failure> {
    app.store
        .response(&exchange.caller.scope, &id)
        .map(json_text)
        .map_err(|error| Failure::of(Protocol::Responses, error))
}

async fn delete_response(
    State(app): State<App>,
    Extension(exchange): Current,
    Id(id): Id,
) -> Result<Json<Value>, Failure> {
    reply(
        app.store
            .delete(&exchange.caller.scope, &id)
            .map(|()| json!({"id": id, "object": "response", "deleted": true})),
    )
}
