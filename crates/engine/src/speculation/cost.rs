//! Estimates what a drafted token costs, from a linear regression of recent steps' times on their
//! numbers of tokens.

use std::time::Duration;

/// The line is fitted to about this many steps.
const WINDOW_STEPS: f32 = 64.0;

/// Steps that are all of one size say nothing about the slope. The prior then is that a step's
/// fixed overhead costs as much as this many tokens.
const PRIOR_OVERHEAD_TOKENS: f32 = 5.0;

/// The prior weighs as much as this variance in the steps' sizes.
const PRIOR_WEIGHT: f32 = 0.05;

/// A step's time is capped at this many times the expected, since a longer one was held up by
/// something else.
const OUTLIER_FACTOR: f32 = 3.0;

const MIN_COST: f32 = 0.02;

/// Moving averages over the steps that only decoded.
#[derive(Default)]
pub(crate) struct DraftCost {
    num_steps: f32,
    mean_tokens: f32,
    mean_seconds: f32,
    /// The variance of the steps' numbers of tokens.
    variance: f32,
    covariance: f32,
}

impl DraftCost {
    /// Records the size and the time of a step that only decoded.
    pub(crate) fn record(&mut self, tokens: usize, time: Duration) {
        let tokens = tokens as f32;
        let mut seconds = time.as_secs_f32();
        if self.mean_seconds > 0.0 {
            let relative_size = (tokens / self.mean_tokens).max(1.0);
            seconds = seconds.min(OUTLIER_FACTOR * self.mean_seconds * relative_size);
        }

        self.num_steps = WINDOW_STEPS.min(self.num_steps + 1.0);
        let weight = self.num_steps.recip();
        let tokens_delta = tokens - self.mean_tokens;
        let seconds_delta = seconds - self.mean_seconds;

        self.mean_tokens += weight * tokens_delta;
        self.mean_seconds += weight * seconds_delta;
        let decay = 1.0 - weight;
        self.variance = decay * (self.variance + weight * tokens_delta * tokens_delta);
        self.covariance = decay * (self.covariance + weight * tokens_delta * seconds_delta);
    }

    /// The time of one more token in a step, as a share of the time that each token takes when
    /// `batch_size` sequences decode without drafts.
    pub(crate) fn relative(&self, batch_size: usize) -> f32 {
        let batch_size = batch_size as f32;
        if self.mean_seconds <= 0.0 {
            return batch_size / (batch_size + PRIOR_OVERHEAD_TOKENS);
        }

        let prior_slope = self.mean_seconds / (self.mean_tokens + PRIOR_OVERHEAD_TOKENS);
        let slope = (self.covariance + PRIOR_WEIGHT * prior_slope) / (self.variance + PRIOR_WEIGHT);
        let token_seconds = slope.clamp(0.0, self.mean_seconds / self.mean_tokens);

        let step_seconds = self.mean_seconds + token_seconds * (batch_size - self.mean_tokens);
        (token_seconds * batch_size / step_seconds).clamp(MIN_COST, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::DraftCost;

    fn run_steps(cost: &mut DraftCost, overhead_ms: u64, token_ms: u64) {
        for tokens in [1, 1, 12, 4].repeat(200) {
            let time = Duration::from_millis(overhead_ms + token_ms * tokens as u64);
            cost.record(tokens, time);
        }
    }

    #[track_caller]
    fn assert_near(found: f32, expected: f32) {
        assert!((found - expected).abs() < 0.05, "{found} for {expected}");
    }

    #[test]
    fn the_cost_follows_the_machine() {
        let mut cost = DraftCost::default();

        run_steps(&mut cost, 9, 1);
        assert_near(cost.relative(1), 0.1);
        assert_near(cost.relative(9), 0.5);

        run_steps(&mut cost, 0, 2);
        assert_near(cost.relative(1), 1.0);
        assert_near(cost.relative(9), 1.0);

        run_steps(&mut cost, 20, 0);
        assert_near(cost.relative(1), 0.02);
        assert_near(cost.relative(9), 0.02);
    }
}
