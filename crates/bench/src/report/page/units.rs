//! Writes values with their units.

use reflexd_formatting::{Scale, percent, rounded, with_commas};

/// What a chart's values are counted in.
#[derive(Clone, Copy)]
pub(super) enum Unit {
    Seconds,
    Milliseconds,
    /// A rate, with the words for its axis.
    PerSecond(&'static str),
    /// A share, with the words for its axis.
    Share(&'static str),
    /// A price, with the words for its axis.
    Dollars(&'static str),
}

pub(super) fn number(value: f64) -> String {
    with_commas(&rounded(value))
}

impl Unit {
    pub(super) fn scale(self) -> Scale {
        match self {
            Self::Share(_) => Scale::Share,
            Self::Dollars(_) => Scale::Dollars,
            _ => Scale::Number,
        }
    }

    pub(super) fn axis_title(self) -> &'static str {
        match self {
            Self::Seconds => "seconds (s)",
            Self::Milliseconds => "milliseconds (1,000 ms = 1 second)",
            Self::PerSecond(title) | Self::Share(title) | Self::Dollars(title) => title,
        }
    }

    pub(super) fn format(self, value: f64) -> String {
        match self {
            Self::Seconds => format!("{} s", number(value)),
            Self::Milliseconds => format!("{} ms", number(value)),
            Self::PerSecond(_) => format!("{} /s", number(value)),
            Self::Share(_) => percent(value),
            Self::Dollars(_) => format!("${}", number(value)),
        }
    }
}
