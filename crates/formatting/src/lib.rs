//! Sets text out for people: in tables for the terminal, and as pages with charts.
//!
//! Internal to reflexd. Its interface may change in any release.

mod html;
mod page;
mod table;
mod terminal;
mod words;

pub use page::{Bar, BarChart, BarGroup, Better, Colour, CurveChart, Limit, Page, Point, Scale};
pub use table::{grid, table};
pub use terminal::{indented, printable};
pub use words::{counted, dollars, dollars_if_known, listed, percent, rounded, with_commas};
