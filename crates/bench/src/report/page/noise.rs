//! When a difference is too small to call.

use reflexd_formatting::percent;

use super::runs::Mode;

/// A saved run does not hold the spread of its times, so this margin is a rule of thumb.
const MARGIN: f64 = 0.1;

/// Times that rest on fewer requests are not ranked.
pub(super) const MIN_REQUESTS: usize = 10;

/// The normal quantile of a two-sided 95% interval.
const Z: f64 = 1.96;

/// Whether two times, or two rates, are too close to call.
pub(super) fn are_close(a: f64, b: f64) -> bool {
    a.max(b) <= a.min(b) * (1.0 + MARGIN)
}

/// Wilson's 95% interval for a share of `count` trials.
pub(super) fn interval(share: f64, count: f64) -> (f64, f64) {
    let weight = Z * Z / count;
    let centre = share + weight / 2.0;
    let radius = (weight * (share * (1.0 - share) + weight / 4.0)).sqrt();
    let low = (centre - radius) / (1.0 + weight);
    let high = (centre + radius) / (1.0 + weight);
    // Rounding must not move an end off a share of none or of all.
    match share {
        0.0 => (0.0, high),
        1.0 => (low, 1.0),
        _ => (low, high),
    }
}

/// Whether two shares, each of `count` trials, are too close to call.
pub(super) fn shares_are_close(a: f64, b: f64, count: f64) -> bool {
    let (_, top_of_lower) = interval(a.min(b), count);
    let (bottom_of_higher, _) = interval(a.max(b), count);
    bottom_of_higher <= top_of_lower
}

pub(super) fn explanation(mode: Mode) -> String {
    let accuracies = match mode {
        Mode::Decisions => " So are accuracies whose likely ranges overlap.",
        _ => "",
    };
    format!(
        "Speeds within {} of each other are counted as too close to call.{accuracies} The {0} is \
         a rule of thumb: a busy machine varies by more, so repeat the runs before you rely on a \
         narrow lead.",
        percent(MARGIN)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With none right, the upper end is z² / (n + z²), which is 3.8416 / 23.8416.
    #[test]
    fn intervals_are_wilsons() {
        for (right, count, expected) in [(81, 263, "0.2553 0.3662"), (0, 20, "0.0000 0.1611")] {
            let count = f64::from(count);
            let (low, high) = interval(f64::from(right) / count, count);
            assert_eq!(format!("{low:.4} {high:.4}"), expected);
        }
    }
}
