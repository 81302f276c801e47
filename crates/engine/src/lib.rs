//! Continuous batching over a prefix-sharing KV cache. This crate knows no tensors, text or HTTP.
//!
//! Internal to reflexd. Its interface may change in any release.

mod budget;
mod cache;
mod catalog;
mod loans;
mod marks;
mod occupancy;
mod prefix_tree;
mod reuse;
mod runner;
mod scheduler;
mod sequence;
mod shelf;
mod snapshots;
mod speculation;
mod store;
#[cfg(test)]
mod tests;
mod text;
mod windows;

pub use catalog::Catalog;
pub use loans::Loans;
pub use occupancy::{Gauge, Occupancy};
pub use reuse::{Obstacle, Reuse};
pub use runner::{Engine, Inbox, channel};
pub use scheduler::{Clock, Scheduler};
pub use sequence::{Ending, Listener, Update};
pub use speculation::DraftCounts;
pub use store::{Block, Load, Pool, Resident, Slot, Store, Tier, TierUse};
pub use text::Key;
