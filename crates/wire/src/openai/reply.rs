//! Replies and stream chunks, which the two endpoints wrap alike.

use reflexd_chat::{Event, Finish, Query, Reply, ScoredToken, TokenText, Usage};
use serde_json::{Value, json};

use super::{Delivery, Endpoint, chat, completions};

/// Encodes the answer to one request.
pub struct Encoder {
    endpoint: Endpoint,
    delivery: Delivery,
    id: String,
    model: String,
    created: u64,
    choices: usize,
    logprobs: bool,
}

impl Encoder {
    /// `created` is in seconds since the Unix epoch.
    pub fn new(endpoint: Endpoint, delivery: Delivery, query: &Query, model: &str, created: u64) -> Self {
        let prefix = if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            endpoint,
            delivery,
            id: format!("{prefix}-{:032x}", fastrand::u128(..)),
            model: model.to_owned(),
            created,
            choices: query.choices,
            logprobs: query.sampling.logprobs.is_some(),
        }
    }

    pub fn whole(&self, reply: &Reply) -> Value {
        let choices = reply.choices.iter().enumerate().map(|(index, choice)| {
            let message = || ("message", json!({"role": "assistant", "content": choice.text, "refusal": null}));
            self.choice(index, message, &choice.text, self.logprobs.then_some(&choice.tokens), choice.finish)
        });
        self.envelope(choices.collect(), Some(reply.usage))
    }

    /// The chunks that open a stream.
    pub fn opening(&self) -> Vec<Value> {
        let role = || ("delta", json!({"role": "assistant", "content": ""}));
        let choices = if self.endpoint == Endpoint::Chat { self.choices } else { 0 };
        (0..choices).map(|index| self.envelope(vec![self.choice(index, role, "", None, None)], None)).collect()
    }

    pub fn chunk(&self, event: &Event) -> Option<Value> {
        let choice = match event {
            Event::Output { choice, text, tokens } => {
                let delta = || ("delta", json!({"content": text}));
                self.choice(*choice, delta, text, self.logprobs.then_some(tokens), None)
            }
            Event::Finished { choice, reason } => {
                self.choice(*choice, || ("delta", json!({})), "", None, Some(*reason))
            }
            Event::Usage(usage) => return self.includes_usage().then(|| self.envelope(Vec::new(), Some(*usage))),
        };
        Some(self.envelope(vec![choice], None))
    }

    fn includes_usage(&self) -> bool {
        self.delivery != Delivery::Streamed { include_usage: false }
    }

    /// A chat choice holds the member that `chat_member` gives, and a text choice holds `text`.
    fn choice(
        &self,
        index: usize,
        chat_member: impl FnOnce() -> (&'static str, Value),
        text: &str,
        tokens: Option<&[ScoredToken]>,
        finish: Option<Finish>,
    ) -> Value {
        let ((key, content), logprobs) = match self.endpoint {
            Endpoint::Chat => (chat_member(), tokens.map(chat::logprobs)),
            Endpoint::Completions => (("text", text.into()), tokens.map(completions::logprobs)),
        };
        let finish = finish.map(|finish| match finish {
            Finish::Stop => "stop",
            Finish::Length => "length",
        });
        json!({"index": index, key: content, "logprobs": logprobs, "finish_reason": finish})
    }

    fn envelope(&self, choices: Vec<Value>, usage: Option<Usage>) -> Value {
        let object = match (self.endpoint, self.delivery) {
            (Endpoint::Chat, Delivery::Whole) => "chat.completion",
            (Endpoint::Chat, Delivery::Streamed { .. }) => "chat.completion.chunk",
            (Endpoint::Completions, _) => "text_completion",
        };
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        body["choices"] = choices.into();
        if self.includes_usage() {
            body["usage"] = usage.map(usage_body).into();
        }
        body
    }
}

fn usage_body(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    })
}

/// A name for a token that tells it from the others even when it is not whole characters.
pub(super) fn label(text: &TokenText) -> String {
    match std::str::from_utf8(&text.bytes) {
        Ok("") => format!("token_id:{}", text.token.0),
        Ok(text) => text.to_owned(),
        Err(_) => text.bytes.iter().fold("bytes:".to_owned(), |label, byte| format!("{label}\\x{byte:02x}")),
    }
}
