//! The routes. Every request loses the prefix that names its run, passes through
//! `middleware::around`, and then reaches one of the handlers that `router` lists.

mod adapters;
mod advice;
mod app;
mod curator;
mod dashboard;
mod dashboard_files;
mod decisions;
mod delivery;
mod embeddings;
mod feedback;
mod generation;
mod heads;
mod item_store;
mod journal;
mod metrics;
mod middleware;
mod models;
mod paging;
mod path_id;
mod preparation;
mod recording;
mod recording_encoder;
mod reply;
mod request_context;
mod response_store;
mod rules;
mod run_names;
mod runs;
mod served_models;
mod stats;
mod stored_responses;
mod tasks;
mod tokens;
mod work;

use axum::http::{Method, Uri};
use axum::middleware::{from_fn_with_state, map_request};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use reflexd_cascade::HeadChange;
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::Protocol;
use reflexd_wire::decisions::DecisionProtocol;
use serde_json::json;

use self::app::App;
pub(crate) use self::app::Services;
use self::reply::ErrorReply;
use self::rules::STORED_RESPONSE;
pub(crate) use self::served_models::ServedModels;

pub(crate) fn router(services: Services) -> Router {
    let app = App::new(services);
    let mut router = Router::new();
    for file in dashboard_files::FILES {
        router = router.route(file.path, file.route());
    }
    for protocol in [
        Protocol::Chat,
        Protocol::Completions,
        Protocol::Responses,
        Protocol::Messages,
        Protocol::Infill,
    ] {
        router = router.route(protocol.path(), generation::route(protocol));
    }
    for protocol in [DecisionProtocol::SystemOne, DecisionProtocol::OpenAi] {
        router = router.route(protocol.path(), decisions::route(protocol));
    }

    let routes = router
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics::scrape))
        .route("/dashboard/status", get(dashboard::status))
        .route("/dashboard/savings", get(dashboard::savings))
        .route("/v1/journal", get(journal::list))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route(adapters::LOAD, post(adapters::load))
        .route(adapters::UNLOAD, post(adapters::unload))
        .route(
            STORED_RESPONSE,
            get(stored_responses::retrieve).delete(stored_responses::delete),
        )
        .route(
            "/v1/messages/count_tokens",
            tokens::route(Protocol::Messages, tokens::count),
        )
        .route(
            "/v1/responses/input_tokens",
            tokens::route(Protocol::Responses, tokens::count_input),
        )
        .route("/v1/embeddings", post(embeddings::create))
        .route("/v1/feedback", post(feedback::take))
        .route("/v1/runs", get(runs::list))
        .route("/v1/runs/{*id}", get(runs::show).delete(runs::delete))
        .merge(tasks::routes())
        .route("/v1/advice", get(advice::give))
        .route("/v1/heads", get(heads::list))
        .route("/v1/heads/{id}", delete(heads::forget))
        .route("/v1/heads/{id}/pin", heads::route(HeadChange::Pin))
        .route("/v1/heads/{id}/unpin", heads::route(|_| HeadChange::Unpin))
        .route(
            "/v1/heads/{id}/rollback",
            heads::route(|_| HeadChange::RollBack),
        )
        .route("/tokenize", tokens::route(Protocol::Chat, tokens::tokenize))
        .route(
            "/detokenize",
            tokens::route(Protocol::Chat, tokens::detokenize),
        )
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(from_fn_with_state(app.clone(), middleware::around))
        .with_state(app);

    // A router's layers run after it has chosen a route, so the prefix needs a router of its own.
    Router::new()
        .fallback_service(routes)
        .layer(map_request(run_names::strip_prefix))
}

async fn no_such_route(method: Method, uri: Uri) -> ErrorReply {
    let path = uri.path();
    let hint = if path.starts_with("/v1/") {
        ""
    } else {
        " The API is under /v1."
    };
    let message = format!("There is no route {method} {path}.{hint}");
    ErrorReply::at(&uri, ApiError::new(ErrorKind::NotFound, message))
}

async fn wrong_method(method: Method, uri: Uri) -> ErrorReply {
    let message = format!("{} does not take {method}.", uri.path());
    ErrorReply::at(&uri, ApiError::new(ErrorKind::WrongMethod, message))
}
