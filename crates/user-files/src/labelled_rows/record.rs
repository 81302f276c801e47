//! One row of a file, whether that is JSON lines or CSV.

use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

const INVISIBLE: [char; 4] = ['\u{ad}', '\u{200b}', '\u{2060}', '\u{feff}'];
const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];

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
    let visible = name
        .replace(INVISIBLE, "")
        .replace(NO_BREAK_SPACES, " ")
        .replace("\r\n", "\n");
    visible.trim().nfc().collect::<String>().to_lowercase()
}
