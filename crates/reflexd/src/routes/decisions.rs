//! The routes that make decisions. They send no keep-alives: a caller's timeout should fire, and its retry resumes.

use std::sync::Arc;

use axum::response::Response;
use reflexd_cascade::off_the_runtime;
use reflexd_chat::ApiError;
use reflexd_http::Received;
use reflexd_wire::decisions::DecisionProtocol;

use super::exchange::Exchange;
use super::{App, json_text};

impl App {
    pub(super) async fn decide(
        self,
        protocol: DecisionProtocol,
        exchange: &Exchange,
        body: Received,
    ) -> Result<Response, ApiError> {
        let body = body.queued()?;
        let decode = move || {
            body.open()
                .and_then(|(body, ticket)| Ok((protocol.decode(&body)?, body, ticket)))
        };
        let ((mut inquiry, encoder), body, mut ticket) = off_the_runtime(decode).await?;
        ticket.hold_places(inquiry.questions.len())?;
        inquiry.wishes.caller = Arc::clone(&exchange.caller);
        let recording = self.recording(exchange, protocol.path(), &body);
        let verdict = Arc::clone(&self.cascade)
            .decide(&exchange.id, inquiry, protocol.state_field())
            .await;
        let reply = verdict
            .inspect(|verdict| exchange.decided(verdict))
            .map(|verdict| encoder.encode(&verdict));
        if let Some(recording) = recording {
            recording.end(
                reply
                    .clone()
                    .unwrap_or_else(|error| protocol.error_body(&error).to_string()),
            );
        }
        reply.map(json_text)
    }
}
