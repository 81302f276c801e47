//! Errors as replies, each in its route's protocol.

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use reflexd_chat::ApiError;
use reflexd_wire::Protocol;
use reflexd_wire::decisions::DecisionProtocol;
use serde_json::Value;

pub(super) struct Failure {
    status: u16,
    retry_after_s: Option<u32>,
    body: Value,
}

impl Failure {
    pub(super) fn of(protocol: Protocol, error: ApiError) -> Self {
        Self {
            status: reflexd_wire::http_status(error.kind),
            retry_after_s: error.retry_after_s,
            body: protocol.error_body(&error),
        }
    }

    pub(super) fn of_decision(protocol: DecisionProtocol, error: ApiError) -> Self {
        Self {
            status: reflexd_wire::http_status(error.kind),
            retry_after_s: error.retry_after_s,
            body: protocol.error_body(&error),
        }
    }

    pub(super) fn at(uri: &Uri, error: ApiError) -> Self {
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
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(self.body)).into_response();
        response.headers_mut().extend(
            self.retry_after_s
                .map(|seconds| (RETRY_AFTER, HeaderValue::from(seconds))),
        );
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
