//! Makes one bar, and says what its value rests on or why it has none.

use reflexd_formatting::{Bar, Colour, percent};

use super::noise;
use super::units::Unit;
use crate::report::figures::Figure;
use crate::report::row::{Row, UPSTREAM_ONLY};

/// These describe a server's use of an upstream, so an upstream alone has no bar for them.
const SERVER_ONLY: [Figure; 4] = [
    Figure::Kept,
    Figure::KeptAccuracy,
    Figure::FeeShare,
    Figure::UpstreamUsdPerTask,
];

/// One run's place in a group of bars.
pub(super) struct Entry<'a> {
    pub(super) label: String,
    pub(super) colour: Colour,
    /// The row, or the reason why there is none.
    pub(super) row: Result<&'a Row, &'static str>,
    pub(super) has_machine_price: bool,
}

/// The number of answered requests, which a raw run does not save.
pub(super) fn answered(row: &Row) -> Option<f64> {
    row.get(Figure::Requests).or(row.get(Figure::Tasks))
}

impl Entry<'_> {
    /// The number of requests, if they are so few that this percentile is just the slowest.
    pub(super) fn slowest_of(&self, figure: Figure) -> Option<f64> {
        let needed = match figure {
            Figure::FirstToken90 | Figure::Latency90 => 10.0,
            Figure::FirstToken99 | Figure::Latency99 => 100.0,
            _ => return None,
        };
        answered(self.row.ok()?).filter(|&count| count < needed)
    }

    pub(super) fn bar(&self, figure: Figure, unit: Unit) -> Option<Bar> {
        let (value, text) = match self.row {
            Err(reason) => (None, reason.into()),
            Ok(row) if row.name == UPSTREAM_ONLY && SERVER_ONLY.contains(&figure) => return None,
            Ok(row) => match row.get(figure) {
                Some(value) => {
                    let basis = self.basis(row, figure, value).unwrap_or_default();
                    (Some(value), unit.format(value) + &basis)
                }
                None => (None, self.absence(row, figure).into()),
            },
        };
        Some(Bar {
            label: self.label.clone(),
            colour: self.colour,
            value,
            text,
        })
    }

    /// What a value rests on, in words that follow it.
    fn basis(&self, row: &Row, figure: Figure, value: f64) -> Option<String> {
        let count = match figure {
            Figure::Accuracy => row.get(Figure::Tasks)?,
            Figure::KeptAccuracy => (row.get(Figure::Tasks)? * row.get(Figure::Kept)?).round(),
            _ => return Some(format!(" (of {})", self.slowest_of(figure)?)),
        };
        let (low, high) = noise::interval(value, count);
        // These spaces do not break, so a range stays on one line.
        Some(format!(
            " of {count} ({}\u{a0}to\u{a0}{})",
            percent(low),
            percent(high)
        ))
    }

    fn absence(&self, row: &Row, figure: Figure) -> &'static str {
        match figure {
            Figure::UsdPerTask if row.name == UPSTREAM_ONLY => "no prices known",
            Figure::UsdPerTask
            | Figure::UsdPerMillion
            | Figure::UsdPerMillionPrefilled
            | Figure::UsdPerMillionOutput
                if !self.has_machine_price =>
            {
                "no machine price given"
            }
            Figure::KeptAccuracy if row.get(Figure::Kept) == Some(0.0) => "no local answers",
            _ => "not measured",
        }
    }
}
