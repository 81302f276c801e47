//! The routes.

mod delivery;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::body::{Body, Bytes};
use axum::extract::rejection::{BytesRejection, PathRejection};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use reflexd_wire::responses::Store;
use reflexd_wire::{ApiError, Context, Decoded, Protocol, messages, openai, tokens};
use serde_json::{Value, json};

use crate::local::LocalModel;

const MAX_BODY_MIB: usize = 32;

/// For responses that a later request may continue.
const STORE_BYTES: usize = 128 << 20;

/// The name that means the served model, whichever it is.
const LOCAL: &str = "local";

type Received = Result<Bytes, BytesRejection>;
type Id = Result<Path<String>, PathRejection>;

#[derive(Clone)]
struct App {
    model: Arc<LocalModel>,
    store: Arc<Store>,
    started: u64,
}

pub(crate) fn router(model: Arc<LocalModel>) -> Router {
    Router::new()
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*id}", get(retrieve_model))
        .route("/v1/chat/completions", generating(Protocol::Chat))
        .route("/v1/completions", generating(Protocol::Completions))
        .route("/v1/responses", generating(Protocol::Responses))
        .route("/v1/responses/{id}", get(retrieve_response).delete(delete_response))
        .route("/v1/messages", generating(Protocol::Messages))
        .route("/v1/messages/count_tokens", computing(Protocol::Messages, App::count_tokens))
        .route("/tokenize", computing(Protocol::Chat, App::tokenize))
        .route("/detokenize", computing(Protocol::Chat, App::detokenize))
        .fallback(async |method: Method, uri: Uri| {
            Failure::at(&uri, 404, format!("There is no route {method} {}. The API is under /v1.", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            Failure::at(&uri, 405, format!("{} does not take {method}.", uri.path()))
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_MIB << 20))
        .with_state(App { model, store: Arc::new(Store::new(STORE_BYTES)), started: now() })
}

/// An error, sent in a protocol's shape.
struct Failure(Protocol, ApiError);

impl Failure {
    fn at(uri: &Uri, status: u16, message: String) -> Self {
        Self(
            if uri.path().contains("/v1/messages") { Protocol::Messages } else { Protocol::Chat },
            ApiError::new(status, message),
        )
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(protocol, error) = self;
        let status = StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, Json(protocol.error_body(&error))).into_response()
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn json_text(body: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.into()).into_response()
}

/// Parsing, tokenizing or compiling on the runtime's own threads would hold up other clients' streams.
async fn off_the_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| ApiError::new(500, "The server failed while handling the request."))?
}

fn accept(body: Received) -> Result<Bytes, ApiError> {
    body.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(413, format!("The request body is over {MAX_BODY_MIB} MiB.")),
        status => ApiError::new(status.as_u16(), rejection.body_text()),
    })
}

fn generating(protocol: Protocol) -> MethodRouter<App> {
    post(move |State(app): State<App>, body: Received| async move {
        app.generate(protocol, body).await.map_err(|error| Failure(protocol, error))
    })
}

/// A route that needs no model, only its tokenizer.
fn computing(protocol: Protocol, answer: fn(&App, &[u8]) -> Result<Value, ApiError>) -> MethodRouter<App> {
    post(move |State(app): State<App>, body: Received| async move {
        let text = off_the_runtime(move || answer(&app, &accept(body)?).map(|value| value.to_string()));
        text.await.map(json_text).map_err(|error| Failure(protocol, error))
    })
}

impl App {
    fn describe(&self, id: &str) -> Value {
        openai::model_body(id, self.started, self.model.limits.context)
    }

    fn decode(&self, protocol: Protocol, body: &[u8]) -> Result<Decoded, ApiError> {
        let model = &self.model;
        protocol.decode(
            body,
            &Context { model: &model.name, now: now(), sampling: &model.default_sampling, store: &self.store },
        )
    }

    async fn generate(self, protocol: Protocol, body: Received) -> Result<Response, ApiError> {
        let start = move || {
            let Decoded { query, is_streamed, encoder } = self.decode(protocol, &accept(body)?)?;
            Ok((self.model.respond(&query, protocol)?, is_streamed, encoder))
        };
        match off_the_runtime(start).await? {
            (events, true, encoder) => Ok(delivery::streamed(events, encoder)),
            (events, false, encoder) => delivery::whole(protocol, events, encoder).await,
        }
    }

    fn count_tokens(&self, body: &[u8]) -> Result<Value, ApiError> {
        let prompt = self.decode(Protocol::Messages, body)?.query.prompts.remove(0);
        Ok(messages::count_body(self.model.tokenize(&tokens::Tokenize::Prompt(prompt), "messages")?.len()))
    }

    fn tokenize(&self, body: &[u8]) -> Result<Value, ApiError> {
        let (input, field) = tokens::decode_tokenize(body)?;
        Ok(tokens::tokens_body(&self.model.tokenize(&input, field)?, self.model.limits.context))
    }

    fn detokenize(&self, body: &[u8]) -> Result<Value, ApiError> {
        Ok(tokens::text_body(&self.model.detokenize(&tokens::decode_detokenize(body)?)?))
    }
}

async fn list_models(State(app): State<App>) -> Json<Value> {
    Json(openai::list_body(vec![app.describe(&app.model.name), app.describe(LOCAL)]))
}

async fn retrieve_model(State(app): State<App>, id: Id) -> Result<Json<Value>, Failure> {
    match id {
        Ok(Path(id)) if id == LOCAL || id == app.model.name => Ok(Json(app.describe(&id))),
        _ => {
            let error = ApiError::invalid("model", "There is no such model. /v1/models lists those that are served.");
            Err(Failure(Protocol::Chat, ApiError { status: 404, code: Some("model_not_found"), ..error }))
        }
    }
}

async fn retrieve_response(State(app): State<App>, id: Id) -> Result<Response, Failure> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    app.store.response(&id).map(json_text).map_err(|error| Failure(Protocol::Responses, error))
}

async fn delete_response(State(app): State<App>, id: Id) -> Result<Json<Value>, Failure> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    app.store.delete(&id).map_err(|error| Failure(Protocol::Responses, error))?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
