//! The routes that make decisions. They send no keep-alives, because a caller's timeout should
//! fire, and its retry resumes the work.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use reflexd_cascade::run_blocking;
use reflexd_chat::ApiError;
use reflexd_http::RequestBody;
use reflexd_wire::decisions::{DecisionProtocol, system_one};

use super::app::App;
use super::recording::Recording;
use super::reply::{ErrorReply, json_text};
use super::request_context::{Current, RequestContext};

pub(super) fn route(protocol: DecisionProtocol) -> MethodRouter<App> {
    post(async move |State(app), Extension(context): Current, body| {
        let reply = decide(app, protocol, &context, body).await;
        let reply = reply.map_err(|error| ErrorReply::of_decision(protocol, error));
        ([(system_one::REQUEST_ID_HEADER, context.id.clone())], reply)
    })
}

async fn decide(
    app: App,
    protocol: DecisionProtocol,
    context: &RequestContext,
    mut body: RequestBody,
) -> Result<Response, ApiError> {
    body.enqueue()?;
    let decode = move || {
        let (body, permit) = body.open()?;
        let (request, encoder) = protocol.decode(&body)?;
        Ok((request, encoder, body, permit))
    };
    let (mut request, encoder, body, mut permit) = run_blocking(decode).await?;
    permit.hold_places(request.questions.len())?;
    request.routing.caller = Arc::clone(&context.caller);

    let ledger = app.trajectories.as_ref();
    let recording = ledger.map(|ledger| Recording::new(ledger, context, protocol.path(), &body));
    let field = protocol.state_field();
    match app.cascade.decide(&context.id, request, field).await {
        Ok(reply) => {
            context.record_decision(&reply);
            let reply = encoder.encode(&reply);
            if let Some(recording) = recording {
                recording.end(reply.clone());
            }
            Ok(json_text(reply))
        }
        Err(error) => {
            if let Some(recording) = recording {
                recording.end(protocol.error_body(&error).to_string());
            }
            Err(error)
        }
    }
}
