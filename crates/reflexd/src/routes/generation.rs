//! The routes that write text, by the served model or by the cascade, and those that count its tokens.

use std::sync::Arc;

use axum::response::Response;
use reflexd_cascade::off_the_runtime;
use reflexd_chat::{ApiError, LocalModel};
use reflexd_http::Received;
use reflexd_wire::{Caller, Context, Decoded, Protocol, messages, tokens};
use serde_json::Value;

use super::exchange::Exchange;
use super::{App, delivery, now};

impl App {
    fn decode(
        &self,
        protocol: Protocol,
        caller: &Arc<Caller>,
        body: &[u8],
    ) -> Result<Decoded, ApiError> {
        let (model, sampling, store) = (
            self.model.name(),
            &self.model.default_sampling,
            Arc::clone(&self.store),
        );
        protocol.decode(
            body,
            &Context {
                model,
                routed_models: &self.routed_models,
                now: now(),
                sampling,
                store,
                caller,
            },
        )
    }

    pub(super) async fn generate(
        self,
        protocol: Protocol,
        exchange: Arc<Exchange>,
        body: Received,
    ) -> Result<Response, ApiError> {
        let body = body.queued()?;
        let start = move || {
            let (body, mut ticket) = body.open()?;
            let Decoded {
                query,
                wishes,
                is_streamed,
                mut encoder,
                recalled_bytes,
            } = self.decode(protocol, &exchange.caller, &body)?;
            self.cascade.check_model(&wishes)?;
            ticket.hold_places(query.prompts.len() * query.choices)?;
            ticket.hold_more_bytes(recalled_bytes)?;
            let scope = wishes.cache_scope();
            if let Some(recording) = self.recording(&exchange, protocol.path(), &body) {
                encoder = recording.around(encoder, &query, &scope, protocol);
            }
            let is_routed = wishes
                .model
                .as_ref()
                .is_some_and(|name| self.routed_models.contains(name));
            let started = match is_routed {
                true => Arc::clone(&self.cascade).respond(
                    &exchange.id,
                    query,
                    &wishes,
                    protocol,
                    is_streamed,
                ),
                false => self.model.respond(&query, &scope, protocol.field_names()),
            };
            let started = started
                .map(|events| exchange.watch(self.halt.interrupting(events), &wishes, ticket));
            Ok((started, encoder, is_streamed, is_routed))
        };
        let (mut started, mut encoder, is_streamed, is_routed) = off_the_runtime(start).await?;
        // Only the served model knows at once whether it will take a request.
        if is_routed
            && is_streamed
            && let Ok(events) = started
        {
            started = delivery::begun(events).await;
        }
        let events = started.inspect_err(|error| drop(encoder.fail(error)))?;
        if is_streamed {
            Ok(delivery::streamed(delivery::read_ahead(events), encoder))
        } else {
            delivery::whole(events, encoder).await
        }
    }

    pub(super) fn count_tokens(&self, body: &[u8]) -> Result<Value, ApiError> {
        let prompt = self
            .decode(Protocol::Messages, &Arc::default(), body)?
            .query
            .prompts
            .remove(0);
        Ok(messages::count_body(
            self.model.tokenize(&prompt, "messages")?.len(),
        ))
    }

    pub(super) fn tokenize(&self, body: &[u8]) -> Result<Value, ApiError> {
        let (input, field) = tokens::decode_tokenize(body)?;
        let ids = match &input {
            tokens::Tokenize::Prompt(prompt) => self.model.tokenize(prompt, field)?,
            tokens::Tokenize::Bare(text) => self.model.tokenize_bare(text, field)?,
        };
        Ok(tokens::tokens_body(&ids, self.model.context()))
    }

    pub(super) fn detokenize(&self, body: &[u8]) -> Result<Value, ApiError> {
        Ok(tokens::text_body(
            &self.model.detokenize(&tokens::decode_detokenize(body)?)?,
        ))
    }
}
