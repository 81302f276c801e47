//! Continuous batching over a prefix-sharing KV cache. This crate knows no tensors, text or HTTP.
//!
//! Internal to reflexd. Its interface may change in any release.

mod budget;
mod cache;
mod marks;
mod prefix_tree;
mod runner;
mod scheduler;
mod sequence;
mod shelf;
mod snapshots;
#[cfg(test)]
mod tests;
mod windows;

pub use runner::{Engine, Inbox, channel};
pub use scheduler::Scheduler;
pub use sequence::{Ending, Listener, Update};
