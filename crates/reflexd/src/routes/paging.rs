//! The query of a route that lists rows a page at a time.

use axum::extract::rejection::QueryRejection;
use reflexd_chat::{ApiError, ErrorKind};

const DEFAULT_ROWS: u32 = 100;
const MAX_ROWS: u32 = 1000;

pub(super) fn bad_query(error: QueryRejection) -> ApiError {
    ApiError::new(ErrorKind::Invalid, format!("{}.", error.body_text()))
}

pub(super) fn page_size(limit: Option<u32>) -> Result<u32, ApiError> {
    let limit = limit.unwrap_or(DEFAULT_ROWS);
    if !(1..=MAX_ROWS).contains(&limit) {
        let message = format!("`limit` must be from 1 to {MAX_ROWS}.");
        return Err(ApiError::invalid("limit", message));
    }
    Ok(limit)
}
