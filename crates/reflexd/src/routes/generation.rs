//! The routes that write text, with the served model or through the cascade.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use reflexd_cascade::run_blocking;
use reflexd_chat::ApiError;
use reflexd_http::RequestBody;
use reflexd_wire::{DecodedRequest, Protocol, RunNames};

use super::app::App;
use super::recording::{Received, Recording};
use super::recording_encoder::RecordingEncoder;
use super::reply::ErrorReply;
use super::request_context::{Current, RequestContext};
use super::run_names::OuterNames;
use super::work::{Started, Work};
use super::{delivery, preparation};

/// A request that was decoded and handed to the model or the cascade.
struct Submitted {
    started: Started,
    encoder: RecordingEncoder,
    is_streamed: bool,
}

pub(super) fn route(protocol: Protocol) -> MethodRouter<App> {
    post(
        async move |State(app), Extension(context): Current, names, body| {
            let reply = generate(app, protocol, context, names, body).await;
            reply.map_err(|error| ErrorReply::of(protocol, error))
        },
    )
}

async fn generate(
    app: App,
    protocol: Protocol,
    context: Arc<RequestContext>,
    OuterNames(names): OuterNames,
    mut body: RequestBody,
) -> Result<Response, ApiError> {
    let names = names?;
    body.enqueue()?;
    let Submitted {
        started,
        mut encoder,
        is_streamed,
    } = run_blocking(move || submit(app, protocol, context, names, body)).await?;

    match started.into_events().await {
        Ok(events) if is_streamed => Ok(delivery::streamed(delivery::read_ahead(events), encoder)),
        Ok(events) => delivery::whole(events, encoder).await,
        Err(error) => {
            encoder.fail(&error).await;
            Err(error)
        }
    }
}

/// This parses, renders and tokenizes, so it belongs on a thread that may block.
fn submit(
    app: App,
    protocol: Protocol,
    context: Arc<RequestContext>,
    outer_names: RunNames,
    body: RequestBody,
) -> Result<Submitted, ApiError> {
    let (body, mut permit) = body.open()?;
    let name = app.models.requested_name(&body);
    let model = app.models.choose(name.as_deref(), protocol)?;
    context.record_model(&model);
    let DecodedRequest {
        mut query,
        routing,
        is_streamed,
        encoder,
        history_bytes,
    } = app.decode(&model, protocol, &context.caller, &body)?;
    app.check_name(&model, &routing)?;
    permit.hold_places(query.prompts.len() * query.choices)?;
    permit.hold_more_bytes(history_bytes)?;

    let received = Received {
        path: protocol.path(),
        body: &body,
        routing: &routing,
        privacy: app.cascade.privacy_of_turn(&routing),
        outer_names,
        conversation: query.conversation(),
    };
    let mut recording = Recording::begin(&app, &context, received)?;
    query.is_recorded = recording.is_some();
    let returns_token_ids = query.returns_token_ids;

    let work = Work {
        app: app.clone(),
        request: context.id.clone(),
        protocol,
        model,
        query,
        routing: routing.clone(),
        is_streamed,
        meter: recording.as_ref().map(Recording::meter).unwrap_or_default(),
    };
    let mut started = match &mut recording {
        Some(recording) => preparation::start(work, recording),
        None => work.start(),
    };
    started.events = started.events.map(|mut events| {
        if let Some(recording) = &recording {
            events = recording.observe(events, returns_token_ids);
        }
        context.watch(app.halt.interrupting(events), &routing, permit)
    });
    Ok(Submitted {
        started,
        encoder: RecordingEncoder::new(encoder, protocol, recording),
        is_streamed,
    })
}
