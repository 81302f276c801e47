//! A body is refused with a reason, or can be rendered, sent upstream and answered. Every route
//! gets every input.

use std::sync::LazyLock;

use reflexd_chat::{ApiError, ChatProcessor, Event, FinishReason, Prompt, Reason, Route, Usage};
use reflexd_wire::decisions::{Answer, DecisionProtocol, DecisionReply, Distribution};
use reflexd_wire::upstream::{Dialect, UpstreamTurn};
use reflexd_wire::{Protocol, feedback, http_status, tokens};

use crate::encoding::{assert_encodable, assert_json_object, decode_request};
use crate::fixtures::{CHAT_PROTOCOLS, UPSTREAM_APIS, split_seeds, tiny_model};

const CONTEXT_TOKENS: usize = 4096;

static PROCESSOR: LazyLock<ChatProcessor> =
    LazyLock::new(|| ChatProcessor::load(&tiny_model("mistral"), None).unwrap());

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    split_seeds(include_str!("../seeds/requests.txt"))
}

/// Returns whether a route accepted the body.
pub(crate) fn check(body: &[u8]) -> bool {
    let mut is_accepted = check_generation(Protocol::Completions, body);
    is_accepted |= check_generation(Protocol::Infill, body);
    for protocol in CHAT_PROTOCOLS {
        is_accepted |= check_generation(protocol, body);
    }
    for protocol in [DecisionProtocol::SystemOne, DecisionProtocol::OpenAi] {
        is_accepted |= check_decision(protocol, body);
    }
    is_accepted |= accepted(tokens::decode_detokenize(body)).is_some();
    is_accepted |= accepted(feedback::decode(body)).is_some();

    // Only the refusals of these two routes are checked. What they accept does not count.
    accepted(tokens::decode_tokenize(body));
    accepted(feedback::decode_version(body));
    is_accepted
}

/// Returns what was decoded, or checks that the error blames the client and gives a reason.
fn accepted<T>(outcome: Result<T, ApiError>) -> Option<T> {
    if let Err(error) = &outcome {
        assert!((400..500).contains(&http_status(error.kind)), "{error:?}");
        assert!(!error.message.is_empty(), "{error:?}");
    }
    outcome.ok()
}

fn check_generation(protocol: Protocol, body: &[u8]) -> bool {
    let Some(decoded) = accepted(decode_request(protocol, body)) else {
        return false;
    };
    let query = decoded.query;
    for prompt in &query.prompts {
        render_everywhere(prompt, &query.stop);
    }

    let choices = query.prompts.len() * query.choices;
    assert!((1..=128).contains(&choices));
    assert_encodable(decoded.encoder, &reply_events(choices));
    true
}

/// Renders a prompt for the local model and for each kind of upstream. They may refuse it, but must
/// not panic.
fn render_everywhere(prompt: &Prompt, stop: &[String]) {
    PROCESSOR.encode(prompt, CONTEXT_TOKENS).ok();

    let Prompt::Chat(conversation) = prompt else {
        return;
    };
    let turn = UpstreamTurn {
        model: None,
        conversation,
        sampling: &Default::default(),
        stop,
        max_tokens: Some(9),
        is_chat: true,
    };
    for api in UPSTREAM_APIS {
        Dialect::plain(api).request(turn);
    }
}

/// Makes a reply whose text has a blank line, which would end an event if it were not escaped.
fn reply_events(choices: usize) -> Vec<Event> {
    let mut events = Vec::new();
    for choice in 0..choices {
        events.push(Event::Output {
            choice,
            text: "a\n\nb".into(),
            tokens: Vec::new(),
        });
        events.push(Event::Finished {
            choice,
            reason: FinishReason::Stop,
        });
    }
    events.push(Event::Usage(Usage::default()));
    events
}

fn check_decision(protocol: DecisionProtocol, body: &[u8]) -> bool {
    let Some((request, encoder)) = accepted(protocol.decode(body)) else {
        return false;
    };

    let mut answers = Vec::new();
    for question in &request.questions {
        let options = question.options.len();
        answers.push(Answer {
            distribution: Distribution::certain(options - 1, options),
            route: Route::new(String::new(), "local", Reason::Confident),
        });
    }
    let reply = DecisionReply {
        model: String::new(),
        answers,
        usage: Usage::default(),
        run: None,
    };
    assert_json_object(&encoder.encode(&reply));
    true
}
