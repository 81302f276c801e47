//! Runs blocking work on a thread of its own.

use reflexd_chat::{ApiError, ErrorKind};

/// Use this to parse, tokenize or compile. On the async runtime's own threads, such work would
/// hold up other clients' streams.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(_) => Err(ApiError::new(
            ErrorKind::Internal,
            "The server failed while handling the request.",
        )),
    }
}
