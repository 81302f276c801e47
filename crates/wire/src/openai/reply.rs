//! Encodes whole replies and the chunks of streams, which the two endpoints wrap alike.

use reflexd_chat::passback::Passback;
use reflexd_chat::{ApiError, Event, FinishReason, Query, Reply, ScoredToken, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
use super::message::{call_body, message_body, passback_deltas};
use super::token_ids::{TokenIds, chat_prompt_ids};
use super::{Endpoint, error_body};
use crate::codec::{DecodeContext, ReplyEncoder};
use crate::extension::extension_body;
use crate::id::random_id;
use crate::passback::extra_content_of;
use crate::sse::data_event;

const DONE: &str = "data: [DONE]\n\n";

/// A whole reply, or one chunk of a stream.
#[derive(Serialize)]
struct CompletionBody<'a> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<ChoiceBody<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reflexd: Option<Value>,
}

#[derive(Serialize)]
struct ChoiceBody<'a> {
    index: usize,
    /// An object with the one member `message`, `delta` or `text`.
    #[serde(flatten)]
    content: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(flatten)]
    ids: TokenIds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Delivery {
    Whole,
    Streamed { include_usage: bool },
}

impl Delivery {
    fn includes_usage(self) -> bool {
        match self {
            Self::Whole => true,
            Self::Streamed { include_usage } => include_usage,
        }
    }
}

pub(super) struct CompletionEncoder {
    endpoint: Endpoint,
    delivery: Delivery,
    id: String,
    model: String,
    created: u64,
    wants_logprobs: bool,
    wants_token_ids: bool,
    has_opened: bool,
    /// For each choice that has had a chunk, the number of ids that have been streamed so far.
    id_counts: Vec<Option<usize>>,
    /// For each choice, the number of calls that have been streamed so far.
    call_counts: Vec<usize>,
    /// The number of `reasoning_details` that have been streamed so far.
    detail_count: usize,
    reply: Reply,
}

impl ReplyEncoder for CompletionEncoder {
    fn opening(&mut self) -> String {
        // The first chunk has the prompt's ids, so it must wait for them.
        if self.wants_token_ids {
            return String::new();
        }
        self.open()
    }

    fn push(&mut self, event: Event) -> String {
        self.reply.absorb(event.clone());
        if self.delivery == Delivery::Whole || matches!(event, Event::Joined(_)) {
            return String::new();
        }
        self.open() + &self.chunks_of(event)
    }

    fn fail(&mut self, error: &ApiError) -> String {
        data_event(error_body(error)) + DONE
    }

    fn whole(&self) -> String {
        let mut choices = Vec::new();
        for (index, choice) in self.reply.choices.iter().enumerate() {
            choices.push(ChoiceBody {
                index,
                content: self.choice_content("message", message_body(choice)),
                logprobs: self.logprobs(&choice.tokens),
                finish_reason: choice.finish.as_ref().map(finish_reason),
                ids: self.token_ids(index, None),
            });
        }
        let mut body = self.body(Delivery::Whole, choices, Some(self.reply.usage));
        body.prompt_token_ids = self.chat_prompt_ids();
        to_json(&body)
    }
}

impl CompletionEncoder {
    pub(super) fn new(
        endpoint: Endpoint,
        delivery: Delivery,
        query: &Query,
        context: &DecodeContext<'_>,
    ) -> Self {
        let id_prefix = match endpoint {
            Endpoint::Chat => "chatcmpl-",
            Endpoint::Completions => "cmpl-",
        };
        Self {
            endpoint,
            delivery,
            id: random_id(id_prefix),
            model: context.model.to_owned(),
            created: context.now,
            wants_logprobs: query.sampling.logprobs.is_some(),
            wants_token_ids: query.returns_token_ids,
            has_opened: false,
            id_counts: vec![None; query.choices * query.prompts.len()],
            call_counts: vec![0; query.choices],
            detail_count: 0,
            reply: Reply::default(),
        }
    }

    /// Returns the chunks that start a chat's stream, unless they have been sent.
    fn open(&mut self) -> String {
        let mut stream = String::new();
        if self.endpoint == Endpoint::Chat && !self.has_opened {
            for index in 0..self.call_counts.len() {
                let delta = json!({"role": "assistant", "content": ""});
                let mut body = self.body(self.delivery, vec![self.delta_body(index, delta)], None);
                body.prompt_token_ids = self.chat_prompt_ids();
                stream += &data_event(to_json(&body));
            }
        }
        self.has_opened = true;
        stream
    }

