//! OpenAI's chat completions, text completions and model list.

pub(crate) mod chat;
mod completions;
mod reply;

use reflexd_chat::{ApiError, Query, spell};
use serde_json::{Value, json};

use self::reply::{CompletionEncoder, Delivery};
use crate::field::Field;
use crate::{Context, Encoder, Protocol, options};

/// The most replies that one request may ask for, over all its prompts.
const MAX_CHOICES: usize = 128;
const MAX_TOP_LOGPROBS: i64 = 20;

pub(crate) fn decode(
    protocol: Protocol,
    request: &Field<'_>,
    context: &Context<'_>,
) -> Result<(Query, Box<dyn Encoder>), ApiError> {
    let is_chat = protocol == Protocol::Chat;
    let mut query = if is_chat {
        chat::decode(request, context.sampling)
    } else {
        completions::decode(request, context.sampling)
    }?;
    query.stop = request
        .optional("stop", options::stop_strings)?
        .unwrap_or_default();
    query.choices = request
        .optional("n", |n| n.count(1..=MAX_CHOICES as i64))?
        .unwrap_or(1);
    if query.choices * query.prompts.len() > MAX_CHOICES {
        let message = format!(
            "A request may ask for {MAX_CHOICES} replies, counting `n` for each item of `prompt`."
        );
        return Err(ApiError::invalid("prompt", message));
    }
    if let Some(best_of) = request.get("best_of")
        && best_of.count(0..=i64::MAX)? > query.choices
    {
        return Err(best_of.unsupported("ask for `n` replies with `logprobs`, and rank them"));
    }
    let include_usage = request
        .optional("stream_options", |options| options.flag("include_usage"))?
        .unwrap_or(false);
    let delivery = if request.flag("stream")? {
        Delivery::Streamed { include_usage }
    } else {
        Delivery::Whole
    };
    let encoder = CompletionEncoder::new(is_chat, delivery, &query, context);
    Ok((query, Box::new(encoder)))
}

pub(crate) fn error_body(error: &ApiError) -> Value {
    let kind = match crate::http_status(error.kind) {
        429 => "rate_limit_error",
        ..500 => "invalid_request_error",
        _ => "server_error",
    };
    let field = (!error.field.is_empty()).then(|| spell(&error.field));
    json!({"error": {"message": error.message, "type": kind, "param": field, "code": error.code}})
}

/// `max_model_len` is where vLLM puts the context length, and so where harnesses look for it.
pub fn model_body(id: &str, created: u64, context: Option<usize>) -> Value {
    json!({"id": id, "object": "model", "created": created, "owned_by": "reflexd", "max_model_len": context})
}

/// OpenAI's clients read `data`, and TypeSafe's read `models`.
pub fn list_body(data: Vec<Value>, models: Vec<Value>) -> Value {
    json!({"object": "list", "data": data, "models": models})
}
