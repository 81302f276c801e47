//! Finished responses, kept in memory for `previous_response_id`. The least recently used make room.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

use crate::ApiError;
use crate::field::Field;

const MAX_RESPONSES: usize = 10_000;

/// As JSON text, which is compact and easy to measure.
struct Stored {
    id: String,
    /// Only a caller with this one can find it.
    scope: String,
    response: String,
    /// Every item of the conversation, up to this response's last. Each has its own, so none depends on another.
    history: String,
}

pub struct Store {
    max_bytes: usize,
    /// Least recently used first.
    entries: Mutex<VecDeque<Stored>>,
}

fn unknown() -> String {
    "There is no such response. It is another key's, or was sent with `store: false`, deleted, dropped to make room or lost at a restart."
        .into()
}

impl Stored {
    fn is(&self, scope: &str, id: &str) -> bool {
        self.id == id && self.scope == scope
    }
}

impl Store {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, entries: Mutex::default() }
    }

    pub fn response(&self, scope: &str, id: &str) -> Result<String, ApiError> {
        self.read(scope, id, |stored| stored.response.clone()).ok_or_else(|| ApiError::new(404, unknown()))
    }

    pub fn delete(&self, scope: &str, id: &str) -> Result<(), ApiError> {
        let mut entries = self.lock();
        let index =
            entries.iter().position(|stored| stored.is(scope, id)).ok_or_else(|| ApiError::new(404, unknown()))?;
        entries.remove(index);
        Ok(())
    }

    pub(super) fn history(&self, scope: &str, id: &Field<'_>) -> Result<Vec<Value>, ApiError> {
        let history = self.read(scope, id.string()?, |stored| stored.history.clone());
        let missing = || ApiError {
            code: Some("previous_response_not_found"),
            ..ApiError::invalid("previous_response_id", unknown())
        };
        history.and_then(|history| serde_json::from_str(&history).ok()).ok_or_else(missing)
    }

    pub(super) fn insert(&self, scope: &str, id: &str, response: &Value, history: Vec<Value>) {
        let stored = Stored {
            id: id.to_owned(),
            scope: scope.to_owned(),
            response: response.to_string(),
            history: Value::Array(history).to_string(),
        };
        let bytes = |stored: &Stored| stored.response.len() + stored.history.len();
        // One that could never fit must not push all the others out.
        let Some(room) = self.max_bytes.checked_sub(bytes(&stored)) else { return };
        let mut entries = self.lock();
        let mut used: usize = entries.iter().map(bytes).sum();
        while (used > room || entries.len() >= MAX_RESPONSES)
            && let Some(oldest) = entries.pop_front()
        {
            used -= bytes(&oldest);
        }
        entries.push_back(stored);
    }

    fn read(&self, scope: &str, id: &str, read: impl FnOnce(&Stored) -> String) -> Option<String> {
        let mut entries = self.lock();
        let index = entries.iter().position(|stored| stored.is(scope, id))?;
        let stored = entries.remove(index)?;
        Some(read(entries.push_back_mut(stored)))
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Stored>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::Store;

    #[test]
    fn the_least_recently_used_make_room() {
        let store = Store::new(250);
        let insert = |id, bytes| store.insert("", id, &"x".repeat(bytes).into(), Vec::new());
        ["a", "b"].into_iter().for_each(|id| insert(id, 100));
        store.response("", "a").unwrap();
        insert("c", 100);
        insert("huge", 300);
        assert_eq!(["a", "b", "c", "huge"].map(|id| store.response("", id).is_ok()), [true, false, true, false]);
    }
}
