//! Runs work that blocks on a thread of its own.

/// Parsing, tokenizing or compiling on the runtime's own threads would hold up other clients' streams.
use reflexd_chat::{ApiError, ErrorKind};

pub async fn off_the_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(|_| {
        ApiError::new(
            ErrorKind::Internal,
            "The server failed while handling the request.",
        )
    })?
}
