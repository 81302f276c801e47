use reflexd_step::{Pick, Sampling, Span, StepError, Token};

use super::Sampler;

const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

fn logits() -> [f32; 4] {
    PROBABILITIES.map(f32::ln)
}

/// The first token of `history` is the prompt, and the rest were generated.
fn pick(logits: &[f32], history: &[u32], sampling: &Sampling) -> Result<Pick, StepError> {
    let tokens: Vec<Token> = history.iter().copied().map(Token).collect();
    let last = tokens.len() - 1..tokens.len();
    let span = Span {
        tokens: &tokens,
        known: tokens.len(),
        prompt_len: 1,
        distinct: &tokens,
        positions: last.clone(),
        picks: last,
        draws_next: false,
        pages: &[],
        window_pages: &[],
        state: None,
        sampling,
        allowed: &[],
    };
    Sampler::default().pick(logits, &span, tokens.len() - 1)
}

/// Checks the frequency of each token over many seeds against `weights`.
#[track_caller]
fn assert_draws(history: &[u32], sampling: Sampling, weights: [f32; 4]) {
    const DRAWS: u64 = 20_000;
    let mut frequencies = [0.0; 4];
    for seed in 0..DRAWS {
        let token = pick(
            &logits(),
            history,
            &Sampling {
                seed,
                ..sampling.clone()
            },
        )
        .unwrap()
        .token;
        frequencies[token.index()] += 1.0 / DRAWS as f32;
    }
    let expected = weights.map(|weight| weight / weights.iter().sum::<f32>());
    let agrees = |(actual, expected): (&f32, f32)| {
        (actual - expected).abs() < 0.012 && (*actual == 0.0) == (expected == 0.0)
    };
    assert!(
        frequencies.iter().zip(expected).all(agrees),
        "drew {frequencies:?}, not {expected:?}"
    );
}

#[test]
fn temperature_shapes_the_distribution() {
    let at = |temperature| Sampling {
        temperature,
        ..Sampling::default()
    };
    assert_draws(&[0], at(1.0), PROBABILITIES);
    assert_draws(&[0], at(0.5), PROBABILITIES.map(|p| p * p));
    assert_draws(&[0], at(1e-40), [0.0, 1.0, 0.0, 0.0]);
    assert_draws(&[0], at(0.0), [0.0, 1.0, 0.0, 0.0]);
}

#[test]
fn filters_cut_the_tail() {
    let all = Sampling::default;
    assert_draws(&[0], Sampling { top_k: 3, ..all() }, [0.0, 0.4, 0.2, 0.3]);
    assert_draws(
        &[0],
        Sampling {
            top_p: 0.65,
            ..all()
        },
        [0.0, 0.4, 0.0, 0.3],
    );
    assert_draws(
        &[0],
        Sampling {
            top_p: 0.0,
            ..all()
        },
        [0.0, 1.0, 0.0, 0.0],
    );
    assert_draws(
        &[0],
        Sampling {
            min_p: 0.45,
            ..all()
        },
        [0.0, 0.4, 0.2, 0.3],
    );
    // Among the best two, the first has 57% of the weight.
    assert_draws(
        &[0],
        Sampling {
            top_k: 2,
            top_p: 0.55,
            ..all()
        },
        [0.0, 1.0, 0.0, 0.0],
    );
}

#[test]
fn presence_and_frequency_count_only_the_reply() {
    let (history, halve) = ([0, 1, 3, 1], 2.0_f32.ln());
    assert_draws(
        &history,
        Sampling {
            presence_penalty: halve,
            ..Sampling::default()
        },
        [0.1, 0.2, 0.2, 0.15],
    );
    assert_draws(
        &history,
        Sampling {
            frequency_penalty: halve,
            ..Sampling::default()
        },
        [0.1, 0.1, 0.2, 0.15],
    );
}

#[test]
fn repetition_counts_the_prompt_too_and_each_token_once() {
    assert_draws(
        &[3, 1, 1],
        Sampling {
            repetition_penalty: 2.0,
            ..Sampling::default()
        },
        [0.1, 0.16, 0.2, 0.09],
    );
}

#[test]
fn bias_shifts_and_bans() {
    let logit_bias = vec![
        (Token(0), 3.0_f32.ln()),
        (Token(1), 100.0),
        (Token(1), f32::NEG_INFINITY),
    ];
    assert_draws(
        &[0],
        Sampling {
            logit_bias,
            ..Sampling::default()
        },
        [0.3, 0.0, 0.2, 0.3],
    );
}

#[test]
fn one_seed_gives_fresh_draws_at_each_position() {
    let draws = (1..40).map(|len| {
        pick(&logits(), &vec![0; len], &Sampling::default())
            .unwrap()
            .token
    });
    assert_eq!(draws.collect::<std::collections::HashSet<_>>().len(), 4);
}

#[test]
fn logprobs_come_before_temperature_and_bias() {
    let sampling = Sampling {
        temperature: 0.0,
        logit_bias: vec![(Token(0), 50.0)],
        logprobs: Some(2),
        ..Sampling::default()
    };
    let Pick { token, logprobs } =
        pick(&logits().map(|logit| logit + 7.0), &[0], &sampling).unwrap();
    let logprobs = logprobs.unwrap();
    assert_eq!(
        [token, logprobs.top[0].0, logprobs.top[1].0],
        [0, 1, 3].map(Token)
    );
    for (logprob, probability) in [
        (logprobs.picked, 0.1),
        (logprobs.top[0].1, 0.4),
        (logprobs.top[1].1, 0.3),
    ] {
        assert!((logprob.exp() - probability).abs() < 1e-6);
    }
}

#[test]
fn logits_that_are_not_finite_are_an_error() {
    for bad in [f32::NAN, f32::INFINITY] {
        assert!(pick(&[0.0, bad], &[0], &Sampling::default()).is_err());
    }
}
