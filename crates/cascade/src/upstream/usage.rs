//! Holds an upstream's count of tokens against the request and the reply that were seen.

use reflexd_chat::Usage;

/// For estimates. English and code take about so many.
pub(super) const BYTES_PER_TOKEN: usize = 4;

/// No tokenizer makes tokens of more, on average over a whole text.
const MOST_BYTES_PER_TOKEN: usize = 16;

/// A count up to so many times what is possible is an overrun, and is booked at the most. A larger one means nothing.
const OVERRUN: usize = 4;

/// Room for what a provider adds to a prompt, such as its instructions on tools.
const ADDED_TOKENS: usize = 1000;

/// What providers count for a large image, and for a usual one.
const IMAGE_TOKENS_AT_MOST: usize = 8000;
pub(super) const IMAGE_TOKENS: usize = 1500;

/// The most that a model is taken to reason unseen, where the request sets no limit.
const UNSEEN_TOKENS_AT_MOST: usize = 128 << 10;

/// What is known of a request's size.
#[derive(Clone, Copy)]
pub(super) struct Size {
    /// Of its body, without its images.
    pub(super) bytes: usize,
    /// The part of them that is sure to be in the prompt. A schema, for one, need not be.
    pub(super) text_bytes: usize,
    pub(super) images: usize,
    pub(super) max_output_tokens: Option<usize>,
}

fn held_between(count: usize, least: usize, most: usize) -> Option<usize> {
    (least..=most.saturating_mul(OVERRUN))
        .contains(&count)
        .then_some(count.min(most))
}

impl Size {
    /// Each token of text takes at least a byte.
    pub(super) fn most_input_tokens(self) -> usize {
        self.bytes + self.images * IMAGE_TOKENS_AT_MOST + ADDED_TOKENS
    }

    pub(super) fn estimate(self, reply_bytes: usize) -> Usage {
        Usage {
            prompt_tokens: self.bytes / BYTES_PER_TOKEN + self.images * IMAGE_TOKENS,
            generated_tokens: reply_bytes.div_ceil(BYTES_PER_TOKEN),
            ..Usage::default()
        }
    }

    /// The upstream's counts, with an estimate in place of the input's or the output's if that cannot be true.
    pub(super) fn checked(self, mut counted: Usage, reply_bytes: usize) -> Usage {
        let estimate = self.estimate(reply_bytes);
        let least_input = (self.text_bytes / MOST_BYTES_PER_TOKEN).max(1);
        let input = held_between(counted.prompt_tokens, least_input, self.most_input_tokens());
        if input != Some(counted.prompt_tokens) {
            counted.prompt_tokens = input.unwrap_or(estimate.prompt_tokens);
            counted.cached_tokens = 0;
            counted.cache_write_tokens = 0;
        }
        let most_output =
            reply_bytes.saturating_add(self.max_output_tokens.unwrap_or(UNSEEN_TOKENS_AT_MOST));
        let output = held_between(
            counted.generated_tokens,
            reply_bytes.div_ceil(MOST_BYTES_PER_TOKEN),
            most_output,
        );
        counted.generated_tokens = output.unwrap_or(estimate.generated_tokens);
        counted.reasoning_tokens = counted.reasoning_tokens.min(counted.generated_tokens);
        counted
    }
}

#[cfg(test)]
mod tests {
    use super::{Size, Usage};

    #[test]
    fn only_a_count_that_cannot_be_true_is_replaced() {
        let size = Size {
            bytes: 40_000,
            text_bytes: 16_000,
            images: 0,
            max_output_tokens: Some(5000),
        };
        let checked = |[prompt_tokens, generated_tokens]: [usize; 2]| {
            let counted = Usage {
                prompt_tokens,
                cached_tokens: 1,
                generated_tokens,
                ..Usage::default()
            };
            let usage = size.checked(counted, 400);
            [
                usage.prompt_tokens,
                usage.cached_tokens,
                usage.generated_tokens,
            ]
        };
        assert_eq!(checked([6000, 4900]), [6000, 1, 4900]);
        assert_eq!(checked([39_000, 60]), [39_000, 1, 60]);
        assert_eq!(checked([1000, 6000]), [1000, 1, 5400]);
        assert_eq!(checked([0, 0]), [10_000, 0, 100]);
        assert_eq!(checked([100, 4900]), [10_000, 0, 4900]);
        assert_eq!(checked([6000, 1 << 30]), [6000, 1, 100]);
    }
}
