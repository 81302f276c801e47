//! Stands before every route: it checks the key, opens the request's context and obeys a halt.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use reflexd_http::lingering;

use super::app::App;
use super::reply::ErrorReply;
use super::request_context::RequestContext;
use super::rules::{NO_ROUTE, rules_of};
use super::run_names::{RUN_HEADER, header_value};

const REQUEST_ID_HEADER: HeaderName = HeaderName::from_static("x-request-id");

pub(super) async fn around(State(app): State<App>, request: Request, next: Next) -> Response {
    let mut request = request.map(lingering);
    let matched_path = request.extensions().get();
    let route = matched_path.map_or(NO_ROUTE, MatchedPath::as_str);
    let admission = app.access.admit(&request, rules_of(route));

    let context = RequestContext::new(
        admission.caller,
        request.method(),
        route,
        app.stats,
        app.cascade,
    );
    let context = Arc::new(context);
    request.extensions_mut().insert(Arc::clone(&context));

    let uri = request.uri().clone();
    let mut response = match admission.refusal {
        Some(error) => ErrorReply::at(&uri, error).into_response(),
        None => tokio::select! {
            biased;
            error = app.halt.triggered() => ErrorReply::at(&uri, error).into_response(),
            response = next.run(request) => response,
        },
    };

    context.record_status(response.status().as_u16());
    if let Ok(id) = HeaderValue::from_str(&context.id) {
        response.headers_mut().insert(REQUEST_ID_HEADER, id);
    }
    if let Some(run) = context.run.get().and_then(|run| header_value(run)) {
        response.headers_mut().insert(RUN_HEADER, run);
    }
    response
}
