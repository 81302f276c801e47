//! Tests of the sampling settings, on a vocabulary of four tokens.

use std::collections::HashSet;

use reflexd_step::{Pick, SamplingParams, Span, StepError, Token};

use super::{PickRows, Sampler, pick_from};

const ROWS: PickRows = PickRows { step: 0, logits: 0 };

const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

/// The weights of a draw that always gives the likeliest token.
const GREEDY: [f32; 4] = [0.0, 1.0, 0.0, 0.0];

fn logits() -> [f32; 4] {
    PROBABILITIES.map(f32::ln)
}

/// The span that computes the last of `tokens`. Only the first is the prompt.
fn last_span<'a>(tokens: &'a [Token], sampling: &'a SamplingParams) -> Span<'a> {
    let position = tokens.len() - 1;
    Span {
        tokens,
        known_len: tokens.len(),
        prompt_len: 1,
        distinct_tokens: tokens,
        positions: position..position + 1,
        picks: vec![position],
        next_tokens: 0,
        unread_pick: None,
        pages: &[],
        window_pages: &[],
        state: None,
        adapter: None,
        sampling,
        allowed: &[],
    }
}

fn pick(logits: &[f32], history: &[u32], sampling: &SamplingParams) -> Result<Pick, StepError> {
    let tokens: Vec<Token> = history.iter().copied().map(Token).collect();
    let draw = Sampler::default().draw_after(&last_span(&tokens, sampling), tokens.len() - 1, ROWS);
    pick_from(reflexd_compute::Sampler::default().pick(logits, &[], &draw))
}

/// Checks the frequency of each token over many seeds against `weights`.
#[track_caller]
fn assert_draws(history: &[u32], mut sampling: SamplingParams, weights: [f32; 4]) {
    const DRAWS: u64 = 20_000;
    let mut frequencies = [0.0_f32; 4];
    for seed in 0..DRAWS {
        sampling.seed = seed;
        let token = pick(&logits(), history, &sampling).unwrap().token;
        frequencies[token.index()] += 1.0 / DRAWS as f32;
    }

    let total: f32 = weights.iter().sum();
    let probabilities = weights.map(|weight| weight / total);
    let report = format!("drew {frequencies:?}, not {probabilities:?}");
    for (frequency, probability) in frequencies.into_iter().zip(probabilities) {
        assert!((frequency - probability).abs() < 0.012, "{report}");
        assert_eq!(frequency == 0.0, probability == 0.0, "{report}");
    }
}

#[test]
fn temperature_shapes_the_distribution() {
    let at = |temperature| SamplingParams {
        temperature,
        ..SamplingParams::default()
    };
    assert_draws(&[0], at(1.0), PROBABILITIES);
    assert_draws(&[0], at(0.5), PROBABILITIES.map(|p| p * p));
    assert_draws(&[0], at(1e-40), GREEDY);
    assert_draws(&[0], at(0.0), GREEDY);
}

#[test]
fn top_k_keeps_the_likeliest_tokens() {
    let sampling = SamplingParams {
        top_k: 3,
        ..SamplingParams::default()
    };
    assert_draws(&[0], sampling, [0.0, 0.4, 0.2, 0.3]);
}

#[test]
fn top_p_keeps_enough_tokens_to_reach_it() {
    let at = |top_p| SamplingParams {
        top_p,
        ..SamplingParams::default()
    };
    assert_draws(&[0], at(0.65), [0.0, 0.4, 0.0, 0.3]);
    assert_draws(&[0], at(0.0), GREEDY);
}

#[test]
fn min_p_is_relative_to_the_likeliest_token() {
    let sampling = SamplingParams {
        min_p: 0.45,
        ..SamplingParams::default()
    };
    assert_draws(&[0], sampling, [0.0, 0.4, 0.2, 0.3]);
}

#[test]
fn top_p_applies_to_what_top_k_leaves() {
    // Among the best two, the first has 57% of the weight.
    let sampling = SamplingParams {
        top_k: 2,
        top_p: 0.55,
        ..SamplingParams::default()
    };
    assert_draws(&[0], sampling, GREEDY);
}

