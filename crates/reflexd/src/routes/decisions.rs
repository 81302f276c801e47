//! The routes that make decisions. They send no keep-alives, because a caller's timeout should
//! fire, and its retry resumes the work.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use reflexd_cascade::run_blocking;
use reflexd_chat::{ApiError, LOCAL};
use reflexd_http::RequestBody;
use reflexd_wire::decisions::{DecisionProtocol, system_one};

use super::app::App;
use super::recording::{Received, Recording};
use super::reply::{ErrorReply, json_text};
use super::request_context::{Current, RequestContext};
use super::run_names::OuterNames;

pub(super) fn route(protocol: DecisionProtocol) -> MethodRouter<App> {
    post(
        async move |State(app), Extension(context): Current, names, body| {
            let reply = decide(app, protocol, &context, names, body).await;
            let reply = reply.map_err(|error| ErrorReply::of_decision(protocol, error));
            ([(system_one::REQUEST_ID_HEADER, context.id.clone())], reply)
        },
    )
}

async fn decide(
    app: App,
    protocol: DecisionProtocol,
    context: &Arc<RequestContext>,
    OuterNames(names): OuterNames,
    mut body: RequestBody,
) -> Result<Response, ApiError> {
    let outer_names = names?;
    body.enqueue()?;
    let cascade = Arc::clone(&app.cascade);
    let shared_context = Arc::clone(context);
    let receive = move || {
        let (body, mut permit) = body.open()?;
        let (mut request, encoder) = protocol.decode(&body)?;
        permit.hold_places(request.questions.len())?;
        request.routing.caller = Arc::clone(&shared_context.caller);
        // An adapter makes no decisions, but whoever names one means the text to stay here.
        if let Some(model) = &mut request.routing.model
            && app.models.adapters.find(model)?.is_some()
        {
            *model = LOCAL.to_owned();
        }
        let received = Received {
            path: protocol.path(),
            body: &body,
            routing: &request.routing,
            privacy: app.cascade.privacy_of_decision(&request.routing),
            outer_names,
            conversation: None,
        };
        let recording = Recording::begin(&app, &shared_context, received)?;
        Ok((request, encoder, recording, permit))
    };
    let (request, encoder, recording, _permit) = run_blocking(receive).await?;

    let field = protocol.state_field();
    match cascade.decide(&context.id, request, field).await {
        Ok(mut reply) => {
            context.record_decision(&reply);
            reply.run = recording.as_ref().map(|recording| recording.label.clone());
            let body = encoder.encode(&reply);
            if let Some(recording) = recording {
                recording.decided(&reply, body.clone()).await;
            }
            Ok(json_text(body))
        }
        Err(error) => {
            if let Some(recording) = recording {
                let body = protocol.error_body(&error).to_string();
                recording.failed(body).await;
            }
            Err(error)
        }
    }
}
