//! The values of one workload's figures.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::figures::{Figure, Percentiles, Unit};

/// The name of the row that `--against` adds to a run of decisions.
pub(crate) const UPSTREAM_ONLY: &str = "upstream only";

const PERCENTS: [usize; 3] = [50, 90, 99];

/// The figures of one workload. Those that cannot be known are absent.
#[derive(Deserialize, Serialize)]
pub(crate) struct Row {
    pub(super) name: String,
    figures: Map<String, Value>,
}

/// Goes by nearest rank, so the result is a time that was measured.
pub(crate) fn percentile(times: &[Duration], percent: usize) -> Option<Duration> {
    let mut sorted = times.to_vec();
    sorted.sort_unstable();
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.checked_sub(1)?).copied()
}

impl Row {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            figures: Map::new(),
        }
    }

    pub(crate) fn get(&self, figure: Figure) -> Option<f64> {
        self.figures.get(figure.key())?.as_f64()
    }

    /// Leaves the figure out if its value is `None` or not finite, as after a division by zero.
    pub(crate) fn set(&mut self, figure: Figure, value: impl Into<Option<f64>>) {
        let Some(value) = value.into().filter(|value| value.is_finite()) else {
            return;
        };
        let value = match figure.unit() {
            Unit::Count => Value::from(value as u64),
            _ => Value::from(value),
        };
        self.figures.insert(figure.key().into(), value);
    }

    pub(crate) fn set_median(&mut self, figure: Figure, times: impl Iterator<Item = Duration>) {
        let times: Vec<Duration> = times.collect();
        self.set_percentile(figure, &times, 50);
    }

    pub(crate) fn set_percentiles(
        &mut self,
        figures: Percentiles,
        times: impl Iterator<Item = Duration>,
    ) {
        let times: Vec<Duration> = times.collect();
        for (figure, percent) in figures.into_iter().zip(PERCENTS) {
            self.set_percentile(figure, &times, percent);
        }
    }

    fn set_percentile(&mut self, figure: Figure, times: &[Duration], percent: usize) {
        if let Some(time) = percentile(times, percent) {
            let milliseconds = 1000.0 * time.as_secs_f64();
            self.set(figure, milliseconds);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The percentiles of the times from `count` seconds down to one.
    fn percentiles_of_countdown(count: u64) -> [Option<Duration>; 3] {
        let times: Vec<Duration> = (1..=count).rev().map(Duration::from_secs).collect();
        PERCENTS.map(|percent| percentile(&times, percent))
    }

    #[test]
    fn percentiles_go_by_nearest_rank() {
        let seconds = |values: [u64; 3]| values.map(|value| Some(Duration::from_secs(value)));
        assert_eq!(percentiles_of_countdown(200), seconds([100, 180, 198]));
        assert_eq!(percentiles_of_countdown(3), seconds([2, 3, 3]));
        assert_eq!(percentiles_of_countdown(1), seconds([1, 1, 1]));
        assert_eq!(percentiles_of_countdown(0), [None; 3]);
    }
}
