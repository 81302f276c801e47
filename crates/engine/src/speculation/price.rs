//! What a drafted token costs on this machine, from a straight line through the times of recent steps.

use std::time::Duration;

/// The line is fitted to about so many steps.
const MEMORY: f32 = 64.0;

/// While all steps are of one size, what a step costs whatever its size is taken to be the cost of so many tokens.
const USUAL_OVERHEAD: f32 = 5.0;

/// That guess weighs as much as this variance in the sizes.
const GUESS_WEIGHT: f32 = 0.05;

/// A step that took longer than so many times the expected was held up by something else.
const OUTLIER: f32 = 3.0;

const CHEAPEST: f32 = 0.02;

/// Running means, over the steps that computed no prompt.
#[derive(Default)]
pub(crate) struct Price {
    steps: f32,
    tokens: f32,
    seconds: f32,
    variance: f32,
    covariance: f32,
}

impl Price {
    pub(crate) fn note(&mut self, tokens: usize, time: Duration) {
        let (tokens, mut seconds) = (tokens as f32, time.as_secs_f32());
        if self.seconds > 0.0 {
            seconds = seconds.min(OUTLIER * self.seconds * (tokens / self.tokens).max(1.0));
        }
        self.steps = MEMORY.min(self.steps + 1.0);
        let (weight, more_tokens, more_seconds) = (
            self.steps.recip(),
            tokens - self.tokens,
            seconds - self.seconds,
        );
        self.tokens += weight * more_tokens;
        self.seconds += weight * more_seconds;
        self.variance = (1.0 - weight) * (self.variance + weight * more_tokens * more_tokens);
        self.covariance = (1.0 - weight) * (self.covariance + weight * more_tokens * more_seconds);
    }

    /// The time of one more token in a step, as a share of what each of so many streams takes without drafts.
    pub(crate) fn among(&self, streams: usize) -> f32 {
        let streams = streams as f32;
        if self.seconds <= 0.0 {
            return streams / (streams + USUAL_OVERHEAD);
        }
        let guess = self.seconds / (self.tokens + USUAL_OVERHEAD);
        let slope = (self.covariance + GUESS_WEIGHT * guess) / (self.variance + GUESS_WEIGHT);
        let slope = slope.clamp(0.0, self.seconds / self.tokens);
        (slope * streams / (self.seconds + slope * (streams - self.tokens))).clamp(CHEAPEST, 1.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Price;

    #[test]
    fn the_price_follows_the_machine() {
        let mut price = Price::default();
        for (overhead, each, expected) in [
            (9, 1, [0.1, 0.5]),
            (0, 2, [1.0, 1.0]),
            (20, 0, [0.02, 0.02]),
        ] {
            for tokens in [1, 1, 12, 4].repeat(200) {
                price.note(
                    tokens,
                    Duration::from_millis(overhead + each * tokens as u64),
                );
            }
            let found = [price.among(1), price.among(9)];
            assert!(
                found
                    .iter()
                    .zip(expected)
                    .all(|(found, expected)| (found - expected).abs() < 0.05),
                "{found:?}"
            );
        }
    }
}
