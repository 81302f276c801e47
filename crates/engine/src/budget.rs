//! Shares one step's token budget among the running sequences.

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
}

/// Returns how many tokens each sequence computes. `gaps` is oldest first, and no longer than `step_tokens`.
pub(crate) fn share(gaps: &[usize], waiting: &[Claim], step_tokens: usize) -> Vec<usize> {
    let mut grants: Vec<usize> = gaps.iter().map(|&gap| usize::from(gap == 1)).collect();
    let streams: usize = grants.iter().sum();
    let mut left = match streams {
        0 => step_tokens,
        _ => step_tokens.div_ceil(PROMPT_SHARE_BESIDE_STREAMS).min(step_tokens - streams),
    };

    if let Some(oldest) = gaps.iter().position(|&gap| gap > 1) {
        grants[oldest] = gaps[oldest].min(left.div_ceil(OLDEST_PROMPT_SHARE));
        left -= grants[oldest];
    }
    // Shortest first: a follow-up turn should not wait for somebody else's cold prompt.
    let own = gaps.iter().enumerate().map(|(sequence, &gap)| Claim { sequence, tokens: gap, tokens_to_reply: gap });
    let mut claims: Vec<Claim> = own.chain(waiting.iter().copied()).collect();
    claims.sort_by_key(|claim| claim.tokens_to_reply);
    for Claim { sequence, tokens, .. } in claims {
        let more = tokens.saturating_sub(grants[sequence]).min(left);
        grants[sequence] += more;
        left -= more;
    }
    grants
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn a_lone_prompt_takes_the_whole_step() {
        assert_eq!(share(&[1000], &[], 64), [64]);
    }

    #[test]
    fn streams_always_advance_and_shorten_the_step() {
        assert_eq!(share(&[1000, 1, 1], &[], 64), [16, 1, 1]);
    }

    #[test]
    fn short_prompts_overtake_a_long_one_without_starving_it() {
        assert_eq!(share(&[1000, 40, 20], &[], 64), [16, 28, 20]);
    }
}
