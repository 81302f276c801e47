//! Codecs between HTTP bodies and reflexd's queries and events. This crate does no I/O.
//!
//! Internal to reflexd. Its interface may change in any release.

mod blocks;
mod cache_report;
mod caller;
mod content;
mod conversation;
pub mod decisions;
pub mod feedback;
mod field;
pub mod messages;
pub mod openai;
mod options;
mod protocol;
pub mod responses;
mod routing;
mod spelling;
mod status;
pub mod tokens;
pub mod upstream;

pub use cache_report::cache_body;
pub use caller::Caller;
pub use field::footprint;
pub use protocol::{Context, Decoded, Encoder, Protocol, random_id};
pub use routing::{MAX_LOSSES, Policy, Wishes};
pub use spelling::is_near_miss;
pub use status::http_status;
