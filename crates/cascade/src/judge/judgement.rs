//! Turns the log-probabilities of a question's labels into a distribution over its options.

use reflexd_chat::{ApiError, Scoring, Usage};
use reflexd_wire::decisions::Distribution;

/// A question whose prompts have been submitted to the engine.
pub(crate) struct PendingJudgement {
    pub(super) options: usize,
    pub(super) passes: Vec<Pass>,
}

/// The forward pass for one permutation of the options.
pub(super) struct Pass {
    pub(super) scoring: Scoring,
    /// For each option, how many of the scored tokens spell its label.
    pub(super) tokens_per_label: Vec<usize>,
    pub(super) prompt_tokens: usize,
    /// The length of the prefix that the prompt shares with the request's previous pass.
    pub(super) shared_tokens: usize,
}

pub(crate) struct Judgement {
    pub(crate) distribution: Distribution,
    /// The probability of all labels together, or `None` if there was only one option.
    pub(crate) label_mass: Option<f64>,
    /// The judge's last hidden state.
    pub(crate) hidden: Vec<f32>,
    /// A prefix that several prompts share is counted once.
    pub(crate) usage: Usage,
}

impl PendingJudgement {
    /// Waits for all passes, and takes their mean.
    pub(crate) async fn wait(self) -> Result<Judgement, ApiError> {
        let pass_count = self.passes.len();
        let mut probability_sums = vec![0.0; self.options];
        let mut mass_sum = 0.0;
        let mut hidden = Vec::new();
        let mut prompt_tokens = 0;
        let mut computed_tokens = 0;

        for pass in self.passes {
            let scores = pass.scoring.await?;
            let probabilities = label_probabilities(&scores.logprobs, &pass.tokens_per_label);
            let mass: f64 = probabilities.iter().sum();
            for (sum, probability) in probability_sums.iter_mut().zip(probabilities) {
                *sum += probability / mass;
            }
            mass_sum += mass;

            hidden.resize(scores.hidden.len(), 0.0);
            for (mean, value) in hidden.iter_mut().zip(scores.hidden) {
                *mean += value / pass_count as f32;
            }

            prompt_tokens += pass.prompt_tokens - pass.shared_tokens;
            computed_tokens += pass.prompt_tokens - scores.cached_tokens;
        }

        let distribution = Distribution::from_weights(probability_sums)
            .unwrap_or_else(|| Distribution::certain(0, self.options));
        let label_mass = (pass_count > 0).then(|| (mass_sum / pass_count as f64).min(1.0));
        Ok(Judgement {
            distribution,
            label_mass,
            hidden,
            usage: Usage {
                prompt_tokens,
                cached_tokens: prompt_tokens.saturating_sub(computed_tokens),
                ..Usage::default()
            },
        })
    }
}

/// Adds up the probabilities of the tokens that spell each label.
fn label_probabilities(logprobs: &[f32], tokens_per_label: &[usize]) -> Vec<f64> {
    let mut token_probabilities = logprobs
        .iter()
        .map(|&logprob| f64::from(logprob).exp().max(f64::MIN_POSITIVE));
    let mut sums = Vec::new();
    for &count in tokens_per_label {
        sums.push(token_probabilities.by_ref().take(count).sum());
    }
    sums
}
