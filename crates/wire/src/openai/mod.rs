//! OpenAI's chat completions, text completions and model list.

mod chat;
mod completions;
mod options;
mod reply;

use reflexd_chat::Query;
use reflexd_step::Sampling;
use serde_json::{Value, json};

pub use self::reply::Encoder;
use crate::ApiError;
use crate::field::{Field, parse_object};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Chat,
    Completions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Whole,
    Streamed { include_usage: bool },
}

impl Endpoint {
    /// The field that holds a request's prompt.
    pub fn prompt_field(self) -> &'static str {
        match self {
            Self::Chat => "messages",
            Self::Completions => "prompt",
        }
    }

    /// Sampling settings that the request leaves out are taken from `defaults`. Unknown fields are ignored.
    pub fn decode(self, body: &[u8], defaults: Sampling) -> Result<(Query, Delivery), ApiError> {
        let body = parse_object(body)?;
        let request = Field::root(&body);
        let query = match self {
            Self::Chat => chat::decode(&request, defaults)?,
            Self::Completions => completions::decode(&request, defaults)?,
        };
        Ok((query, options::delivery(&request)?))
    }
}

pub fn error_body(error: &ApiError) -> Value {
    let kind = if error.status < 500 { "invalid_request_error" } else { "server_error" };
    json!({"error": {"message": error.message, "type": kind, "param": error.field, "code": error.code}})
}

/// `max_model_len` is where vLLM puts the context length, and so where harnesses look for it.
pub fn model_body(id: &str, created: u64, context: usize) -> Value {
    json!({"id": id, "object": "model", "created": created, "owned_by": "reflexd", "max_model_len": context})
}

pub fn list_body(items: Vec<Value>) -> Value {
    json!({"object": "list", "data": items})
}
