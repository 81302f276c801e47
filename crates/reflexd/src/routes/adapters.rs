//! The routes by which an operator loads and unloads adapters.

use axum::Json;
use axum::extract::State;
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_http::RequestBody;
use reflexd_wire::adapters::{decode_load, decode_unload};
use serde_json::json;

use super::app::App;
use super::reply::{JsonReply, decode};

pub(super) const LOAD: &str = "/v1/load_lora_adapter";
pub(super) const UNLOAD: &str = "/v1/unload_lora_adapter";

pub(super) async fn load(State(app): State<App>, body: RequestBody) -> JsonReply {
    check_not_open(&app)?;
    let load = decode(body, decode_load).await?;
    let name = load.name.clone();
    app.models.adapters.load(load).await?;
    Ok(Json(json!({"id": name, "object": "model", "loaded": true})))
}

pub(super) async fn unload(State(app): State<App>, body: RequestBody) -> JsonReply {
    check_not_open(&app)?;
    let name = decode(body, decode_unload).await?;
    app.models.adapters.unload(&name)?;
    Ok(Json(
        json!({"id": name, "object": "model", "deleted": true}),
    ))
}

/// Without keys anyone is an operator, but strangers must not choose the files that are read.
fn check_not_open(app: &App) -> Result<(), ApiError> {
    if app.access.is_open_to_strangers() {
        let message = "Other machines can reach this server without a key, \
                       so adapters can be changed only with --lora. Set --operator-key.";
        return Err(ApiError::new(ErrorKind::Forbidden, message));
    }
    Ok(())
}
