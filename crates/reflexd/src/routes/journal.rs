//! The ledger's rows over HTTP. A key sees its own, and an operator all.

use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::{Extension, Json};
use jiff::civil::Date;
use reflexd_cascade::{Journal, StoreError, off_the_runtime};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_wire::Caller;
use serde::Deserialize;
use serde_json::{Value, json};

use super::exchange::Current;
use super::{App, Failure, reply};

const DEFAULT_ROWS: u32 = 100;
const MAX_ROWS: u32 = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Page {
    limit: Option<u32>,
    before: Option<i64>,
}

impl App {
    pub(super) async fn read_journal<T: Send + 'static>(
        &self,
        caller: &Caller,
        since: Option<Date>,
        read: impl FnOnce(&Journal) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let missing = || {
            ApiError::new(
                ErrorKind::Conflict,
                "This server keeps no ledger, since it has no --state-dir.",
            )
        };
        let (folder, key) = (
            self.ledger_folder.clone().ok_or_else(missing)?,
            (!caller.is_operator).then(|| caller.name.clone()),
        );
        off_the_runtime(move || {
            Journal::open(&folder, since, key)
                .and_then(|journal| read(&journal))
                .map_err(|error| {
                    tracing::error!("cannot read the ledger: {error}");
                    ApiError::new(
                        ErrorKind::Internal,
                        "The ledger cannot be read. The server's log says why.",
                    )
                })
        })
        .await
    }
}

pub(super) async fn list(
    State(app): State<App>,
    Extension(exchange): Current,
    page: Result<Query<Page>, QueryRejection>,
) -> Result<Json<Value>, Failure> {
    let list = async {
        let Query(Page { limit, before }) = page.map_err(|error| {
            ApiError::new(ErrorKind::Invalid, format!("{}.", error.body_text()))
        })?;
        let limit =
            Some(limit.unwrap_or(DEFAULT_ROWS)).filter(|limit| (1..=MAX_ROWS).contains(limit));
        let limit = limit.ok_or_else(|| {
            ApiError::invalid("limit", format!("`limit` must be from 1 to {MAX_ROWS}."))
        })?;
        let read = move |journal: &Journal| journal.latest(before.unwrap_or(i64::MAX), limit + 1);
        let mut rows = app.read_journal(&exchange.caller, None, read).await?;
        let has_more = rows.len() > limit as usize;
        rows.truncate(limit as usize);
        Ok(json!({"object": "list", "data": rows, "has_more": has_more}))
    };
    reply(list.await)
}
