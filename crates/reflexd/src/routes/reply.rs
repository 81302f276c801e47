//! Requests and replies of JSON, and errors in the shape of their route's protocol.

use axum::Json;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use reflexd_cascade::run_blocking;
use reflexd_chat::ApiError;
use reflexd_http::RequestBody;
use reflexd_wire::Protocol;
use reflexd_wire::decisions::DecisionProtocol;
use serde::Serialize;
use serde_json::{Value, json};

pub(super) type JsonReply = Result<Json<Value>, ErrorReply>;

/// Decodes a small body on a thread that may block.
pub(super) async fn decode<T: Send + 'static>(
    body: RequestBody,
    decode: impl FnOnce(&[u8]) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    run_blocking(move || {
        let (bytes, _permit) = body.open()?;
        decode(&bytes)
    })
    .await
}

/// Replies with `content`, whose member `object` says what kind of thing it is.
pub(super) fn object(kind: &str, content: impl Serialize) -> JsonReply {
    let mut body = json!(content);
    body["object"] = json!(kind);
    Ok(Json(body))
}

/// Replies with JSON that is already written out.
pub(super) fn json_text(body: String) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

pub(super) struct ErrorReply {
    status: u16,
    retry_after_s: Option<u32>,
    is_permanent: bool,
    body: Value,
}

impl ErrorReply {
    fn new(error: &ApiError, body: Value) -> Self {
        Self {
            status: reflexd_wire::http_status(error.kind),
            retry_after_s: error.retry_after_s,
            is_permanent: error.is_permanent,
            body,
        }
    }

    pub(super) fn of(protocol: Protocol, error: ApiError) -> Self {
        Self::new(&error, protocol.error_body(&error))
    }

    pub(super) fn of_decision(protocol: DecisionProtocol, error: ApiError) -> Self {
        Self::new(&error, protocol.error_body(&error))
    }

    /// Guesses the protocol from the path, for an error that comes before any handler runs.
    pub(super) fn at(uri: &Uri, error: ApiError) -> Self {
        let path = uri.path();
        if path.contains(DecisionProtocol::SystemOne.path()) {
            Self::of_decision(DecisionProtocol::SystemOne, error)
        } else if path.contains(Protocol::Messages.path()) {
            Self::of(Protocol::Messages, error)
        } else {
            Self::from(error)
        }
    }
}

/// Routes that belong to no protocol give their errors the shape of OpenAI's.
impl From<ApiError> for ErrorReply {
    fn from(error: ApiError) -> Self {
        Self::of(Protocol::Chat, error)
    }
}

impl IntoResponse for ErrorReply {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(self.body)).into_response();
        let headers = response.headers_mut();
        if let Some(seconds) = self.retry_after_s {
            headers.insert(RETRY_AFTER, HeaderValue::from(seconds));
        }
        // The clients of OpenAI and Anthropic obey this before they look at the status.
        if self.is_permanent {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
