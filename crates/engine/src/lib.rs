//! Continuous batching over a prefix-sharing KV cache. This crate knows no tensors, text or HTTP.
//!
//! [`Engine::submit`] hands a request to the [`Scheduler`], and [`Scheduler::step`] is the place to
//! start reading. The scheduler asks `cache` for pages, and the cache asks a [`Store`] for what
//! has left the device. Results go to the request's [`Listener`].
//!
//! Internal to reflexd. Its interface may change in any release.

mod cache;
mod hashed_tokens;
mod kv_block;
mod listener;
mod occupancy;
mod reuse;
mod runner;
mod scheduler;
mod sequence;
mod speculation;
mod submission;
#[cfg(test)]
mod tests;

pub use kv_block::BlockHash as Key;
pub use kv_block::{
    Block, BlockHash, BlockIndex, DeviceBlock, ExclusiveBlocks, Load, Pool, Slot, Store, Tier,
    TierUse,
};
pub use listener::{Ending, Listener, Update};
pub use occupancy::{Gauge, Occupancy};
pub use reuse::{Obstacle, Reuse};
pub use runner::{Engine, Inbox, channel};
pub use scheduler::{Clock, Scheduler};
pub use speculation::DraftCounts;
