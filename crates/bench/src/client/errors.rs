//! Says in one short line why a request failed.

use std::error::Error;

use reflexd_wire::upstream::error_message;
use reqwest::{Response, StatusCode};
use serde_json::Value;

use super::KEY_VARIABLE;

const MAX_QUOTED_CHARACTERS: usize = 300;

/// Why a request failed. Reports count equal messages together.
pub(crate) type RequestError = String;

/// The innermost error names the cause, and the outer ones only the request.
pub(super) fn root_cause(mut error: &dyn Error) -> RequestError {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// Cuts a server's text short and blanks its control characters, so that it can neither fill the
/// terminal nor steer it.
pub(super) fn sanitized(text: &str) -> String {
    let start: String = text.trim().chars().take(MAX_QUOTED_CHARACTERS).collect();
    start.replace(char::is_control, " ")
}

pub(super) async fn check_status(response: Response) -> Result<Response, RequestError> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }

    let body = response.text().await.unwrap_or_default();
    let message = match serde_json::from_str(&body) {
        Ok(json) => error_message(&json),
        Err(_) => body,
    };
    let mut error = format!("status {}: {}", status.as_u16(), sanitized(&message));
    if status == StatusCode::UNAUTHORIZED {
        error += &format!("; set {KEY_VARIABLE}");
    }
    Err(error)
}

/// A body or an event can report an error even though the status was a success.
pub(super) fn check_body(body: &Value) -> Result<(), RequestError> {
    if body["error"].is_null() {
        Ok(())
    } else {
        Err(sanitized(&error_message(body)))
    }
}
