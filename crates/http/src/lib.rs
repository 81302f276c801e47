//! The parts of an HTTP server that know no route: connections, keys, bodies and the queue.
//!
//! Internal to reflexd. Its interface may change in any release.

mod access;
mod body;
mod browser;
mod connections;
mod halt;
mod keys;
mod lingering;
mod queue;

pub use access::{Access, Admission, Audience, RouteRules};
pub use body::RequestBody;
pub use connections::Connections;
pub use halt::Halt;
pub use keys::{KeyConfig, KeyOptions, Keys, is_an_amount};
pub use lingering::lingering;
pub use queue::{Permit, Queue};
