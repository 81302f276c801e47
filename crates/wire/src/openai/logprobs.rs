//! Encodes the member `logprobs` of a choice, which has a different shape at each endpoint.

use reflexd_chat::{ScoredToken, TokenText};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::Endpoint;

pub(super) const MAX_TOP_LOGPROBS: i64 = 20;

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Logprobs<'a> {
    Chat {
        content: PerToken<'a>,
        /// This is always null.
        refusal: (),
    },
    Completions {
        tokens: PerToken<'a>,
        token_logprobs: PerToken<'a>,
        top_logprobs: PerToken<'a>,
        text_offset: PerToken<'a>,
    },
}

/// An array with an item for each token. The items are made as they are written, because one
/// `Value` of them all would take twenty times the memory of its text.
pub(super) struct PerToken<'a> {
    tokens: &'a [ScoredToken],
    item: fn(&ScoredToken) -> Value,
}

impl Serialize for PerToken<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.tokens.iter().map(self.item))
    }
}

impl<'a> Logprobs<'a> {
    pub(super) fn new(endpoint: Endpoint, tokens: &'a [ScoredToken]) -> Self {
        let per_token = |item: fn(&ScoredToken) -> Value| PerToken { tokens, item };
        match endpoint {
            Endpoint::Chat => Self::Chat {
                content: per_token(chat_item),
                refusal: (),
            },
            Endpoint::Completions => Self::Completions {
                tokens: per_token(|token| token_label(&token.text).into()),
                token_logprobs: per_token(token_logprob),
                top_logprobs: per_token(top_logprobs_by_label),
                text_offset: per_token(|token| token.offset.into()),
            },
        }
    }
}

fn chat_item(token: &ScoredToken) -> Value {
    let Some(score) = &token.score else {
        return Value::Null;
    };
    let mut item = chat_entry(&token.text, score.logprob);
    item["top_logprobs"] = score
        .top
        .iter()
        .map(|(text, logprob)| chat_entry(text, *logprob))
        .collect();
    item
}

fn chat_entry(text: &TokenText, logprob: f32) -> Value {
    json!({"token": token_label(text), "logprob": logprob, "bytes": text.bytes})
}

fn token_logprob(token: &ScoredToken) -> Value {
    match &token.score {
        Some(score) => score.logprob.into(),
        None => Value::Null,
    }
}

fn top_logprobs_by_label(token: &ScoredToken) -> Value {
    let Some(score) = &token.score else {
        return Value::Null;
    };
    let mut top = Map::new();
    for (text, logprob) in &score.top {
        top.entry(token_label(text)).or_insert(json!(logprob));
    }
    // The sampled token is listed even when it is not among the likeliest.
    top.entry(token_label(&token.text))
        .or_insert(json!(score.logprob));
    top.into()
}

/// Names a token in a way that tells it from the others, even if it is not whole characters.
fn token_label(text: &TokenText) -> String {
    match std::str::from_utf8(&text.bytes) {
        Ok("") => format!("token_id:{}", text.token.0),
        Ok(text) => text.to_owned(),
        Err(_) => {
            let mut label = "bytes:".to_owned();
            for byte in &text.bytes {
                label += &format!("\\x{byte:02x}");
            }
            label
        }
    }
}
