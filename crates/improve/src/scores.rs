//! What a playbook has earned on some cases, and how that compares with another.

use reflexd_formatting::{counted, rounded};

/// At the same reward, a playbook is better if it costs at most this share of the other.
const LOWER_COST: f64 = 0.9;
const Z_95: f64 = 1.96;

#[derive(Clone)]
pub(crate) struct Score {
    pub(crate) run: String,
    pub(crate) reward: f64,
    pub(crate) tokens: u64,
    pub(crate) cost_usd: Option<f64>,
}

/// They are in the order of their cases.
#[derive(Clone)]
pub(crate) struct Scores(pub(crate) Vec<Score>);

impl Scores {
    pub(crate) fn reward(&self) -> f64 {
        self.mean(|score| score.reward)
    }

    pub(crate) fn tokens(&self) -> f64 {
        self.mean(|score| score.tokens as f64)
    }

    fn cost_usd(&self) -> f64 {
        self.mean(|score| score.cost_usd.unwrap_or_default())
    }

    fn mean(&self, value: impl Fn(&Score) -> f64) -> f64 {
        self.0.iter().map(value).sum::<f64>() / self.0.len() as f64
    }

    /// Tokens stand in for dollars where nothing is paid.
    pub(crate) fn beats(&self, other: &Self) -> bool {
        let is_cheaper = match other.cost_usd() > 0.0 || self.cost_usd() > 0.0 {
            true => self.cost_usd() <= LOWER_COST * other.cost_usd(),
            false => self.tokens() <= LOWER_COST * other.tokens(),
        };
        self.reward() > other.reward() || self.reward() == other.reward() && is_cheaper
    }

    /// The 95% interval of the mean difference, case by case. As Agresti and Min do, it adds half a
    /// case each of a full win and a full loss, and one tie, so that a few cases cannot look sure.
    pub(crate) fn gain_interval(&self, other: &Self) -> (f64, f64) {
        let rewards = || self.0.iter().chain(&other.0).map(|score| score.reward);
        let range = rewards().fold(f64::MIN, f64::max) - rewards().fold(f64::MAX, f64::min);
        let pairs = self.0.iter().zip(&other.0);
        let gains: Vec<f64> = pairs.map(|(new, old)| new.reward - old.reward).collect();

        let count = gains.len() as f64 + 2.0;
        let mean = gains.iter().sum::<f64>() / count;
        let squares = gains.iter().map(|gain| gain * gain).sum::<f64>() + range * range;
        let radius = Z_95 * ((squares / count - mean * mean) / count).sqrt();
        ((mean - radius).max(-range), (mean + radius).min(range))
    }

    pub(crate) fn beside(&self, other: &Self) -> String {
        format!(
            "a reward of {} against {}, at {:.0} tokens against {:.0}, on {}",
            rounded(self.reward()),
            rounded(other.reward()),
            self.tokens(),
            other.tokens(),
            counted(self.0.len(), "case"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::{Score, Scores};

    fn scores(rewards: &[f64], tokens: u64) -> Scores {
        let score = |&reward| Score {
            run: String::new(),
            reward,
            tokens,
            cost_usd: Some(0.0),
        };
        Scores(rewards.iter().map(score).collect())
    }

    #[test]
    fn a_lower_cost_counts_only_at_the_same_reward() {
        let old = scores(&[1.0, 0.0], 100);
        assert!(scores(&[1.0, 1.0], 900).beats(&old));
        assert!(scores(&[0.0, 1.0], 90).beats(&old));
        assert!(!scores(&[0.0, 1.0], 91).beats(&old));
        assert!(!scores(&[0.0, 0.0], 1).beats(&old));
    }

    /// With the added halves, 2.5 of 6 cases are won and 0.5 lost. Wald's interval for matched
    /// proportions is then (2 ± 1.96 √(3 − 4/6)) / 6.
    #[test]
    fn a_gain_is_paired_by_case() {
        let old = scores(&[0.0, 0.0, 1.0, 0.0], 1);
        let (low, high) = scores(&[1.0, 1.0, 1.0, 0.0], 1).gain_interval(&old);
        assert_eq!(format!("{low:.4} {high:.4}"), "-0.1657 0.8323");
    }
}
