//! What the protocols have in common: a body becomes a query, and an encoder for the events that answer it.

use std::sync::Arc;

use reflexd_chat::{ApiError, Event, Query};
use reflexd_step::Sampling;
use serde_json::Value;

use crate::field::{Field, parse_object};
use crate::responses::ResponseStore;
use crate::{Caller, Wishes, messages, openai, responses};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Chat,
    Completions,
    Responses,
    Messages,
}

/// What a codec needs to know of the server.
#[derive(Clone)]
pub struct Context<'a> {
    pub model: &'a str,
    /// The names that do not mean that model. A reply carries the one it was asked by.
    pub routed_models: &'a [String],
    /// Seconds since the Unix epoch.
    pub now: u64,
    /// For the settings that a request leaves out.
    pub sampling: &'a Sampling,
    pub store: Arc<dyn ResponseStore>,
    pub caller: &'a Arc<Caller>,
}

pub struct Decoded {
    pub query: Query,
    pub wishes: Wishes,
    pub is_streamed: bool,
    pub encoder: Box<dyn Encoder>,
    /// The footprint of the stored response that it continues.
    pub recalled_bytes: usize,
}

/// Encodes the answer to one request. Each method but `whole` returns server-sent events, which may be none.
pub trait Encoder: Send {
    fn opening(&mut self) -> String;

    fn push(&mut self, event: Event) -> String;

    fn keep_alive(&mut self) -> String {
        ": keep-alive\n\n".into()
    }

    /// Ends the reply.
    fn fail(&mut self, error: &ApiError) -> String;

    /// The reply as one JSON text, once all its events were pushed.
    fn whole(&self) -> String;
}

impl Protocol {
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    pub fn field_names(self) -> reflexd_chat::FieldNames {
        reflexd_chat::FieldNames {
            prompt: self.prompt_field(),
            format: self.format_field(),
        }
    }

    /// The field that holds a request's prompt.
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat | Self::Messages => "messages",
            Self::Completions => "prompt",
            Self::Responses => "input",
        }
    }

    /// The field that holds the schema of the answer.
    pub fn format_field(self) -> &'static str {
        match self {
            Self::Chat | Self::Completions => "response_format",
            Self::Responses => "text.format",
            Self::Messages => "output_config.format",
        }
    }

    /// Unknown fields are ignored.
    pub fn decode(self, body: &[u8], context: &Context<'_>) -> Result<Decoded, ApiError> {
        let body = parse_object(body)?;
        let request = Field::root(&body);
        let wishes = Wishes {
            caller: Arc::clone(context.caller),
            ..Wishes::decode(&request)?
        };
        let routed = context
            .routed_models
            .iter()
            .find(|name| Some(*name) == wishes.model.as_ref());
        let context = &Context {
            model: routed.map_or(context.model, String::as_str),
            ..context.clone()
        };
        let previous = request.value["previous_response_id"]
            .as_str()
            .filter(|_| self == Self::Responses);
        let recalled_bytes = previous.map_or(Ok(0), |id| {
            responses::history_footprint(&*context.store, &context.caller.scope, id)
        })?;
        let (query, encoder) = match self {
            Self::Chat | Self::Completions => openai::decode(self, &request, context)?,
            Self::Responses => responses::decode(&request, context)?,
            Self::Messages => messages::decode(&request, context)?,
        };
        Ok(Decoded {
            query,
            wishes,
            is_streamed: request.flag("stream")?,
            encoder,
            recalled_bytes,
        })
    }

    pub fn error_body(self, error: &ApiError) -> Value {
        if self == Self::Messages {
            messages::error_body(error)
        } else {
            openai::error_body(error)
        }
    }
}

/// Whoever shares a key and knows a response's id can read it, so one id must not give away the next.
pub fn random_id(prefix: &str) -> String {
    let mut bytes = [0; size_of::<u128>()];
    getrandom::fill(&mut bytes).expect("Linux always has random numbers");
    format!("{prefix}{:032x}", u128::from_le_bytes(bytes))
}

/// A server-sent event that is named for its `type`.
pub(crate) fn named_event(data: &Value) -> String {
    format!(
        "event: {}\ndata: {data}\n\n",
        data["type"].as_str().unwrap_or_default()
    )
}
