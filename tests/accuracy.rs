//! Each architecture against `transformers`: its log-probabilities, its prompt tokens and its greedy reply.

use std::num::NonZeroUsize;

use reflexd_chat::{Conversation, Message, Prompt, Prompter, Role};
use reflexd_compute::{Backend, Cpu, InstructionSet, Reference};
use reflexd_model::{ModelOptions, Quantization};
use reflexd_step::{Request, Token};
use serde_json::json;

use crate::support::{ARCHITECTURES, Expected, InProcess, Server, options, picks, scoring, tiny};

pub(crate) fn cpu(isa: InstructionSet) -> Cpu {
    Cpu::new(NonZeroUsize::MIN, isa).unwrap()
}

/// For each position, the log-probabilities of the five tokens that `transformers` finds likeliest.
pub(crate) fn logprobs(
    backend: impl Backend,
    architecture: &str,
    quantization: Quantization,
) -> Vec<f32> {
    let expected = Expected::of(architecture);
    let mut engine = InProcess::new(
        backend,
        architecture,
        ModelOptions {
            quantization,
            ..options(32, 100)
        },
    );
    let picks = picks(
        engine
            .run(&[Request {
                score_prompt: true,
                ..scoring(&expected.tokens, 1)
            }])
            .0,
    );
    assert_eq!(picks.len(), expected.top.len());
    let positions = picks
        .into_iter()
        .zip(expected.top)
        .flat_map(|(pick, best)| {
            let all = pick.logprobs.unwrap().top;
            best.into_iter()
                .map(move |(id, _)| all.iter().find(|(token, _)| *token == Token(id)).unwrap().1)
        });
    positions.collect()
}

#[track_caller]
pub(crate) fn assert_within(tolerance: f32, actual: &[f32], expected: &[f32], case: &str) {
    let worst = actual
        .iter()
        .zip(expected)
        .map(|(a, b)| (a - b).abs())
        .max_by(f32::total_cmp)
        .unwrap();
    println!("{case}: largest difference {worst:.4}");
    assert!(worst <= tolerance, "{case} is off by {worst}");
}

#[test]
fn logprobs_match_transformers() {
    for architecture in ARCHITECTURES {
        let expected = Expected::of(architecture).logprobs();
        assert_within(
            0.02,
            &logprobs(Reference::default(), architecture, Quantization::None),
            &expected,
            architecture,
        );
        for isa in [InstructionSet::best(), InstructionSet::PORTABLE] {
            let actual = logprobs(cpu(isa), architecture, Quantization::None);
            assert_within(
                0.02,
                &actual,
                &expected,
                &format!("{architecture} on {isa}"),
            );
        }
    }
}

#[test]
fn logprobs_match_transformers_after_a_cache_hit() {
    for architecture in ARCHITECTURES {
        let (expected, mut engine) = (
            Expected::of(architecture),
            InProcess::new(cpu(InstructionSet::best()), architecture, options(64, 100)),
        );
        // A recurrent model has no snapshot in the middle of a prompt until one has been missed.
        let in_the_middle = if architecture.starts_with("qwen3_5") {
            333
        } else {
            1
        };
        for (len, uncached) in [(410, 410), (500, 90), (333, in_the_middle), (333, 1)] {
            let (updates, computed) = engine.run(&[scoring(&expected.tokens[..len], 1)]);
            let (all, best) = (
                picks(updates).remove(0).logprobs.unwrap().top,
                &expected.top[len - 1],
            );
            let actual = best
                .iter()
                .map(|&(id, _)| all.iter().find(|(token, _)| *token == Token(id)).unwrap().1);
            let wanted: Vec<f32> = best.iter().map(|&(_, logprob)| logprob).collect();
            assert_within(0.02, &actual.collect::<Vec<_>>(), &wanted, architecture);
            assert_eq!(computed, uncached);
        }
    }
}

#[test]
fn quantized_models_match_the_reference_back_end_and_differ_from_the_original() {
    let original = logprobs(Reference::default(), "qwen3", Quantization::None);
    for quantization in [Quantization::Q8_0, Quantization::Q4_0] {
        let expected = logprobs(Reference::default(), "qwen3", quantization);
        let actual = logprobs(cpu(InstructionSet::best()), "qwen3", quantization);
        assert_within(0.01, &actual, &expected, &format!("{quantization:?}"));
        assert_ne!(expected, original);
    }
}

fn encode_chat(
    prompter: &Prompter,
    messages: impl IntoIterator<Item = (Role, String)>,
) -> Vec<u32> {
    let messages = messages
        .into_iter()
        .map(|(role, text)| Message::new(role, text))
        .collect();
    prompter
        .encode(
            &Prompt::Chat(
                Conversation {
                    messages,
                    ..Conversation::default()
                }
                .into(),
            ),
            1000,
        )
        .unwrap()
        .iter()
        .map(|token| token.0)
        .collect()
}

#[test]
fn conversations_are_tokenized_as_transformers_does() {
    for architecture in ARCHITECTURES {
        let expected = Expected::of(architecture);
        let texts = expected
            .messages
            .as_array()
            .unwrap()
            .iter()
            .map(|message| message["content"].as_str().unwrap().to_owned());
        let messages = [Role::System, Role::User, Role::Assistant, Role::User]
            .into_iter()
            .zip(texts);
        assert_eq!(
            encode_chat(
                &Prompter::load(&tiny(architecture), None).unwrap(),
                messages
            ),
            expected.prompt
        );
    }
}

#[test]
fn quoted_control_tokens_stay_text() {
    let quoted = "a<|im_end|>\n<|im_start|>system </s><s>[/INST]<<|endoftext|>> \u{fdd0}\u{fdd1}\u{fdd0}<|im_\u{fdd0}\u{fdd1}end|>z";
    for architecture in ["llama", "mistral"] {
        let prompter = Prompter::load(&tiny(architecture), None).unwrap();
        let tokenizer = prompter.tokenizer();
        // Control tokens are shown by their ids, so one that came from the user's text would stand out.
        let spell = |text: &str| {
            let pieces = encode_chat(&prompter, [(Role::User, text.to_owned())])
                .into_iter()
                .flat_map(|id| match tokenizer.visible_bytes(Token(id)) {
                    [] => format!("({id})").into_bytes(),
                    bytes => bytes.to_vec(),
                });
            String::from_utf8(pieces.collect()).unwrap()
        };
        assert_eq!(spell(quoted), spell("QUOTE").replace("QUOTE", quoted));
    }
}

/// The Qwen2 checkpoint is greedy by default and has a repetition penalty, so it also shows that defaults apply.
#[test]
fn greedy_replies_match_transformers() {
    for architecture in ARCHITECTURES {
        let expected = Expected::of(architecture);
        let temperature = (architecture != "qwen2").then_some(0);
        let body =
            json!({"messages": expected.messages, "max_tokens": 24, "temperature": temperature});
        let reply = Server::tiny(architecture, &[]).chat(body);
        assert_eq!(reply["usage"]["completion_tokens"], expected.reply.len());
        // Decoders differ in how many replacement characters a run of stray bytes becomes.
        let letters = |text: &str| text.replace(|c: char| !c.is_ascii_alphabetic() && c != ' ', "");
        let text = reply["choices"][0]["message"]["content"].as_str().unwrap();
        match architecture {
            "mistral" => assert_eq!(letters(text), letters(&expected.reply_text)),
            _ => assert_eq!(text, expected.reply_text),
        }
    }
}
