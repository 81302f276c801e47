//! Continuous batching over a prefix-sharing KV cache. This crate knows no tensors, text or HTTP.
//!
//! Internal to reflexd. Its interface may change in any release.

mod budget;
mod prefix_tree;
mod runner;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;

pub use runner::{Engine, Inbox, channel};
pub use scheduler::Scheduler;
pub use sequence::{Ending, Listener, Update};
