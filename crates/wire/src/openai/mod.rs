//! OpenAI's chat completions, text completions, embeddings and model list, as a server.

pub(crate) mod chat;
mod completions;
pub mod embeddings;
mod logprobs;
mod message;
mod reply;
mod token_ids;

use reflexd_chat::{ApiError, NO_CREDIT, Query, format_path};
use serde_json::{Value, json};

use self::reply::{CompletionEncoder, Delivery};
use crate::codec::{DecodeContext, ReplyEncoder};
use crate::field::Field;
use crate::options::decode_stop_strings;
use crate::status::http_status;

/// The most replies that one request may ask for, over all its prompts.
const MAX_CHOICES: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Chat,
    Completions,
}

pub(crate) fn decode(
    endpoint: Endpoint,
    request: &Field<'_>,
    context: &DecodeContext<'_>,
) -> Result<(Query, Box<dyn ReplyEncoder>), ApiError> {
    let mut query = match endpoint {
        Endpoint::Chat => chat::decode(request, context.sampling)?,
        Endpoint::Completions => completions::decode(request, context.sampling)?,
    };
    query.stop = decode_stop_strings(request, "stop")?;
    query.choices = decode_choices(request, query.prompts.len())?;
    query.returns_token_ids = request.flag("return_token_ids")?;

    let delivery = decode_delivery(request)?;
    let encoder = CompletionEncoder::new(endpoint, delivery, &query, context);
    Ok((query, Box::new(encoder)))
}

/// Returns the number of replies for each prompt.
fn decode_choices(request: &Field<'_>, prompts: usize) -> Result<usize, ApiError> {
    let choices = match request.get("n") {
        Some(n) => n.count(1..=MAX_CHOICES as i64)?,
        None => 1,
    };
    if choices * prompts > MAX_CHOICES {
        let message = format!(
            "A request may ask for {MAX_CHOICES} replies, counting `n` for each item of `prompt`."
        );
        return Err(ApiError::invalid("prompt", message));
    }
    if let Some(best_of) = request.get("best_of")
        && best_of.count(0..=i64::MAX)? > choices
    {
        return Err(best_of.unsupported("ask for `n` replies with `logprobs`, and rank them"));
    }
    Ok(choices)
}

fn decode_delivery(request: &Field<'_>) -> Result<Delivery, ApiError> {
    let include_usage = match request.get("stream_options") {
        Some(options) => options.flag("include_usage")?,
        None => false,
    };
    if request.flag("stream")? {
        Ok(Delivery::Streamed { include_usage })
    } else {
        Ok(Delivery::Whole)
    }
}

pub(crate) fn error_body(error: &ApiError) -> Value {
    let kind = match http_status(error.kind) {
        _ if error.code == Some(NO_CREDIT) => NO_CREDIT,
        429 => "rate_limit_error",
        ..500 => "invalid_request_error",
        _ => "server_error",
    };
    let param = match &error.field[..] {
        [] => None,
        path => Some(format_path(path)),
    };
    json!({"error": {"message": error.message, "type": kind, "param": param, "code": error.code}})
}

/// An entry of the model list. vLLM puts the context length in `max_model_len`, so that is where
/// harnesses look for it.
pub fn model_body(id: &str, created: u64, context: Option<usize>) -> Value {
    json!({
        "id": id,
        "object": "model",
        "created": created,
        "owned_by": "reflexd",
        "max_model_len": context,
    })
}

/// The model list. OpenAI's clients read `data`, and TypeSafe's read `models`.
pub fn list_body(data: Vec<Value>, models: Vec<Value>) -> Value {
    json!({"object": "list", "data": data, "models": models})
}
