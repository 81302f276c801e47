//! A body is refused with a reason, or can be rendered, sent upstream and answered. Every route gets every input.

use std::sync::LazyLock;

use reflexd_chat::{ApiError, Event, Finish, Prompt, Prompter, Reason, Route, Usage};
use reflexd_wire::decisions::{Answer, DecisionProtocol, Distribution, Verdict};
use reflexd_wire::upstream::Turn;
use reflexd_wire::{Decoded, feedback, tokens};

use crate::events::{PROTOCOLS, assert_encodable, assert_json, decode};
use crate::replies::APIS;
use crate::{paragraphs, tiny};

const CONTEXT: usize = 4096;

static PROMPTER: LazyLock<Prompter> =
    LazyLock::new(|| Prompter::load(&tiny("mistral"), None).unwrap());

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    paragraphs(include_str!("../seeds/requests.txt"))
}

fn taken<T>(outcome: Result<T, ApiError>) -> Option<T> {
    let explained = |error: &ApiError| {
        assert!(
            (400..500).contains(&reflexd_wire::http_status(error.kind))
                && !error.message.is_empty(),
            "{error:?}"
        )
    };
    outcome.inspect_err(explained).ok()
}

pub(crate) fn check(body: &[u8]) -> bool {
    let queries = PROTOCOLS
        .into_iter()
        .filter_map(|protocol| taken(decode(protocol, body)))
        .map(answer)
        .count();
    let inquiries = [DecisionProtocol::SystemOne, DecisionProtocol::OpenAi]
        .into_iter()
        .filter(|protocol| decide(*protocol, body))
        .count();
    taken(tokens::decode_tokenize(body));
    taken(feedback::decode_version(body));
    let is_taken_elsewhere =
        taken(tokens::decode_detokenize(body)).is_some() | taken(feedback::decode(body)).is_some();
    queries + inquiries > 0 || is_taken_elsewhere
}

fn answer(Decoded { query, encoder, .. }: Decoded) {
    for prompt in &query.prompts {
        PROMPTER.encode(prompt, CONTEXT).ok();
        let Prompt::Chat(conversation) = prompt else {
            continue;
        };
        let (sampling, stop) = (&Default::default(), &query.stop[..]);
        for api in APIS {
            api.request(Turn {
                model: None,
                conversation,
                sampling,
                stop,
                max_tokens: Some(9),
                is_chat: true,
            })
            .ok();
        }
    }
    let choices = query.prompts.len() * query.choices;
    assert!((1..=128).contains(&choices));
    let reply = |choice| {
        [
            Event::Output {
                choice,
                text: "a\n\nb".into(),
                tokens: Vec::new(),
            },
            Event::Finished {
                choice,
                reason: Finish::Stop,
            },
        ]
    };
    assert_encodable(
        encoder,
        &(0..choices)
            .flat_map(reply)
            .chain([Event::Usage(Usage::default())])
            .collect::<Vec<_>>(),
    );
}

fn decide(protocol: DecisionProtocol, body: &[u8]) -> bool {
    let Some((inquiry, encoder)) = taken(protocol.decode(body)) else {
        return false;
    };
    let answers = inquiry.questions.iter().map(|question| Answer {
        distribution: Distribution::certain(question.options.len() - 1, question.options.len()),
        route: Route::new(String::new(), "local", Reason::Confident),
    });
    assert_json(&encoder.encode(&Verdict {
        model: String::new(),
        answers: answers.collect(),
        usage: Usage::default(),
    }));
    true
}
