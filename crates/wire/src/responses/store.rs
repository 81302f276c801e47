//! What `previous_response_id` needs of a server. The server holds the responses, and this crate
//! only writes and reads their text.

use reflexd_chat::ApiError;
use serde_json::Value;

use crate::field::{Field, footprint};

pub const NO_SUCH_RESPONSE: &str = "There is no such response. It is another key's, or was sent \
    with `store: false`, deleted, dropped to make room or lost at a restart.";

/// A finished response, as JSON text, which is compact and easy to measure.
pub struct StoredResponse {
    pub id: String,
    /// Only a caller with this scope can find it.
    pub scope: String,
    pub response: String,
    /// Every item of the conversation, up to this response's last. Each response has its own copy,
    /// so none depends on another.
    pub history: String,
}

pub trait ResponseStore: Send + Sync {
    fn history(&self, scope: &str, id: &str) -> Option<String>;

    fn insert(&self, response: StoredResponse);
}

/// For those who decode requests without serving them.
pub struct NoStore;

impl ResponseStore for NoStore {
    fn history(&self, _: &str, _: &str) -> Option<String> {
        None
    }

    fn insert(&self, _: StoredResponse) {}
}

/// The memory that a response's history takes once it is parsed, or zero for an unknown response.
pub(crate) fn history_footprint(
    store: &dyn ResponseStore,
    scope: &str,
    id: &str,
) -> Result<usize, ApiError> {
    match store.history(scope, id) {
        Some(history) => footprint(history.as_bytes()),
        None => Ok(0),
    }
}

pub(super) fn history(
    store: &dyn ResponseStore,
    scope: &str,
    id: &Field<'_>,
) -> Result<Vec<Value>, ApiError> {
    let history = store.history(scope, id.string()?);
    let items = history.and_then(|history| serde_json::from_str(&history).ok());
    items.ok_or_else(|| ApiError {
        code: Some("previous_response_not_found"),
        ..ApiError::invalid("previous_response_id", NO_SUCH_RESPONSE)
    })
}
