//! The routes that make decisions. They send no keep-alives: a caller's timeout should fire, and its retry resumes.

use std::sync::Arc;

use axum::response::Response;
use reflexd_cascade::off_the_runtime;
use reflexd_wire::ApiError;
use reflexd_wire::decisions::DecisionProtocol;

use super::body::Received;
use super::{App, json_text};

impl App {
    pub(super) async fn decide(
        self,
        protocol: DecisionProtocol,
        request: &str,
        body: Received,
    ) -> Result<Response, ApiError> {
        let scope = body.scope.clone();
        let decode = move || body.open().and_then(|body| Ok((protocol.decode(&body)?, body)));
        let ((mut inquiry, encoder), body) = off_the_runtime(decode).await?;
        inquiry.wishes.scope = scope;
        let recording = self.recording(request, protocol.path(), &body);
        let verdict = Arc::clone(&self.cascade).decide(request, inquiry, protocol.state_field()).await;
        let reply = verdict.map(|verdict| encoder.encode(&verdict));
        if let Some(recording) = recording {
            recording.end(reply.clone().unwrap_or_else(|error| protocol.error_body(&error).to_string()));
        }
        reply.map(json_text)
    }
}
