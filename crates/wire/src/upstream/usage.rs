//! Reads the counts of tokens that an upstream reports.

use reflexd_chat::Usage;
use serde_json::Value;

/// A count is capped, so that no sum of an upstream's counts can overflow.
pub(crate) fn token_count(value: &Value) -> Option<usize> {
    let count = value.as_u64()?;
    Some(count.min(u32::MAX.into()) as usize)
}

/// OpenAI's two protocols count alike, and differ in the names of the `input` and `output` members.
pub(super) fn openai_usage(usage: &Value, input: &str, output: &str) -> Option<Usage> {
    let prompt_tokens = token_count(&usage[input])?;
    let generated_tokens = token_count(&usage[output])?;

    // Each detail is a part of its total, whatever the upstream says.
    let input_details = &usage[format!("{input}_details")];
    let output_details = &usage[format!("{output}_details")];
    let at_most = |value: &Value, total: usize| token_count(value).unwrap_or(0).min(total);
    let cached_tokens = at_most(&input_details["cached_tokens"], prompt_tokens);
    let uncached_tokens = prompt_tokens - cached_tokens;
    Some(Usage {
        prompt_tokens,
        cached_tokens,
        cache_write_tokens: at_most(&input_details["cache_write_tokens"], uncached_tokens),
        generated_tokens,
        reasoning_tokens: at_most(&output_details["reasoning_tokens"], generated_tokens),
    })
}
