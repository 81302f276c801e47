//! Works out from a trajectory's body and reply what a server now records as it happens. What
//! cannot be decoded is left out of that, and stays in the body and the reply.

use reflexd_chat::{Choice, Conversation, LOCAL, Reply, Usage};
use reflexd_wire::Protocol;
use reflexd_wire::upstream::{Api, Dialect, UpstreamTurn};
use serde_json::{Map, Value};

use crate::step::{Answerer, Exchange, Outcome};

const CHATS: [(Protocol, Api); 3] = [
    (Protocol::Chat, Api::Chat),
    (Protocol::Responses, Api::Responses),
    (Protocol::Messages, Api::Messages),
];

pub(super) fn exchange(path: &str, body: String, reply: String) -> Exchange {
    let parsed: Value = serde_json::from_str(&reply).unwrap_or_default();
    let mut exchange = Exchange {
        usage: usage(&parsed["usage"]),
        outcome: outcome(&parsed),
        ..Exchange::default()
    };
    if let Some(&(protocol, api)) = CHATS.iter().find(|(protocol, _)| protocol.path() == path) {
        exchange.conversation = protocol.conversation_of(body.as_bytes()).ok().flatten();
        exchange.choices = choices(api, &parsed).unwrap_or_default();
    }
    exchange.body = body;
    exchange.reply = Some(reply);
    exchange
}

/// The server's own reply is read as an upstream's would be.
fn choices(api: Api, reply: &Value) -> Option<Vec<Choice>> {
    let mut decoder = Dialect::plain(api).decoder(UpstreamTurn {
        model: None,
        conversation: &Conversation::default(),
        sampling: &Map::new(),
        stop: &[],
        max_tokens: None,
        is_chat: false,
    });
    decoder.push_whole(reply).ok()?;
    let mut whole = Reply::default();
    for event in decoder.finish().ok()? {
        whole.absorb(event);
    }
    Some(whole.choices)
}

/// Each protocol has only some of these members.
fn usage(usage: &Value) -> Usage {
    let sum = |pointers: &[&str]| {
        let counts = pointers.iter().filter_map(|at| usage.pointer(at)?.as_u64());
        counts
            .map(|count| count.min(u32::MAX.into()) as usize)
            .sum()
    };
    Usage {
        prompt_tokens: sum(&[
            "/prompt_tokens",
            "/input_tokens",
            "/cache_read_input_tokens",
            "/cache_creation_input_tokens",
        ]),
        cached_tokens: sum(&[
            "/prompt_tokens_details/cached_tokens",
            "/input_tokens_details/cached_tokens",
            "/cache_read_input_tokens",
        ]),
        generated_tokens: sum(&["/completion_tokens", "/output_tokens"]),
        ..Usage::default()
    }
}

fn outcome(reply: &Value) -> Outcome {
    if reply.is_null() {
        return Outcome::Cancelled {
            cost_usd: Some(0.0),
        };
    }
    if !reply["error"].is_null() || !reply["detail"].is_null() {
        return Outcome::Failed {
            cost_usd: Some(0.0),
        };
    }

    let answers: Vec<&Value> = match &reply["answers"] {
        Value::Object(by_name) => by_name.values().collect(),
        Value::Array(list) => list.iter().collect(),
        _ => vec![reply],
    };
    let mut answerer = Answerer::new(&[], |_| true);
    for route in answers.iter().map(|answer| &answer["reflexd"]) {
        let Some(tier) = route["tier"].as_str() else {
            continue;
        };
        let costs = answerer.cost_usd.zip(route["cost_usd"].as_f64());
        answerer.cost_usd = costs.map(|(so_far, more)| so_far + more);
        if answerer.tier == LOCAL {
            answerer.tier = tier.to_owned();
            answerer.reason = route["reason"].as_str().map(str::to_owned);
            answerer.may_learn = (tier == LOCAL).then_some(true);
        }
    }
    Outcome::Answered(answerer)
}
