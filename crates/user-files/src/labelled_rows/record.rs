//! One row of a file, whether that is JSON lines or CSV.

use reflexd_wire::decisions::normalize_text;
use serde_json::Value;

pub(super) struct Record {
    pub(super) line: usize,
    /// The cells in their order, each with its column's normalized name.
    pub(super) members: Vec<(String, Value)>,
}

impl Record {
    pub(super) fn get(&self, wanted: &str) -> Option<&Value> {
        let (_, value) = self.members.iter().find(|(name, _)| name == wanted)?;
        Some(value)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.members.iter().map(|(name, _)| name)
    }
}

/// Makes names equal that differ only in case, or in characters that nobody sees.
pub(super) fn normalize(name: &str) -> String {
    normalize_text(name).to_lowercase()
}
