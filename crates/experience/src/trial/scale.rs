//! Puts rewards of any size on a scale from zero to one.

/// One reward in this many is taken for an outlier, at each end.
const OUTLIERS_ONE_IN: usize = 20;

/// This keeps the sums of unclipped rewards finite.
const FARTHEST: f64 = 1e9;

#[derive(Clone, Copy)]
pub(super) struct Scale {
    lowest: f64,
    /// The whole range of two finite numbers may not be finite.
    half_range: f64,
}

/// Where a task has had only one reward, there is none to compare it with.
pub(crate) fn is_good_alone(reward: f64) -> bool {
    reward >= 1.0
}

impl Scale {
    /// `rewards` are sorted, here and below.
    pub(super) fn spanning(rewards: &[f64]) -> Self {
        let lowest = rewards.first().copied().unwrap_or_default();
        let highest = rewards.last().copied().unwrap_or_default();
        Self {
            lowest,
            half_range: highest / 2.0 - lowest / 2.0,
        }
    }

    /// One crash penalty would otherwise make all other rewards look the same.
    pub(super) fn without_outliers(rewards: &[f64]) -> Self {
        let outliers = rewards.len() / OUTLIERS_ONE_IN;
        let usual = Self::spanning(&rewards[outliers..rewards.len() - outliers]);
        if !usual.is_flat() {
            return usual;
        }
        // The few other rewards are all that can tell arms apart, so the nearest ones set the ends.
        let start = rewards.partition_point(|&reward| reward < usual.lowest);
        let end = rewards.partition_point(|&reward| reward <= usual.lowest);
        Self::spanning(&rewards[start.saturating_sub(1)..rewards.len().min(end + 1)])
    }

    pub(super) fn is_flat(self) -> bool {
        self.half_range == 0.0
    }

    pub(super) fn clipped(self, reward: f64) -> f64 {
        self.unclipped(reward).clamp(0.0, 1.0)
    }

    pub(super) fn unclipped(self, reward: f64) -> f64 {
        if self.is_flat() {
            return f64::from(is_good_alone(reward));
        }
        ((reward / 2.0 - self.lowest / 2.0) / self.half_range).clamp(-FARTHEST, FARTHEST)
    }

    /// Takes a difference on this scale back to the user's units.
    pub(super) fn distance(self, difference: f64) -> f64 {
        2.0 * difference * self.half_range
    }

    pub(super) fn reward_at(self, scaled: f64) -> f64 {
        self.lowest + self.distance(scaled.clamp(0.0, 1.0))
    }
}
