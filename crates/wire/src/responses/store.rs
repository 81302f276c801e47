//! Finished responses, kept in memory for `previous_response_id`. The least recently used make room.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use reflexd_chat::{ApiError, ErrorKind};
use serde_json::Value;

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
        Self {
            max_bytes,
            entries: Mutex::default(),
        }
    }

    pub fn response(&self, scope: &str, id: &str) -> Result<String, ApiError> {
        self.read(scope, id, |stored| stored.response.clone())
            .ok_or_else(|| ApiError::new(ErrorKind::NotFound, unknown()))
    }

    pub fn delete(&self, scope: &str, id: &str) -> Result<(), ApiError> {
        let mut entries = self.lock();
        let index = entries
            .iter()
            .position(|stored| stored.is(scope, id))
            .ok_or_else(|| ApiError::new(ErrorKind::NotFound, unknown()))?;
        entries.remove(index);
        Ok(())
    }

    /// Of the history of a response, or zero if there is no such one.
    pub(crate) fn footprint(&self, scope: &str, id: &str) -> Result<usize, ApiError> {
        self.read(scope, id, |stored| {
            crate::footprint(stored.history.as_bytes())
        })
        .unwrap_or(Ok(0))
    }

    pub(super) fn history(&self, scope: &str, id: &Field<'_>) -> Result<Vec<Value>, ApiError> {
        let history = self.read(scope, id.string()?, |stored| stored.history.clone());
        let missing = || ApiError {
            code: Some("previous_response_not_found"),
            ..ApiError::invalid("previous_response_id", unknown())
        };
        history
            .and_then(|history| serde_json::from_str(&history).ok())
            .ok_or_else(missing)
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
        let Some(room) = self.max_bytes.checked_sub(bytes(&stored)) else {
            return;
        };
        let mut entries = self.lock();
        let mut used: usize = entries.iter().map(bytes).sum();
        while used > room || entries.len() >= MAX_RESPONSES {
            let weight = |each: &Stored| if used > room { bytes(each) } else { 1 };
            let Some(oldest) = oldest_of_the_largest_scope(&entries, weight)
                .and_then(|index| entries.remove(index))
            else {
                break;
            };
            used -= bytes(&oldest);
        }
        entries.push_back(stored);
    }

    fn read<T>(&self, scope: &str, id: &str, read: impl FnOnce(&Stored) -> T) -> Option<T> {
        let mut entries = self.lock();
        let index = entries.iter().position(|stored| stored.is(scope, id))?;
        let stored = entries.remove(index)?;
        Some(read(entries.push_back_mut(stored)))
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Stored>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// So that one key cannot push out all that the others have.
fn oldest_of_the_largest_scope(
    entries: &VecDeque<Stored>,
    weight: impl Fn(&Stored) -> usize,
) -> Option<usize> {
    let mut shares: HashMap<&str, usize> = HashMap::new();
    entries
        .iter()
        .for_each(|stored| *shares.entry(&stored.scope).or_default() += weight(stored));
    let (largest, _) = shares.into_iter().max_by_key(|(_, share)| *share)?;
    entries.iter().position(|stored| stored.scope == largest)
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
        assert_eq!(
            ["a", "b", "c", "huge"].map(|id| store.response("", id).is_ok()),
            [true, false, true, false]
        );
    }

    #[test]
    fn a_scope_that_stores_much_pushes_out_its_own() {
        let store = Store::new(250);
        for (scope, id, bytes) in [
            ("quiet", "a", 10),
            ("busy", "b", 100),
            ("busy", "c", 100),
            ("busy", "d", 100),
        ] {
            store.insert(scope, id, &"x".repeat(bytes).into(), Vec::new());
        }
        assert!(store.response("quiet", "a").is_ok() && store.response("busy", "b").is_err());
    }
}
