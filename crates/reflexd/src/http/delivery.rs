//! Sends events as a stream or as one body, and keeps the connection alive while there are none.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use reflexd_cascade::{Events, off_the_runtime};
use reflexd_wire::{ApiError, Encoder, Protocol};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

use super::json_text;

/// The longest that a client hears nothing.
const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// Waits a little for the first event, so that work which fails at once can still get its status.
pub(super) async fn begun(mut events: Events) -> Result<Events, ApiError> {
    let first = timeout(KEEP_ALIVE, events.next()).await.unwrap_or_default().transpose()?;
    Ok(stream::iter(first.map(Ok)).chain(events).boxed())
}

/// Lets the work go on while its client is not reading, so that it holds no upstream's slot and no place in the queue.
pub(super) fn read_ahead(mut events: Events) -> Events {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let forward = async {
            while let Some(event) = events.next().await {
                sender.send(event).ok();
            }
        };
        tokio::select! {
            () = forward => {}
            () = sender.closed() => {}
        }
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

pub(super) fn streamed(events: Events, mut encoder: Box<dyn Encoder>) -> Response {
    let opening = encoder.opening();
    let rest = stream::unfold(Some((events, encoder)), async |state| {
        let (mut events, mut encoder) = state?;
        // Some events show nothing, so the silence counts from the last text.
        let deadline = Instant::now() + KEEP_ALIVE;
        loop {
            let text = match timeout_at(deadline, events.next()).await {
                Ok(event) => match event? {
                    Ok(event) => encoder.push(event),
                    Err(error) => return Some((encoder.fail(&error), None)),
                },
                Err(_) => encoder.keep_alive(),
            };
            if !text.is_empty() {
                return Some((text, Some((events, encoder))));
            }
        }
    });
    let texts = stream::iter(Some(opening).filter(|text| !text.is_empty())).chain(rest).map(Ok::<_, Infallible>);
    ([(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")], Body::from_stream(texts)).into_response()
}

async fn collected(mut events: Events, mut encoder: Box<dyn Encoder>) -> Result<String, ApiError> {
    while let Some(event) = events.next().await {
        let event = event.inspect_err(|error| drop(encoder.fail(error)))?;
        encoder.push(event);
    }
    // With log-probabilities this can take seconds.
    off_the_runtime(move || Ok(encoder.whole())).await
}

/// A slow reply is preceded by line breaks, which JSON allows. Its status is then sent before its outcome is known, and
/// clients take an error after a 200 for an empty reply. So they start only once the reply `is_assured`.
pub(super) async fn whole(
    protocol: Protocol,
    events: Events,
    encoder: Box<dyn Encoder>,
    is_assured: impl Fn() -> bool,
) -> Result<Response, ApiError> {
    let mut body = Box::pin(collected(events, encoder));
    loop {
        match timeout(KEEP_ALIVE, &mut body).await {
            Ok(body) => return Ok(json_text(body?)),
            Err(_) if is_assured() => break,
            Err(_) => {}
        }
    }
    let pieces = stream::unfold(Some(body), move |pending| async move {
        let mut pending = pending?;
        Some(match timeout(KEEP_ALIVE, &mut pending).await {
            Ok(body) => (body.unwrap_or_else(|error| protocol.error_body(&error).to_string()), None),
            Err(_) => ("\n".to_owned(), Some(pending)),
        })
    });
    Ok(json_text(Body::from_stream(stream::iter(["\n".to_owned()]).chain(pieces).map(Ok::<_, Infallible>))))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::response::Response;
    use futures_util::stream::{self, StreamExt};
    use reflexd_cascade::Events;
    use reflexd_chat::Event;
    use reflexd_step::Sampling;
    use reflexd_wire::responses::Store;
    use reflexd_wire::{ApiError, Context, Encoder, Protocol};
    use serde_json::{Value, json};

    use super::{KEEP_ALIVE, streamed, whole};

    /// A reply whose only event comes after three and a half intervals of virtual time.
    fn late(protocol: Protocol, stream: bool, event: Result<Event, ApiError>) -> (Events, Box<dyn Encoder>) {
        let prompt =
            if protocol == Protocol::Completions { json!("a") } else { json!([{"role": "user", "content": "a"}]) };
        let body = json!({protocol.prompt_field(): prompt, "stream": stream}).to_string();
        let context = Context {
            model: "model",
            routed_models: &[],
            now: 0,
            sampling: &Sampling::default(),
            store: &Arc::new(Store::new(0)),
            caller: &Arc::default(),
        };
        let events = stream::once(async {
            tokio::time::sleep(KEEP_ALIVE * 7 / 2).await;
            event
        });
        (events.boxed(), protocol.decode(body.as_bytes(), &context).unwrap().encoder)
    }

    async fn text(response: Response) -> String {
        String::from_utf8(axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_sends_what_its_clients_count_as_life_and_then_its_error() {
        for (protocol, keep_alive, count, failure) in [
            (Protocol::Completions, ": keep-alive\n\n", 3, r#"data: {"error":{"message":"It broke.""#),
            (Protocol::Responses, "event: response.in_progress\n", 4, "event: response.failed\n"),
            (Protocol::Messages, "event: ping\n", 3, "event: error\n"),
        ] {
            let (events, encoder) = late(protocol, true, Err(ApiError::new(500, "It broke.")));
            let body = text(streamed(events, encoder)).await;
            assert_eq!(body.split_once(failure).expect(&body).0.matches(keep_alive).count(), count, "{body}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_whole_reply_sends_line_breaks_and_is_still_json() {
        let output = Event::Output { choice: 0, text: "b".into(), tokens: Vec::new() };
        let (events, encoder) = late(Protocol::Completions, false, Ok(output));
        let body = text(whole(Protocol::Completions, events, encoder, || true).await.unwrap()).await;
        assert!(body.starts_with("\n\n\n{"), "{body}");
        assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["choices"][0]["text"], "b");
    }
}
