//! The codecs of the HTTP protocols, in both directions. As a server, reflexd turns a request's
//! body into a query and the answer's events into a reply. As a client of an [`upstream`], it does
//! the reverse. [`Protocol::decode`] is the place to start reading.
//!
//! This crate does no I/O, and keeps no state beyond one request. Stored responses are the
//! server's, and are reached through [`responses::ResponseStore`].
//!
//! Internal to reflexd. Its interface may change in any release.

pub mod adapters;
mod blocks;
mod body;
mod caller;
mod codec;
mod content;
mod conversation;
pub mod decisions;
mod extension;
pub mod feedback;
mod field;
mod id;
mod infill;
pub mod messages;
pub mod openai;
mod options;
mod passback;
pub mod playbooks;
mod protocol;
mod response_store;
pub mod responses;
mod routing;
mod run_names;
mod schema;
mod sse;
mod status;
mod surrogates;
pub mod tokens;
mod toolbox;
mod tools;
mod typos;
pub mod upstream;

pub use body::{parsed_size, requested_model};
pub use caller::Caller;
pub use codec::{DecodeContext, ReplyEncoder};
pub use extension::cache_body;
pub use id::random_id;
pub use protocol::{DecodedRequest, Protocol};
pub use routing::{MAX_LOSS_RANGE, Policy, RoutingOptions};
pub use run_names::RunNames;
pub use status::http_status;
pub use typos::is_near_miss;
