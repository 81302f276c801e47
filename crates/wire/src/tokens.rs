//! `POST /tokenize` and `POST /detokenize`, in vLLM's shapes.

use reflexd_chat::{ApiError, Prompt};
use reflexd_step::{Sampling, Token};
use serde_json::{Value, json};

use crate::field::{Field, parse_object};
use crate::openai;

pub enum Tokenize {
    /// As it would be served.
    Prompt(Prompt),
    /// Without the tokenizer's opening tokens.
    Bare(String),
}

/// Also returns the field that held it.
pub fn decode_tokenize(body: &[u8]) -> Result<(Tokenize, &'static str), ApiError> {
    let body = parse_object(body)?;
    let request = Field::root(&body);
    if request.get("messages").is_some() {
        let prompt = openai::chat::decode(&request, &Sampling::default())?
            .prompts
            .remove(0);
        return Ok((Tokenize::Prompt(prompt), "messages"));
    }
    let text = request.require("prompt")?.string()?.to_owned();
    let is_bare = request.optional("add_special_tokens", Field::boolean)? == Some(false);
    Ok((
        if is_bare {
            Tokenize::Bare(text)
        } else {
            Tokenize::Prompt(Prompt::Text(text))
        },
        "prompt",
    ))
}

pub fn tokens_body(tokens: &[Token], context: usize) -> Value {
    json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens.iter().map(|token| token.0).collect::<Value>()})
}

pub fn decode_detokenize(body: &[u8]) -> Result<Vec<Token>, ApiError> {
    Field::root(&parse_object(body)?)
        .require("tokens")?
        .items()?
        .map(|id| id.token())
        .collect()
}

pub fn text_body(text: &str) -> Value {
    json!({"prompt": text})
}
