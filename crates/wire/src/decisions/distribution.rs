//! The probabilities of a question's options, and the figures that are read from them.

/// Never empty, and adds up to one.
#[derive(Clone, Debug, PartialEq)]
pub struct Distribution(Vec<f64>);

impl Distribution {
    /// `None` unless the weights are finite, none is negative and one is positive.
    pub fn from_weights(weights: Vec<f64>) -> Option<Self> {
        let total: f64 = weights.iter().sum();
        let is_valid =
            total.is_finite() && total > 0.0 && weights.iter().all(|weight| *weight >= 0.0);
        is_valid.then(|| Self(weights.into_iter().map(|weight| weight / total).collect()))
    }

    /// `option` must be below `options`.
    pub fn certain(option: usize, options: usize) -> Self {
        Self(
            (0..options)
                .map(|index| f64::from(index == option))
                .collect(),
        )
    }

    pub fn probabilities(&self) -> &[f64] {
        &self.0
    }

    pub fn mode(&self) -> usize {
        Self::mode_of(&self.0)
    }

    /// The first of the likeliest options.
    pub fn mode_of(weights: &[f64]) -> usize {
        (0..weights.len()).fold(0, |best, index| {
            if weights[index] > weights[best] {
                index
            } else {
                best
            }
        })
    }

    pub fn top(&self) -> f64 {
        self.0[self.mode()]
    }

    pub(super) fn mean(&self) -> f64 {
        self.distance_from(0.0)
    }

    /// Zero for an even spread, and one for certainty.
    pub(super) fn choice_confidence(&self) -> f64 {
        let even = 1.0 / self.0.len() as f64;
        if self.0.len() == 1 {
            1.0
        } else {
            ((self.top() - even) / (1.0 - even)).clamp(0.0, 1.0)
        }
    }

    /// How much closer the levels lie to the likeliest one than an even spread does to its middle.
    pub(super) fn score_confidence(&self) -> f64 {
        let levels = self.0.len() as f64;
        let even = Self(vec![1.0 / levels; self.0.len()]).distance_from((levels - 1.0) / 2.0);
        if self.0.len() == 1 {
            1.0
        } else {
            (1.0 - self.distance_from(self.mode() as f64) / even).max(0.0)
        }
    }

    fn distance_from(&self, level: f64) -> f64 {
        self.0
            .iter()
            .enumerate()
            .map(|(index, probability)| probability * (index as f64 - level).abs())
            .sum()
    }
}
