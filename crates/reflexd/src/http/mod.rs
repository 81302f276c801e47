//! The routes.

mod delivery;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, PathRejection};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use reflexd_wire::ApiError;
use reflexd_wire::openai::{self, Delivery, Encoder, Endpoint};
use serde_json::{Value, json};

use crate::local::LocalModel;

const MAX_BODY_MIB: usize = 32;

/// The name that means the served model, whichever it is.
const LOCAL: &str = "local";

#[derive(Clone)]
struct App {
    model: Arc<LocalModel>,
    started: u64,
}

pub(crate) fn router(model: Arc<LocalModel>) -> Router {
    Router::new()
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(retrieve_model))
        .route("/v1/chat/completions", post(|app, body| complete(Endpoint::Chat, app, body)))
        .route("/v1/completions", post(|app, body| complete(Endpoint::Completions, app, body)))
        .fallback(async |method: Method, uri: Uri| {
            Failure(ApiError::new(404, format!("There is no route {method} {}. The API is under /v1.", uri.path())))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure(ApiError::new(405, format!("{} does not take {method}.", uri.path())))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_MIB << 20))
        .with_state(App { model, started: now() })
}

/// An error, sent in OpenAI's shape.
struct Failure(ApiError);

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.0.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, Json(openai::error_body(&self.0))).into_response()
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl App {
    fn describe(&self, id: &str) -> Value {
        openai::model_body(id, self.started, self.model.limits.context)
    }
}

async fn list_models(State(app): State<App>) -> Json<Value> {
    Json(openai::list_body(vec![app.describe(&app.model.name), app.describe(LOCAL)]))
}

async fn retrieve_model(
    State(app): State<App>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Failure> {
    match id {
        Ok(Path(id)) if id == LOCAL || id == app.model.name => Ok(Json(app.describe(&id))),
        _ => {
            let error = ApiError::invalid("model", "There is no such model. /v1/models lists those that are served.");
            Err(Failure(ApiError { status: 404, code: Some("model_not_found"), ..error }))
        }
    }
}

async fn complete(
    endpoint: Endpoint,
    State(app): State<App>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, Failure> {
    let body = body.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(413, format!("The request body is over {MAX_BODY_MIB} MiB.")),
        status => ApiError::new(status.as_u16(), rejection.body_text()),
    })?;
    // Parsing and tokenizing a long prompt would hold up other clients' streams.
    let start = tokio::task::spawn_blocking(move || {
        let (query, delivery) = endpoint.decode(&body, app.model.default_sampling.clone())?;
        let events = app.model.respond(&query, endpoint.prompt_field())?;
        Ok::<_, ApiError>((events, Encoder::new(endpoint, delivery, &query, &app.model.name, now()), delivery))
    });
    let (events, encoder, delivery) =
        start.await.map_err(|_| ApiError::new(500, "The request could not be prepared."))??;
    match delivery {
        Delivery::Whole => delivery::whole(events, encoder).await,
        Delivery::Streamed { .. } => Ok(delivery::streamed(events, encoder)),
    }
}
