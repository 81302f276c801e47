//! An axis that starts at zero, and has its ticks at round numbers.

use crate::words::with_commas;

/// More labels would run together on a phone.
const MAX_STEPS: f64 = 5.0;

/// The characters of all labels together that fit under a phone's chart.
const MAX_CHARACTERS: usize = 26;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Number,
    /// Values from 0 to 1, shown in percent.
    Share,
    /// A share that would vanish on an axis that ran to 100%.
    SmallShare,
    Dollars,
}

pub(super) struct Axis {
    scale: Scale,
    step: f64,
    steps: u8,
}

impl Axis {
    /// Long labels get fewer ticks.
    pub(super) fn reaching(largest: f64, scale: Scale) -> Self {
        let mut axis = Self::in_steps(largest, scale, MAX_STEPS);
        for fewer in [3.0, 2.0] {
            let characters: usize = axis.labels().map(|(_, label)| label.len()).sum();
            if characters > MAX_CHARACTERS {
                axis = Self::in_steps(largest, scale, fewer);
            }
        }
        axis
    }

    fn in_steps(largest: f64, scale: Scale, max_steps: f64) -> Self {
        let largest = if largest > 0.0 { largest } else { 1.0 };
        // The factor keeps a rounding error from adding a step.
        let largest = largest.clamp(1e-12, 1e15) * (1.0 - 1e-9);
        let least_step = largest / max_steps;
        let power = 10_f64.powf(least_step.log10().floor());
        let step = [power, 2.0 * power, 5.0 * power]
            .into_iter()
            .find(|&step| step >= least_step)
            .unwrap_or(10.0 * power);
        let steps = (largest / step).ceil() as u8;
        Self { scale, step, steps }
    }

    pub(super) fn steps(&self) -> u8 {
        self.steps
    }

    /// How far along the axis a value lies, in percent.
    pub(super) fn position(&self, value: f64) -> f64 {
        100.0 * value / (self.step * f64::from(self.steps))
    }

    fn label(&self, value: f64) -> String {
        let (factor, prefix, suffix) = match self.scale {
            Scale::Number => (1.0, "", ""),
            Scale::Share | Scale::SmallShare => (100.0, "", "%"),
            Scale::Dollars => (1.0, "$", ""),
        };
        if value == 0.0 {
            return format!("{prefix}0{suffix}");
        }
        let exponent = ((factor * self.step).log10() + 1e-9).floor();
        let decimals = (-exponent).max(0.0) as usize;
        let number = with_commas(&format!("{:.decimals$}", factor * value));
        format!("{prefix}{number}{suffix}")
    }

    fn labels(&self) -> impl Iterator<Item = (f64, String)> {
        (0..=self.steps).map(|index| {
            let value = self.step * f64::from(index);
            (self.position(value), self.label(value))
        })
    }

    /// `side` is the CSS property that places a tick: `left` or `bottom`.
    pub(super) fn ticks(&self, side: &str) -> String {
        let ticks: String = self
            .labels()
            .map(|(at, label)| format!("<span style=\"{side}: {at:.1}%\">{label}</span>"))
            .collect();
        format!("<div class=\"ticks from-{side}\">{ticks}</div>\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_round_and_reach_the_largest_value() {
        for (largest, scale, expected) in [
            (7300.0, Scale::Number, "0 2,000 4,000 6,000 8,000"),
            (0.3, Scale::Number, "0 0.1 0.2 0.3"),
            (0.0, Scale::Number, "0 0.2 0.4 0.6 0.8 1.0"),
            (1.0, Scale::Share, "0% 20% 40% 60% 80% 100%"),
            (0.012, Scale::Share, "0% 0.5% 1.0% 1.5%"),
            (0.011, Scale::Dollars, "$0 $0.005 $0.010 $0.015"),
            (0.000_093, Scale::Dollars, "$0 $0.00005 $0.00010"),
        ] {
            let axis = Axis::reaching(largest, scale);
            let labels: Vec<String> = axis.labels().map(|(_, label)| label).collect();
            assert_eq!(labels.join(" "), expected);
        }
    }
}
