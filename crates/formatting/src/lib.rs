//! Sets text out for people: in tables for the terminal, and as pages with charts.
//!
//! Internal to reflexd. Its interface may change in any release.

mod html;
mod page;
mod table;
mod words;

pub use page::{Bar, BarChart, BarGroup, Better, Colour, CurveChart, Limit, Page, Point, Scale};
pub use table::{grid, table};
pub use words::{counted, listed, percent, rounded, with_commas};
