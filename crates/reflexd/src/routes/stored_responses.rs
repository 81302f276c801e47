//! The routes that retrieve and delete a stored response. Each sees only its caller's own.

use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use reflexd_wire::Protocol;
use serde_json::json;

use super::app::App;
use super::path_id::PathId;
use super::reply::{ErrorReply, JsonReply, json_text};
use super::request_context::Current;

pub(super) async fn retrieve(
    State(app): State<App>,
    Extension(context): Current,
    PathId(id): PathId,
) -> Result<Response, ErrorReply> {
    match app.store.response(&context.caller.scope, &id) {
        Ok(response) => Ok(json_text(response)),
        Err(error) => Err(ErrorReply::of(Protocol::Responses, error)),
    }
}

pub(super) async fn delete(
    State(app): State<App>,
    Extension(context): Current,
    PathId(id): PathId,
) -> JsonReply {
    app.store.delete(&context.caller.scope, &id)?;
    let reply = json!({"id": id, "object": "response", "deleted": true});
    Ok(Json(reply))
}
