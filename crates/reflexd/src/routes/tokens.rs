//! The routes that need only the model's tokenizer.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::{MethodRouter, post};
use reflexd_cascade::run_blocking;
use reflexd_chat::{ApiError, LocalModel};
use reflexd_http::RequestBody;
use reflexd_wire::tokens::{self, TokenizeInput};
use reflexd_wire::{Protocol, messages};
use serde_json::Value;

use super::app::App;
use super::reply::{ErrorReply, json_text};

type Answer = fn(&App, &[u8]) -> Result<Value, ApiError>;

/// Runs `answer` on a thread that may block. Its errors take the shape of `protocol`.
pub(super) fn route(protocol: Protocol, answer: Answer) -> MethodRouter<App> {
    post(
        move |State(app): State<App>, body: RequestBody| async move {
            let text = run_blocking(move || {
                let (body, _permit) = body.open()?;
                Ok(answer(&app, &body)?.to_string())
            });
            match text.await {
                Ok(text) => Ok(json_text(text)),
                Err(error) => Err(ErrorReply::of(protocol, error)),
            }
        },
    )
}

pub(super) fn count(app: &App, body: &[u8]) -> Result<Value, ApiError> {
    let decoded = app.decode(Protocol::Messages, &Arc::default(), body)?;
    let ids = app.model.tokenize(&decoded.query.prompts[0], "messages")?;
    Ok(messages::count_body(ids.len()))
}

pub(super) fn tokenize(app: &App, body: &[u8]) -> Result<Value, ApiError> {
    let (input, field) = tokens::decode_tokenize(body)?;
    let ids = match &input {
        TokenizeInput::Prompt(prompt) => app.model.tokenize(prompt, field)?,
        TokenizeInput::WithoutSpecialTokens(text) => {
            app.model.tokenize_without_special_tokens(text, field)?
        }
    };
    Ok(tokens::tokens_body(&ids, app.model.context()))
}

pub(super) fn detokenize(app: &App, body: &[u8]) -> Result<Value, ApiError> {
    let ids = tokens::decode_detokenize(body)?;
    let text = app.model.detokenize(&ids)?;
    Ok(tokens::text_body(&text))
}
