//! Sets text out for people: in tables for the terminal, and escaped for pages.
//!
//! Internal to reflexd. Its interface may change in any release.

mod html;
mod table;

pub use html::escaped;
pub use table::{grid, table};
