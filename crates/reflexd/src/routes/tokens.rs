//! The routes that need only the model's tokenizer.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::routing::{MethodRouter, post};
use reflexd_cascade::run_blocking;
use reflexd_chat::{ApiError, LocalModel};
use reflexd_generate::Generator;
use reflexd_http::RequestBody;
use reflexd_wire::tokens::{self, TokenizeInput};
use reflexd_wire::{Caller, Protocol, RoutingOptions, messages};
use serde_json::Value;

use super::app::App;
use super::reply::{ErrorReply, json_text};
use super::request_context::Current;

pub(super) struct Asked<'a> {
    app: &'a App,
    model: &'a Generator,
    caller: &'a Arc<Caller>,
    body: &'a [u8],
}

type Answer = fn(&Asked<'_>) -> Result<Value, ApiError>;

/// Runs `answer` on a thread that may block. Its errors take the shape of `protocol`.
pub(super) fn route(protocol: Protocol, answer: Answer) -> MethodRouter<App> {
    post(
        move |State(app): State<App>, Extension(context): Current, body: RequestBody| async move {
            let text = run_blocking(move || {
                let (body, _permit) = body.open()?;
                let routing = RoutingOptions {
                    model: app.models.requested_name(&body),
                    ..RoutingOptions::default()
                };
                let model = app.models.choose(routing.model.as_deref(), protocol)?;
                app.check_name(&model, &routing)?;
                let asked = Asked {
                    app: &app,
                    model: &model,
                    caller: &context.caller,
                    body: &body,
                };
                Ok(answer(&asked)?.to_string())
            });
            match text.await {
                Ok(text) => Ok(json_text(text)),
                Err(error) => Err(ErrorReply::of(protocol, error)),
            }
        },
    )
}

impl Asked<'_> {
    fn prompt_tokens(&self, protocol: Protocol) -> Result<usize, ApiError> {
        let decoded = self
            .app
            .decode(self.model, protocol, self.caller, self.body)?;
        let prompt = &decoded.query.prompts[0];
        Ok(self.model.tokenize(prompt, protocol.prompt_field())?.len())
    }
}

pub(super) fn count(asked: &Asked<'_>) -> Result<Value, ApiError> {
    asked
        .prompt_tokens(Protocol::Messages)
        .map(messages::count_body)
}

pub(super) fn count_input(asked: &Asked<'_>) -> Result<Value, ApiError> {
    asked
        .prompt_tokens(Protocol::Responses)
        .map(tokens::input_tokens_body)
}

pub(super) fn tokenize(asked: &Asked<'_>) -> Result<Value, ApiError> {
    let (input, field) = tokens::decode_tokenize(asked.body)?;
    let ids = match &input {
        TokenizeInput::Prompt(prompt) => asked.model.tokenize(prompt, field)?,
        TokenizeInput::WithoutSpecialTokens(text) => {
            asked.model.tokenize_without_special_tokens(text, field)?
        }
    };
    Ok(tokens::tokens_body(&ids, asked.model.context()))
}

pub(super) fn detokenize(asked: &Asked<'_>) -> Result<Value, ApiError> {
    let ids = tokens::decode_detokenize(asked.body)?;
    let text = asked.model.detokenize(&ids)?;
    Ok(tokens::text_body(&text))
}
