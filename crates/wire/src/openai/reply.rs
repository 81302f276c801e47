//! Replies and stream chunks, which the two endpoints wrap alike.

use reflexd_chat::{Event, Finish, Query, Reply, ScoredToken, TokenText, Usage};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{Delivery, Endpoint, chat, completions};

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct Choice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Logprobs<'a> {
    Chat(chat::Logprobs<'a>),
    Completions(completions::Logprobs<'a>),
}

/// An array whose items are made as they are written. As one `Value` it would take twenty times its text's memory.
pub(super) struct EachToken<'a>(pub(super) &'a [ScoredToken], pub(super) fn(&ScoredToken) -> Value);

impl Serialize for EachToken<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(self.1))
    }
}

/// Encodes the answer to one request as JSON text.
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

    pub fn whole(&self, reply: &Reply) -> String {
        let choices = reply.choices.iter().enumerate().map(|(index, choice)| {
            let message = || json!({"message": {"role": "assistant", "content": choice.text, "refusal": null}});
            self.choice(index, message, &choice.text, self.logprobs.then_some(&choice.tokens), choice.finish)
        });
        self.envelope(choices.collect(), Some(reply.usage))
    }

    /// The chunks that open a stream.
    pub fn opening(&self) -> Vec<String> {
        let role = || json!({"delta": {"role": "assistant", "content": ""}});
        let choices = if self.endpoint == Endpoint::Chat { self.choices } else { 0 };
        (0..choices).map(|index| self.envelope(vec![self.choice(index, role, "", None, None)], None)).collect()
    }

    pub fn chunk(&self, event: &Event) -> Option<String> {
        let choice = match event {
            Event::Output { choice, text, tokens } => {
                let delta = || json!({"delta": {"content": text}});
                self.choice(*choice, delta, text, self.logprobs.then_some(tokens), None)
            }
            Event::Finished { choice, reason } => {
                self.choice(*choice, || json!({"delta": {}}), "", None, Some(*reason))
            }
            Event::Usage(usage) => return self.includes_usage().then(|| self.envelope(Vec::new(), Some(*usage))),
        };
        Some(self.envelope(vec![choice], None))
    }

    fn includes_usage(&self) -> bool {
        self.delivery != Delivery::Streamed { include_usage: false }
    }

    /// A chat choice holds the member that `chat_member` gives, and a text choice holds `text`.
    fn choice<'a>(
        &self,
        index: usize,
        chat_member: impl FnOnce() -> Value,
        text: &str,
        tokens: Option<&'a [ScoredToken]>,
        finish: Option<Finish>,
    ) -> Choice<'a> {
        let (content, logprobs) = match self.endpoint {
            Endpoint::Chat => (chat_member(), tokens.map(chat::Logprobs::new).map(Logprobs::Chat)),
            Endpoint::Completions => {
                (json!({"text": text}), tokens.map(completions::Logprobs::new).map(Logprobs::Completions))
            }
        };
        let finish_reason = finish.map(|finish| match finish {
            Finish::Stop => "stop",
            Finish::Length => "length",
        });
        Choice { index, content, logprobs, finish_reason }
    }

    fn envelope(&self, choices: Vec<Choice<'_>>, usage: Option<Usage>) -> String {
        let object = match (self.endpoint, self.delivery) {
            (Endpoint::Chat, Delivery::Whole) => "chat.completion",
            (Endpoint::Chat, Delivery::Streamed { .. }) => "chat.completion.chunk",
            (Endpoint::Completions, _) => "text_completion",
        };
        let usage = self.includes_usage().then(|| usage.map(usage_body).into());
        let envelope = Envelope { id: &self.id, object, created: self.created, model: &self.model, choices, usage };
        serde_json::to_string(&envelope).expect("all keys are strings")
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
