//! Tunes a task's playbook on the user's own cases.
//!
//! The `search` goes round after round. It runs the user's `command` for some `cases`, each time as
//! a `rollout` that the `budget` allows, has the `server` propose a change, and keeps that if its
//! `scores` are better. A `report` says what came of it.
//!
//! This crate knows the server only by its URL. It is internal to reflexd, and its interface may
//! change in any release.

mod budget;
mod cases;
mod command;
mod playbook;
mod report;
mod rollout;
mod scores;
mod search;
mod server;

pub use cases::Cases;
pub use playbook::Playbook;
pub use report::Report;
pub use search::{Options, search};
pub use server::{Proposal, Server};
