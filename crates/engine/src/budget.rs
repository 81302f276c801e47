//! Shares one step's token budget among the running sequences.

use reflexd_step::Priority;

/// While anyone is streaming, prompts get only this fraction of a step, which keeps the pauses between tokens short.
const PROMPT_SHARE_BESIDE_STREAMS: usize = 4;

/// The oldest prompt is sure of this fraction of what prompts get, so that shorter ones cannot starve it.
const OLDEST_PROMPT_SHARE: usize = 4;

/// Tokens of a running sequence that some request needs: the sequence's own, or one that waits to reuse them.
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(crate) sequence: usize,
    pub(crate) tokens: usize,
    /// All that the request needs before it can reply, these tokens included.
    pub(crate) tokens_to_reply: usize,
    pub(crate) priority: Priority,
}

impl Claim {
    /// A running sequence's claim on the tokens that it knows and has not computed.
    pub(crate) fn own(sequence: usize, gap: usize, priority: Priority) -> Self {
        Self {
            sequence,
            tokens: gap,
            tokens_to_reply: gap,
            priority,
        }
    }
}

/// Returns how many tokens each sequence computes. `own` is oldest first, and no longer than `step_tokens`.
pub(crate) fn share(own: &[Claim], waiting: &[Claim], step_tokens: usize) -> Vec<usize> {
    let is_stream = |claim: &Claim| claim.tokens == 1 && claim.priority == Priority::Bulk;
    let mut grants: Vec<usize> = own
        .iter()
        .map(|claim| usize::from(is_stream(claim)))
        .collect();
    let streams: usize = grants.iter().sum();
    let mut left = match streams {
        0 => step_tokens,
        _ => step_tokens
            .div_ceil(PROMPT_SHARE_BESIDE_STREAMS)
            .min(step_tokens - streams),
    };

    if let Some(oldest) = own.iter().position(|claim| !is_stream(claim)) {
        grants[oldest] = own[oldest].tokens.min(left.div_ceil(OLDEST_PROMPT_SHARE));
        left -= grants[oldest];
    }
    // Then shortest first: a follow-up turn should not wait for somebody else's cold prompt.
    let mut claims = [own, waiting].concat();
    claims.sort_by_key(|claim| (claim.priority, claim.tokens_to_reply));
    for Claim {
        sequence, tokens, ..
    } in claims
    {
        let more = tokens.saturating_sub(grants[sequence]).min(left);
        grants[sequence] += more;
        left -= more;
    }
    grants
}

#[cfg(test)]
mod tests {
    use reflexd_step::Priority::{Bulk, Decision};

    use super::{Claim, share};

    fn bulk(gaps: &[usize]) -> Vec<Claim> {
        gaps.iter()
            .enumerate()
            .map(|(sequence, &gap)| Claim::own(sequence, gap, Bulk))
            .collect()
    }

    #[test]
    fn a_decision_overtakes_shorter_prompts() {
        let own = [bulk(&[1000, 20]), vec![Claim::own(2, 500, Decision)]].concat();
        assert_eq!(share(&own, &[], 64), [16, 0, 48]);
    }

    #[test]
    fn a_lone_prompt_takes_the_whole_step() {
        assert_eq!(share(&bulk(&[1000]), &[], 64), [64]);
    }

    #[test]
    fn streams_always_advance_and_shorten_the_step() {
        assert_eq!(share(&bulk(&[1000, 1, 1]), &[], 64), [16, 1, 1]);
    }

    #[test]
    fn short_prompts_overtake_a_long_one_without_starving_it() {
        assert_eq!(share(&bulk(&[1000, 40, 20]), &[], 64), [16, 28, 20]);
    }
}
