//! Divides one step's token budget among the running sequences.

use reflexd_step::Priority;

/// While any sequence is decoding, prefill gets only the budget divided by this, which keeps the
/// pauses between tokens short.
const PREFILL_DIVISOR_WHILE_DECODING: usize = 4;

/// The oldest prompt is sure of prefill's budget divided by this, so that shorter prompts cannot
/// starve it.
const OLDEST_PROMPT_DIVISOR: usize = 4;

/// Tokens of a running sequence that some request needs. That request is either the sequence's own,
/// or one that waits to reuse the tokens.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    /// The index of the sequence among the running ones.
    pub(super) sequence: usize,
    pub(super) tokens: usize,
    /// All the tokens that the request needs before it can reply, these included.
    pub(super) tokens_to_reply: usize,
    pub(super) priority: Priority,
}

impl Claim {
    /// A running sequence's claim on the tokens that it knows and has not computed.
    pub(super) fn own(sequence: usize, tokens: usize, priority: Priority) -> Self {
        Self {
            sequence,
            tokens,
            tokens_to_reply: tokens,
            priority,
        }
    }

    fn is_decode(&self) -> bool {
        self.tokens == 1 && self.priority == Priority::Bulk
    }
}

/// Returns how many tokens each running sequence computes. `running` has their own claims, oldest
/// first, and there must be no more of them than `step_tokens`.
pub(super) fn divide(running: &[Claim], waiting: &[Claim], step_tokens: usize) -> Vec<usize> {
    let mut scheduled: Vec<usize> = running
        .iter()
        .map(|claim| usize::from(claim.is_decode()))
        .collect();

    let num_decodes: usize = scheduled.iter().sum();
    let mut budget = step_tokens - num_decodes;
    if num_decodes > 0 {
        budget = budget.min(step_tokens.div_ceil(PREFILL_DIVISOR_WHILE_DECODING));
    }

    if let Some(oldest) = running.iter().position(|claim| !claim.is_decode()) {
        let guaranteed = budget.div_ceil(OLDEST_PROMPT_DIVISOR);
        scheduled[oldest] = running[oldest].tokens.min(guaranteed);
        budget -= scheduled[oldest];
    }

    // The shortest go first, so that a follow-up turn does not wait for another's cold prompt.
    let mut claims = [running, waiting].concat();
    claims.sort_by_key(|claim| (claim.priority, claim.tokens_to_reply));
    for claim in claims {
        let unmet = claim.tokens.saturating_sub(scheduled[claim.sequence]);
        let granted = unmet.min(budget);
        scheduled[claim.sequence] += granted;
        budget -= granted;
    }
    scheduled
}

#[cfg(test)]
mod tests {
    use reflexd_step::Priority::{Bulk, Decision};

    use super::{Claim, divide};

    fn bulk(uncomputed: &[usize]) -> Vec<Claim> {
        uncomputed
            .iter()
            .enumerate()
            .map(|(sequence, &tokens)| Claim::own(sequence, tokens, Bulk))
            .collect()
    }

    #[test]
    fn a_decision_overtakes_shorter_prompts() {
        let mut running = bulk(&[1000, 20]);
        running.push(Claim::own(2, 500, Decision));
        assert_eq!(divide(&running, &[], 64), [16, 0, 48]);
    }

    #[test]
    fn a_lone_prompt_takes_the_whole_step() {
        assert_eq!(divide(&bulk(&[1000]), &[], 64), [64]);
    }

    #[test]
    fn decodes_always_advance_and_shorten_the_step() {
        assert_eq!(divide(&bulk(&[1000, 1, 1]), &[], 64), [16, 1, 1]);
    }

    #[test]
    fn short_prompts_overtake_a_long_one_without_starving_it() {
        assert_eq!(divide(&bulk(&[1000, 40, 20]), &[], 64), [16, 28, 20]);
    }
}
