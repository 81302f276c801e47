//! Replies and stream chunks, which the two endpoints wrap alike.

use reflexd_chat::{ApiError, Event, Finish, Query, Reply, ScoredToken, TokenText, Usage};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::{chat, completions};
use crate::protocol::random_id;
use crate::routing::own_member;
use crate::{Context, Encoder};

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reflexd: Option<Value>,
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
pub(super) struct EachToken<'a>(
    pub(super) &'a [ScoredToken],
    pub(super) fn(&ScoredToken) -> Value,
);

impl Serialize for EachToken<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(self.1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    Whole,
    Streamed { include_usage: bool },
}

impl Delivery {
    fn includes_usage(self) -> bool {
        self != Self::Streamed {
            include_usage: false,
        }
    }
}

pub(super) struct CompletionEncoder {
    is_chat: bool,
    delivery: Delivery,
    id: String,
    model: String,
    created: u64,
    logprobs: bool,
    /// For each choice, the calls streamed so far.
    calls: Vec<usize>,
    reply: Reply,
}

const DONE: &str = "data: [DONE]\n\n";

fn call_body(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn message(choice: &reflexd_chat::Choice) -> Value {
    let content = Some(&choice.text).filter(|text| !text.is_empty() || choice.calls.is_empty());
    let mut message = json!({"role": "assistant", "content": content, "refusal": null});
    if !choice.reasoning.is_empty() {
        message["reasoning_content"] = choice.reasoning.as_str().into();
    }
    if !choice.calls.is_empty() {
        message["tool_calls"] = choice
            .calls
            .iter()
            .map(|call| call_body(&call.id, &call.name, &call.arguments))
            .collect();
    }
    message
}

impl Encoder for CompletionEncoder {
    fn opening(&mut self) -> String {
        let choices = if self.is_chat { self.calls.len() } else { 0 };
        (0..choices)
            .map(|index| {
                self.chunk(
                    index,
                    json!({"role": "assistant", "content": ""}),
                    None,
                    None,
                )
            })
            .collect()
    }

    fn push(&mut self, event: Event) -> String {
        self.reply.absorb(event.clone());
        if self.delivery == Delivery::Whole {
            return String::new();
        }
        match event {
            Event::Output {
                choice,
                text,
                tokens,
            } => self.chunk(
                choice,
                json!({"content": text}),
                self.logprobs.then_some(&tokens),
                None,
            ),
            Event::Reasoning { choice, text } => {
                self.chunk(choice, json!({"reasoning_content": text}), None, None)
            }
            Event::CallStarted { choice, id, name } => {
                self.calls[choice] += 1;
                self.call_chunk(choice, call_body(&id, &name, ""))
            }
            Event::Arguments { choice, text } => {
                self.call_chunk(choice, json!({"function": {"arguments": text}}))
            }
            Event::CallEnded { .. } | Event::Cached(_) | Event::Routed(_) => String::new(),
            Event::Finished { choice, reason } => {
                self.chunk(choice, json!({}), None, Some(&reason))
            }
            Event::Usage(usage) if self.delivery.includes_usage() => {
                format!(
                    "data: {}\n\n{DONE}",
                    self.envelope(self.delivery, Vec::new(), Some(usage))
                )
            }
            Event::Usage(_) => DONE.into(),
        }
    }

    fn fail(&mut self, error: &ApiError) -> String {
        format!("data: {}\n\n{DONE}", super::error_body(error))
    }

    fn whole(&self) -> String {
        let choices = self
            .reply
            .choices
            .iter()
            .enumerate()
            .map(|(index, choice)| {
                self.choice(
                    index,
                    ("message", message(choice)),
                    self.logprobs.then_some(&choice.tokens),
                    choice.finish.as_ref(),
                )
            });
        self.envelope(Delivery::Whole, choices.collect(), Some(self.reply.usage))
    }
}

impl CompletionEncoder {
    pub(super) fn new(
        is_chat: bool,
        delivery: Delivery,
        query: &Query,
        context: &Context<'_>,
    ) -> Self {
        Self {
            is_chat,
            delivery,
            id: random_id(if is_chat { "chatcmpl-" } else { "cmpl-" }),
            model: context.model.to_owned(),
            created: context.now,
            logprobs: query.sampling.logprobs.is_some(),
            calls: vec![0; query.choices],
            reply: Reply::default(),
        }
    }

    fn chunk(
        &self,
        index: usize,
        delta: Value,
        tokens: Option<&[ScoredToken]>,
        finish: Option<&Finish>,
    ) -> String {
        let choice = self.choice(index, ("delta", delta), tokens, finish);
        format!(
            "data: {}\n\n",
            self.envelope(self.delivery, vec![choice], None)
        )
    }

    fn call_chunk(&self, index: usize, mut call: Value) -> String {
        call["index"] = (self.calls[index] - 1).into();
        self.chunk(index, json!({"tool_calls": [call]}), None, None)
    }

    /// A chat choice holds `message` under its key, and a text choice only the content of it.
    fn choice<'a>(
        &self,
        index: usize,
        (key, message): (&str, Value),
        tokens: Option<&'a [ScoredToken]>,
        finish: Option<&Finish>,
    ) -> Choice<'a> {
        let (content, logprobs) = if self.is_chat {
            (
                json!({key: message}),
                tokens.map(chat::Logprobs::new).map(Logprobs::Chat),
            )
        } else {
            let text = message["content"].as_str().unwrap_or_default();
            (
                json!({"text": text}),
                tokens
                    .map(completions::Logprobs::new)
                    .map(Logprobs::Completions),
            )
        };
        let finish_reason = finish.map(|finish| match finish {
            Finish::Stop | Finish::StopString(_) => "stop",
            Finish::Calls => "tool_calls",
            Finish::Length => "length",
            Finish::Filtered => "content_filter",
        });
        Choice {
            index,
            content,
            logprobs,
            finish_reason,
        }
    }

    fn envelope(
        &self,
        delivery: Delivery,
        choices: Vec<Choice<'_>>,
        usage: Option<Usage>,
    ) -> String {
        let object = match (self.is_chat, delivery) {
            (true, Delivery::Whole) => "chat.completion",
            (true, Delivery::Streamed { .. }) => "chat.completion.chunk",
            (false, _) => "text_completion",
        };
        let usage = delivery
            .includes_usage()
            .then(|| usage.map(usage_body).into());
        let reflexd = own_member(self.reply.route.as_ref(), self.reply.cache.as_ref());
        let envelope = Envelope {
            id: &self.id,
            object,
            created: self.created,
            model: &self.model,
            choices,
            usage,
            reflexd,
        };
        serde_json::to_string(&envelope).expect("all keys are strings")
    }
}

fn usage_body(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    })
}

/// A name for a token that tells it from the others even when it is not whole characters.
pub(super) fn label(text: &TokenText) -> String {
    match std::str::from_utf8(&text.bytes) {
        Ok("") => format!("token_id:{}", text.token.0),
        Ok(text) => text.to_owned(),
        Err(_) => text.bytes.iter().fold("bytes:".to_owned(), |label, byte| {
            format!("{label}\\x{byte:02x}")
        }),
    }
}
