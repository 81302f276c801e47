//! Codecs between HTTP bodies and reflexd's queries and events. This crate does no I/O.
//!
//! Internal to reflexd. Its interface may change in any release.

mod blocks;
mod conversation;
mod error;
mod field;
pub mod messages;
pub mod openai;
mod options;
mod protocol;
pub mod responses;
pub mod tokens;

pub use error::ApiError;
pub use protocol::{Context, Decoded, Encoder, Protocol};
