//! The bodies of `POST /tokenize` and `POST /detokenize`, in vLLM's shapes.

use std::sync::Arc;

use reflexd_chat::{ApiError, Prompt};
use reflexd_step::{SamplingParams, Token};
use serde_json::{Value, json};

use crate::body::{parse_object, parse_with_history};
use crate::codec::DecodeContext;
use crate::field::Field;
use crate::protocol::Protocol;
use crate::response_store::NoStore;
use crate::{messages, openai, responses};

pub enum TokenizeInput {
    /// A prompt, to be tokenized as it would be for generation.
    Prompt(Prompt),
    /// A text, to be tokenized without the special tokens that would open a prompt.
    WithoutSpecialTokens(String),
}

/// Returns what is to be tokenized, and the name of the field that held it.
pub fn decode_tokenize(body: &[u8]) -> Result<(TokenizeInput, &'static str), ApiError> {
    let body = parse_with_history(body)?;
    let request = Field::root(&body);

    if let Some(protocol) = chat_protocol_of(&body) {
        let context = DecodeContext {
            model: "",
            routed_models: &[],
            now: 0,
            sampling: &SamplingParams::default(),
            store: Arc::new(NoStore),
            caller: &Arc::default(),
        };
        let mut query = match protocol {
            Protocol::Messages => messages::decode(&request, &context)?.0,
            Protocol::Responses => responses::decode(&request, &context)?.0,
            _ => openai::chat::decode(&request, context.sampling)?,
        };
        let prompt = query.prompts.remove(0);
        return Ok((TokenizeInput::Prompt(prompt), protocol.prompt_field()));
    }

    let text = request.require("prompt")?.string()?.to_owned();
    let add_special_tokens = request.optional("add_special_tokens", Field::boolean)?;
    let input = if add_special_tokens.unwrap_or(true) {
        TokenizeInput::Prompt(Prompt::Text(text))
    } else {
        TokenizeInput::WithoutSpecialTokens(text)
    };
    Ok((input, "prompt"))
}

/// A body with `messages` is one of chat completions, unless it has what only Messages has.
fn chat_protocol_of(body: &Value) -> Option<Protocol> {
    fn items(list: &Value) -> impl Iterator<Item = &Value> {
        list.as_array().into_iter().flatten()
    }
    if body["messages"].is_null() {
        let is_responses = body["prompt"].is_null() && !body["input"].is_null();
        return is_responses.then_some(Protocol::Responses);
    }
    let mut blocks = items(&body["messages"]).flat_map(|message| items(&message["content"]));
    let is_messages = !body["system"].is_null()
        || items(&body["tools"]).any(|tool| tool["input_schema"].is_object())
        || blocks.any(|block| block["type"] == "tool_use" || block["type"] == "tool_result");
    Some(if is_messages {
        Protocol::Messages
    } else {
        Protocol::Chat
    })
}

pub fn tokens_body(tokens: &[Token], context: usize) -> Value {
    let ids: Value = tokens.iter().map(|token| token.0).collect();
    json!({"count": tokens.len(), "max_model_len": context, "tokens": ids})
}

/// The reply of `POST /v1/responses/input_tokens`.
pub fn input_tokens_body(count: usize) -> Value {
    json!({"object": "response.input_tokens", "input_tokens": count})
}

pub fn decode_detokenize(body: &[u8]) -> Result<Vec<Token>, ApiError> {
    let body = parse_object(body)?;
    Field::root(&body).require("tokens")?.tokens()
}

pub fn text_body(text: &str) -> Value {
    json!({"prompt": text})
}
