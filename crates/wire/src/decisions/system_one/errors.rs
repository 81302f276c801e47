//! Encodes errors. A body that breaks the schema has a status and a shape of its own.

use reflexd_chat::{ApiError, ErrorKind, OVERFLOW, PathSegment};
use serde_json::{Value, json};

use crate::field::MISSING;
use crate::status::http_status;

/// Marks an error of decoding as a breach of the schema. A request that only asks for too much has
/// an error with a code, and that keeps its 400.
pub(crate) fn classify(mut error: ApiError) -> ApiError {
    if error.kind == ErrorKind::Invalid && error.code.is_none() {
        error.kind = ErrorKind::BreaksSchema;
    }
    error
}

pub(crate) fn error_body(error: &ApiError) -> Value {
    if error.kind == ErrorKind::BreaksSchema {
        return schema_error_body(error);
    }
    let kind = if error.code == Some(OVERFLOW) {
        "max_tokens_exceeded"
    } else if http_status(error.kind) < 500 {
        "api_usage_error"
    } else {
        "server_error"
    };
    json!({"detail": {"error_type": kind, "message": error.message}})
}

fn schema_error_body(error: &ApiError) -> Value {
    let mut location = vec![json!("body")];
    for segment in &error.field {
        location.push(match segment {
            PathSegment::Member(name) => json!(name),
            PathSegment::Item(index) => json!(index),
        });
    }
    let kind = if error.field.is_empty() {
        "json_invalid"
    } else if error.message.ends_with(&format!("` {MISSING}.")) {
        "missing"
    } else {
        "value_error"
    };
    json!({"detail": [{"loc": location, "msg": error.message, "type": kind}]})
}
