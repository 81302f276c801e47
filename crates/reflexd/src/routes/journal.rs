//! The ledger's rows over HTTP. A key sees its own, and an operator all.

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use jiff::civil::Date;
use reflexd_cascade::{LedgerReader, StoreError, run_blocking};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::Caller;
use serde::Deserialize;
use serde_json::json;

use super::app::App;
use super::paging::{bad_query, page_size};
use super::reply::JsonReply;
use super::request_context::Current;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Page {
    limit: Option<u32>,
    before: Option<i64>,
}

/// Runs `read` on a thread that may block, over the rows that the caller may see.
pub(super) async fn read_ledger<T: Send + 'static>(
    app: &App,
    caller: &Caller,
    since: Option<Date>,
    read: impl FnOnce(&LedgerReader) -> Result<T, StoreError> + Send + 'static,
) -> Result<T, ApiError> {
    let Some(folder) = app.ledger_folder.clone() else {
        let message = "This server keeps no ledger, since it has no --state-dir.";
        return Err(ApiError::new(ErrorKind::Conflict, message));
    };
    let only_key = (!caller.is_operator).then(|| caller.name.clone());
    run_blocking(move || {
        let reader = LedgerReader::open(&folder, since, only_key).map_err(unreadable)?;
        read(&reader).map_err(unreadable)
    })
    .await
}

fn unreadable(error: StoreError) -> ApiError {
    tracing::error!("cannot read the ledger: {error}");
    let message = "The ledger cannot be read. The server's log says why.";
    ApiError::new(ErrorKind::Internal, message)
}

pub(super) async fn list(
    State(app): State<App>,
    Extension(context): Current,
    page: Result<Query<Page>, QueryRejection>,
) -> JsonReply {
    let Query(page) = page.map_err(bad_query)?;
    let limit = page_size(page.limit)?;

    // One row beyond the limit tells whether there are more.
    let before = page.before.unwrap_or(i64::MAX);
    let read = move |reader: &LedgerReader| reader.latest_entries(before, limit + 1);
    let mut rows = read_ledger(&app, &context.caller, None, read).await?;
    let has_more = rows.len() > limit as usize;
    rows.truncate(limit as usize);

    let reply = json!({"object": "list", "data": rows, "has_more": has_more});
    Ok(Json(reply))
}