#[test]
fn presence_and_frequency_count_only_the_reply() {
    let history = [0, 1, 3, 1];
    let halving = 2.0_f32.ln();

    let presence = SamplingParams {
        presence_penalty: halving,
        ..SamplingParams::default()
    };
    assert_draws(&history, presence, [0.1, 0.2, 0.2, 0.15]);

    let frequency = SamplingParams {
        frequency_penalty: halving,
        ..SamplingParams::default()
    };
    assert_draws(&history, frequency, [0.1, 0.1, 0.2, 0.15]);
}

#[test]
fn repetition_counts_the_prompt_too_and_each_token_once() {
    let sampling = SamplingParams {
        repetition_penalty: 2.0,
        ..SamplingParams::default()
    };
    assert_draws(&[3, 1, 1], sampling, [0.1, 0.16, 0.2, 0.09]);
}

#[test]
fn bias_shifts_and_bans() {
    let sampling = SamplingParams {
        logit_bias: vec![
            (Token(0), 3.0_f32.ln()),
            (Token(1), 100.0),
            (Token(1), f32::NEG_INFINITY),
        ],
        ..SamplingParams::default()
    };
    assert_draws(&[0], sampling, [0.3, 0.0, 0.2, 0.3]);
}

#[test]
fn one_seed_gives_fresh_draws_at_each_position() {
    let mut drawn = HashSet::new();
    for len in 1..40 {
        let history = vec![0; len];
        let pick = pick(&logits(), &history, &SamplingParams::default()).unwrap();
        drawn.insert(pick.token);
    }
    assert_eq!(drawn.len(), 4);
}

#[test]
fn logprobs_come_before_temperature_and_bias() {
    let sampling = SamplingParams {
        temperature: 0.0,
        logit_bias: vec![(Token(0), 50.0)],
        logprobs: Some(2),
        ..SamplingParams::default()
    };
    let unnormalized = logits().map(|logit| logit + 7.0);
    let pick = pick(&unnormalized, &[0], &sampling).unwrap();
    let logprobs = pick.logprobs.unwrap();

    let actual = [
        (pick.token, logprobs.picked),
        logprobs.top[0],
        logprobs.top[1],
    ];
    let expected = [(Token(0), 0.1), (Token(1), 0.4), (Token(3), 0.3)];
    for ((token, logprob), (expected_token, probability)) in actual.into_iter().zip(expected) {
        assert_eq!(token, expected_token);
        assert!((logprob.exp() - probability).abs() < 1e-6);
    }
}

#[test]
fn logits_that_are_not_finite_are_an_error() {
    for bad in [f32::NAN, f32::INFINITY] {
        assert!(pick(&[0.0, bad], &[0], &SamplingParams::default()).is_err());
    }
}

#[test]
fn an_unread_token_gets_the_adjustment_that_it_would_if_it_were_known() {
    let sampling = SamplingParams {
        presence_penalty: 1.5,
        frequency_penalty: 0.3,
        repetition_penalty: 1.1,
        logit_bias: vec![(Token(1), 0.7), (Token(3), -2.0), (Token(1), 0.1)],
        ..SamplingParams::default()
    };
    let earlier = [0, 1, 2, 1].map(Token);
    let unread_span = Span {
        positions: 4..5,
        picks: vec![4],
        unread_pick: Some(0),
        ..last_span(&earlier, &sampling)
    };
    let ahead = Sampler::default().draw_after(&unread_span, 4, ROWS);
    let unread = ahead.unread_adjustment.unwrap();

    for token in 0..5 {
        let tokens = [&earlier[..], &[Token(token)]].concat();
        let known = Sampler::default().draw_after(&last_span(&tokens, &sampling), 4, ROWS);
        let expected = known
            .adjustments
            .iter()
            .find(|each| each.token == token)
            .unwrap();

        let index = ahead
            .adjustments
            .iter()
            .position(|each| each.token == token);
        let bias = index.map_or(unread.other_bias, |index| unread.listed_biases[index]);
        assert_eq!((unread.penalty, bias), (expected.penalty, expected.bias));
    }
}
