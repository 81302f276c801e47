//! The routes that write text, by the served model or by the cascade, and those that count its tokens.

use std::sync::Arc;

use axum::response::Response;
use reflexd_cascade::{Assurance, Local, off_the_runtime};
use reflexd_wire::{ApiError, Context, Decoded, Protocol, messages, tokens};
use serde_json::Value;

use super::body::Received;
use super::{App, delivery, now};

impl App {
    fn decode(&self, protocol: Protocol, body: &[u8]) -> Result<Decoded, ApiError> {
        let (model, sampling) = (self.model.name(), &self.model.default_sampling);
        protocol.decode(
            body,
            &Context { model, routed_models: &self.routed_models, now: now(), sampling, store: &self.store },
        )
    }

    pub(super) async fn generate(
        self,
        protocol: Protocol,
        request: String,
        body: Received,
    ) -> Result<Response, ApiError> {
        let start = move || {
            let (scope, body) = (body.scope.clone(), body.open()?);
            let Decoded { query, mut wishes, is_streamed, mut encoder } = self.decode(protocol, &body)?;
            wishes.scope = scope;
            if let Some(recording) = self.recording(&request, protocol.path(), &body) {
                encoder = recording.around(encoder, &query, protocol);
            }
            let is_routed = wishes.model.as_ref().is_some_and(|name| self.routed_models.contains(name));
            let assurance = Assurance::default();
            let started = match is_routed {
                true => Arc::clone(&self.cascade).respond(
                    &request,
                    query,
                    &wishes,
                    protocol,
                    is_streamed,
                    assurance.clone(),
                ),
                false => self.model.respond(&query, &wishes.scope, protocol),
            };
            Ok((started, encoder, is_streamed, is_routed, assurance))
        };
        let (mut started, mut encoder, is_streamed, is_routed, assurance) = off_the_runtime(start).await?;
        // Only the served model knows at once whether it will take a request.
        if is_routed
            && is_streamed
            && let Ok(events) = started
        {
            started = delivery::begun(events).await;
        }
        let events = started.inspect_err(|error| drop(encoder.fail(error)))?;
        if is_streamed {
            Ok(delivery::streamed(events, encoder))
        } else {
            delivery::whole(protocol, events, encoder, || !is_routed || assurance.is_given()).await
        }
    }

    pub(super) fn count_tokens(&self, body: &[u8]) -> Result<Value, ApiError> {
        let prompt = self.decode(Protocol::Messages, body)?.query.prompts.remove(0);
        Ok(messages::count_body(self.model.tokenize(&tokens::Tokenize::Prompt(prompt), "messages")?.len()))
    }

    pub(super) fn tokenize(&self, body: &[u8]) -> Result<Value, ApiError> {
        let (input, field) = tokens::decode_tokenize(body)?;
        Ok(tokens::tokens_body(&self.model.tokenize(&input, field)?, self.model.context()))
    }

    pub(super) fn detokenize(&self, body: &[u8]) -> Result<Value, ApiError> {
        Ok(tokens::text_body(&self.model.detokenize(&tokens::decode_detokenize(body)?)?))
    }
}
