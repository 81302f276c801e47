//! The probabilities of a question's options, and the figures that are read from them.

/// It has at least one probability, and they add up to one.
#[derive(Clone, Debug, PartialEq)]
pub struct Distribution(Vec<f64>);

impl Distribution {
    /// Normalizes weights. Returns `None` unless they are finite, none is negative and one is
    /// positive.
    pub fn from_weights(weights: Vec<f64>) -> Option<Self> {
        let total: f64 = weights.iter().sum();
        let is_valid =
            total.is_finite() && total > 0.0 && weights.iter().all(|weight| *weight >= 0.0);
        if !is_valid {
            return None;
        }
        let probabilities = weights.into_iter().map(|weight| weight / total);
        Some(Self(probabilities.collect()))
    }

    /// Gives all the probability to `option`, which must be below the count `options`.
    pub fn certain(option: usize, options: usize) -> Self {
        let probabilities = (0..options).map(|index| f64::from(index == option));
        Self(probabilities.collect())
    }

    pub fn probabilities(&self) -> &[f64] {
        &self.0
    }

    /// The index of the likeliest option.
    pub fn mode(&self) -> usize {
        Self::mode_of(&self.0)
    }

    /// The index of the largest weight. The first one wins a tie.
    pub fn mode_of(weights: &[f64]) -> usize {
        let mut best = 0;
        for (index, &weight) in weights.iter().enumerate() {
            if weight > weights[best] {
                best = index;
            }
        }
        best
    }

    /// The probability of the likeliest option.
    pub fn top(&self) -> f64 {
        self.0[self.mode()]
    }

    /// The expected level of a score.
    pub(super) fn mean(&self) -> f64 {
        self.mean_distance_from(0.0)
    }

    /// The top probability, scaled so that a uniform distribution has zero and certainty has one.
    pub(super) fn choice_confidence(&self) -> f64 {
        if self.0.len() == 1 {
            return 1.0;
        }
        let uniform = 1.0 / self.0.len() as f64;
        ((self.top() - uniform) / (1.0 - uniform)).clamp(0.0, 1.0)
    }

    /// How much closer the levels lie to the likeliest one than those of a uniform distribution lie
    /// to its middle. Certainty has one, and a spread at least as wide as the uniform has zero.
    pub(super) fn score_confidence(&self) -> f64 {
        if self.0.len() == 1 {
            return 1.0;
        }
        let levels = self.0.len() as f64;
        let uniform = Self(vec![1.0 / levels; self.0.len()]);
        let uniform_spread = uniform.mean_distance_from((levels - 1.0) / 2.0);
        let spread = self.mean_distance_from(self.mode() as f64);
        (1.0 - spread / uniform_spread).max(0.0)
    }

    fn mean_distance_from(&self, level: f64) -> f64 {
        self.0
            .iter()
            .enumerate()
            .map(|(index, probability)| probability * (index as f64 - level).abs())
            .sum()
    }
}
