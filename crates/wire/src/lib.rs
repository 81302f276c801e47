//! Codecs between HTTP bodies and reflexd's queries and events. This crate does no I/O.
//!
//! Internal to reflexd. Its interface may change in any release.

mod error;
mod field;
pub mod openai;

pub use error::ApiError;
