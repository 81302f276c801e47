//! Finds a model's folder or GGUF file. A hub id or a preset is downloaded into the Hugging Face
//! cache, which other tools share, and can be checked before that.
//!
//! Internal to reflexd. Its interface may change in any release.

mod cache;
mod download;
mod environment;
mod fault;
mod found;
mod gguf;
mod inventory;
mod kev;
mod listing;
mod locate;
mod outline;
mod partial;
pub mod presets;
mod progress;
mod remote;
mod removal;
mod repository;
mod retry;
mod transfer;
mod xet;

pub use found::Found;
pub use inventory::{CachedModel, Inventory};
pub use locate::{find, pull};
pub use progress::hide_progress;
pub use removal::Removal;
pub use repository::Wanted;
