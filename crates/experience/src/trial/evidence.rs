//! A confidence sequence for the difference between two arms: an interval that holds however often
//! it is looked at.
//!
//! It rests on the draw, and assumes nothing of the rewards. If a playbook changes nothing, a run's
//! value says nothing of the arm that was drawn for it. So the sum of each value times the surprise
//! of its draw is a martingale, even while the tasks get harder and the shares move. Robbins's
//! normal mixture bounds such a sum at all times.

/// The bound is tightest once the variance has grown to about ten times this, which takes a few
/// hundred runs. It also keeps a short row of equal rewards from proving anything.
const PRIOR_VARIANCE: f64 = 2.0;

/// What one run has shown of two arms.
#[derive(Clone, Copy)]
pub(super) struct Observation {
    pub(super) is_first_arm: bool,
    /// The chance of the first arm, given that one of the two was drawn.
    pub(super) chance: f64,
    /// This is from zero to about one.
    pub(super) value: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval {
    pub(crate) low: f64,
    pub(crate) high: f64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Evidence {
    sum: f64,
    variance: f64,
    /// The sum grows by this much for each unit of difference.
    weight: f64,
    value_total: f64,
    count: usize,
}

impl Evidence {
    pub(super) fn add(&mut self, seen: Observation) {
        // Only earlier values may set the centre, so the first value does nothing else.
        if self.count > 0 {
            let centred = seen.value - self.value_total / self.count as f64;
            let surprise = f64::from(seen.is_first_arm) - seen.chance;
            self.sum += surprise * centred;
            self.variance += variance_bound(seen.chance) * centred * centred;
            self.weight += seen.chance * (1.0 - seen.chance);
        }
        self.value_total += seen.value;
        self.count += 1;
    }

    /// How much higher the first arm's values are.
    pub(crate) fn difference(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| (self.sum / self.weight).clamp(-1.0, 1.0))
    }

    /// A difference and its standard error that are sensible from the first run on.
    pub(super) fn guess(&self) -> (f64, f64) {
        let weight = self.weight + 1.0;
        (self.sum / weight, (self.variance + 0.25).sqrt() / weight)
    }

    pub(crate) fn interval(&self, risk: f64) -> Interval {
        let bound = boundary(self.variance, risk);
        // Without any weight, these are the infinities.
        Interval {
            low: ((self.sum - bound) / self.weight).clamp(-1.0, 1.0),
            high: ((self.sum + bound) / self.weight).clamp(-1.0, 1.0),
        }
    }
}

impl FromIterator<Observation> for Evidence {
    fn from_iter<I: IntoIterator<Item = Observation>>(observations: I) -> Self {
        let mut evidence = Self::default();
        for seen in observations {
            evidence.add(seen);
        }
        evidence
    }
}

/// The chance that a sum of this variance is ever further from zero is at most `risk`.
pub(super) fn boundary(variance: f64, risk: f64) -> f64 {
    let variance = variance + PRIOR_VARIANCE;
    (variance * (variance / (PRIOR_VARIANCE * risk * risk)).ln()).sqrt()
}

/// Kearns and Saul's constant, by which a biased coin's tails are no heavier than a Gaussian's.
fn variance_bound(chance: f64) -> f64 {
    let bias = 1.0 - 2.0 * chance;
    if bias.abs() < 1e-6 {
        return 0.25;
    }
    bias / (2.0 * ((1.0 - chance) / chance).ln())
}
