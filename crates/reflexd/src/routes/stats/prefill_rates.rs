//! How fast each model computes a prompt, which turns cached tokens into saved time.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

/// A shorter prompt measures mostly the overhead of a request.
const MIN_TOKENS: usize = 64;

/// Clients choose the names, so only this many are told apart.
const MAX_MODELS: usize = 64;

/// Stands for the name in a request's `model`, and holds none of its text.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(in crate::routes) struct ModelId(u64);

impl ModelId {
    pub(in crate::routes) fn of(name: Option<&str>) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// The best rate of each model, in tokens a second. The best is the one with the least waiting in
/// it, and makes the smallest saving.
#[derive(Default)]
pub(super) struct PrefillRates(HashMap<ModelId, f64>);

impl PrefillRates {
    pub(super) fn observe(&mut self, model: ModelId, computed_tokens: usize, time: Duration) {
        let has_room = self.0.len() < MAX_MODELS || self.0.contains_key(&model);
        if computed_tokens < MIN_TOKENS || time.is_zero() || !has_room {
            return;
        }
        let best = self.0.entry(model).or_default();
        *best = best.max(computed_tokens as f64 / time.as_secs_f64());
    }

    /// A name that has no rate of its own, such as `auto`, gets the best of all.
    pub(super) fn of(&self, model: ModelId) -> Option<f64> {
        let own = self.0.get(&model).copied();
        own.or_else(|| self.0.values().copied().reduce(f64::max))
    }
}

#[cfg(test)]
mod tests {
    use super::{Duration, ModelId, PrefillRates};

    #[test]
    fn each_model_has_its_best_rate_and_a_short_prompt_gives_none() {
        let [small, large, auto] = ["small", "large", "auto"].map(|name| ModelId::of(Some(name)));
        let mut rates = PrefillRates::default();
        rates.observe(large, 10, Duration::from_millis(1));
        assert_eq!(rates.of(large), None);

        rates.observe(large, 1000, Duration::from_secs(2));
        rates.observe(large, 1000, Duration::from_secs(10));
        rates.observe(small, 4000, Duration::from_secs(1));
        assert_eq!(rates.of(large), Some(500.0));
        assert_eq!(rates.of(auto), Some(4000.0));
    }
}
