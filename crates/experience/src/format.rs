//! The file that holds the runs.

use reflexd_chat::Privacy;
use reflexd_database::Format;
use rusqlite::types::Type;

pub(crate) const FORMAT: Format = Format {
    file: "runs.sqlite",
    description: "store of runs",
    magic: *b"RFXR",
    schema: include_str!("schema.sql"),
    oldest_version: 1,
    migrations: &[],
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
