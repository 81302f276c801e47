//! How fast each model computes a prompt, which turns cached tokens into saved time.

use std::collections::HashMap;
use std::time::Duration;

/// A shorter prompt measures mostly the overhead of a request.
const MIN_TOKENS: usize = 64;

/// The best rate of each model, in tokens a second. The best is the one with the least waiting in
/// it, and makes the smallest saving.
#[derive(Default)]
pub(super) struct PrefillRates(HashMap<String, f64>);

impl PrefillRates {
    pub(super) fn observe(&mut self, model: &str, computed_tokens: usize, time: Duration) {
        if computed_tokens < MIN_TOKENS || time.is_zero() {
            return;
        }
        let best = self.0.entry(model.to_owned()).or_default();
        *best = best.max(computed_tokens as f64 / time.as_secs_f64());
    }

    pub(super) fn of(&self, model: &str) -> Option<f64> {
        self.0.get(model).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::{Duration, PrefillRates};

    #[test]
    fn each_model_has_its_best_rate_and_a_short_prompt_gives_none() {
        let [small, large] = ["small", "large"];
        let mut rates = PrefillRates::default();
        rates.observe(large, 10, Duration::from_millis(1));
        assert_eq!(rates.of(large), None);

        rates.observe(large, 1000, Duration::from_secs(2));
        rates.observe(large, 1000, Duration::from_secs(10));
        rates.observe(small, 4000, Duration::from_secs(1));
        assert_eq!(rates.of(large), Some(500.0));
        assert_eq!(rates.of(small), Some(4000.0));
    }
}
