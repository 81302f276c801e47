//! Answers a query with the local model: prompts go to the engine as tokens, and its updates come
//! back as events. This crate knows no wire format, HTTP or cascade.
//!
//! Internal to reflexd. Its interface may change in any release.

mod cache_observer;
mod choice;
mod counters;
mod divergence;
mod echo;
mod generator;
mod marks;
mod recent_prompts;
mod runner;
mod scoring;
mod updates;
mod warnings;

pub use counters::{Counters, TierReport};
pub use generator::{Generator, Limits};
pub use runner::{Job, Runner, RunningEngine};