    fn chunks_of(&mut self, event: Event) -> String {
        match event {
            Event::Output {
                choice,
                text,
                tokens,
            } => {
                let mut body = self.delta_body(choice, json!({"content": text}));
                body.logprobs = self.logprobs(&tokens);
                self.chunk(body)
            }
            Event::Reasoning { choice, text } => {
                self.chunk(self.delta_body(choice, json!({"reasoning_content": text})))
            }
            Event::Refusal { choice, text } => {
                self.chunk(self.delta_body(choice, json!({"refusal": text})))
            }
            Event::Passback { choice, passback } => self.passback_chunks(choice, &passback),
            Event::CallStarted { choice, id, name } => {
                let passback = &self.reply.choices[choice].passback;
                let extra_content = extra_content_of(passback, Some(self.call_counts[choice]));
                let call = call_body(&id, &name, "", extra_content);
                self.call_counts[choice] += 1;
                self.call_chunk(choice, call)
            }
            Event::Arguments { choice, text } => {
                self.call_chunk(choice, json!({"function": {"arguments": text}}))
            }
            Event::Joined(_)
            | Event::Prompted { .. }
            | Event::Sampled { .. }
            | Event::Drafted(_)
            | Event::CallEnded { .. }
            | Event::Cached(_)
            | Event::Routed(_) => String::new(),
            Event::Finished { choice, reason } => {
                let mut body = self.delta_body(choice, json!({}));
                body.finish_reason = Some(finish_reason(&reason));
                self.chunk(body)
            }
            Event::Usage(usage) if self.delivery.includes_usage() => {
                data_event(to_json(&self.body(self.delivery, Vec::new(), Some(usage)))) + DONE
            }
            Event::Usage(_) => DONE.into(),
        }
    }

    /// A token that has no text of its own goes with the next chunk of its choice.
    fn chunk(&mut self, mut choice: ChoiceBody<'_>) -> String {
        let sent = self.id_counts[choice.index];
        choice.ids = self.token_ids(choice.index, sent);
        self.id_counts[choice.index] = Some(sent.unwrap_or(0) + choice.ids.count());
        data_event(to_json(&self.body(self.delivery, vec![choice], None)))
    }

    fn token_ids(&self, index: usize, sent: Option<usize>) -> TokenIds {
        if !self.wants_token_ids {
            return TokenIds::default();
        }
        TokenIds::after(sent, &self.reply.choices[index], self.endpoint)
    }

    fn chat_prompt_ids(&self) -> Option<Vec<u32>> {
        if !self.wants_token_ids || self.endpoint != Endpoint::Chat {
            return None;
        }
        chat_prompt_ids(&self.reply.choices)
    }

    fn passback_chunks(&mut self, choice: usize, passback: &Passback) -> String {
        passback_deltas(passback, self.call_counts[choice], &mut self.detail_count)
            .into_iter()
            .map(|delta| self.chunk(self.delta_body(choice, delta)))
            .collect()
    }

    /// Streams a part of the call that the choice started last.
    fn call_chunk(&mut self, choice: usize, mut call: Value) -> String {
        call["index"] = (self.call_counts[choice] - 1).into();
        self.chunk(self.delta_body(choice, json!({"tool_calls": [call]})))
    }

    fn delta_body<'a>(&self, index: usize, delta: Value) -> ChoiceBody<'a> {
        ChoiceBody {
            index,
            content: self.choice_content("delta", delta),
            logprobs: None,
            finish_reason: None,
            ids: TokenIds::default(),
        }
    }

    /// A chat choice holds the message under `key`. A text choice holds only the message's text.
    fn choice_content(&self, key: &str, message: Value) -> Value {
        match self.endpoint {
            Endpoint::Chat => json!({key: message}),
            Endpoint::Completions => {
                json!({"text": message["content"].as_str().unwrap_or_default()})
            }
        }
    }

    fn logprobs<'a>(&self, tokens: &'a [ScoredToken]) -> Option<Logprobs<'a>> {
        if !self.wants_logprobs {
            return None;
        }
        Some(Logprobs::new(self.endpoint, tokens))
    }

    /// `delivery` is an argument because a reply that was streamed can be asked for whole too.
    fn body<'a>(
        &'a self,
        delivery: Delivery,
        choices: Vec<ChoiceBody<'a>>,
        usage: Option<Usage>,
    ) -> CompletionBody<'a> {
        let reply = &self.reply;
        let object = match (self.endpoint, delivery) {
            (Endpoint::Chat, Delivery::Whole) => "chat.completion",
            (Endpoint::Chat, Delivery::Streamed { .. }) => "chat.completion.chunk",
            (Endpoint::Completions, _) => "text_completion",
        };
        let mut body = CompletionBody {
            id: &self.id,
            object,
            created: self.created,
            model: &self.model,
            choices,
            usage: None,
            prompt_token_ids: None,
            reflexd: extension_body(
                reply.route.as_ref(),
                reply.cache.as_ref(),
                reply.run.as_ref(),
            ),
        };
        // In a stream that includes its usage, every chunk but the last has the member as null.
        if delivery.includes_usage() {
            body.usage = Some(usage.map_or(Value::Null, usage_body));
        }
        body
    }
}

fn to_json(body: &CompletionBody<'_>) -> String {
    serde_json::to_string(body).expect("all keys are strings")
}

fn finish_reason(finish: &FinishReason) -> &'static str {
    match finish {
        FinishReason::Stop | FinishReason::StopString(_) | FinishReason::Refused => "stop",
        FinishReason::Calls => "tool_calls",
        FinishReason::Length => "length",
        FinishReason::Filtered => "content_filter",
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
