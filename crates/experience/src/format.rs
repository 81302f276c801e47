//! The file that holds the runs, and the forms that values have in it.

use jiff::Timestamp;
use reflexd_chat::Privacy;
use reflexd_database::Format;
use rusqlite::Row;
use rusqlite::types::Type;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) const FORMAT: Format = Format {
    file: "runs.sqlite",
    description: "store of runs",
    magic: *b"RFXR",
    schema: concat!(include_str!("schema.sql"), include_str!("playbooks.sql")),
    oldest_version: 1,
    migrations: &[concat!(
        "ALTER TABLE steps ADD fresh_token_usd REAL;",
        "ALTER TABLE steps ADD cached_token_usd REAL;",
        include_str!("playbooks.sql"),
    )],
};

/// The error for stored bytes that make no sense, which tells the user that the file is damaged.
pub(crate) fn damaged(
    cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, Type::Blob, cause.into())
}

/// The error for a value that cannot be turned into bytes to store.
pub(crate) fn unstorable(
    cause: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> rusqlite::Error {
    rusqlite::Error::ToSqlConversionFailure(cause.into())
}

/// A number that no release has written counts as the strictest.
pub(crate) fn stored_privacy(number: i64) -> Privacy {
    match number {
        0 => Privacy::Open,
        1 => Privacy::LocalModel,
        _ => Privacy::LocalPolicy,
    }
}

pub(crate) fn now() -> i64 {
    Timestamp::now().as_millisecond()
}

pub(crate) fn time_text(milliseconds: i64) -> String {
    let time = Timestamp::from_millisecond(milliseconds);
    time.unwrap_or_default().to_string()
}

pub(crate) fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(unstorable)
}

pub(crate) fn from_json<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(column)?).map_err(damaged)
}
