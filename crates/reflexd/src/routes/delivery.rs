//! Sends events as one body, or as a stream that is kept alive while there are none.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use reflexd_cascade::run_blocking;
use reflexd_chat::{ApiError, Events};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

use super::recording_encoder::RecordingEncoder;
use super::reply::json_text;

/// The client of a stream hears something at least this often.
const KEEP_ALIVE: Duration = Duration::from_secs(3);

/// Waits a little for the first event, so that work which fails at once can still get its status.
pub(super) async fn await_first(mut events: Events) -> Result<Events, ApiError> {
    match timeout(KEEP_ALIVE, events.next()).await {
        Ok(Some(Ok(first))) => Ok(stream::iter([Ok(first)]).chain(events).boxed()),
        Ok(Some(Err(error))) => Err(error),
        Ok(None) => Ok(stream::empty().boxed()),
        Err(_) => Ok(events),
    }
}

/// Lets the work go on while its client is not reading, so that a stalled client holds no
/// upstream's slot and no place in the queue.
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

pub(super) fn streamed(events: Events, mut encoder: RecordingEncoder) -> Response {
    let opening = Some(encoder.inner.opening()).filter(|text| !text.is_empty());
    let rest = stream::unfold(Some((events, encoder)), next_text);
    let texts = stream::iter(opening).chain(rest).map(Ok::<_, Infallible>);
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, Body::from_stream(texts)).into_response()
}

/// This is `None` once an error has ended the stream.
type StreamState = Option<(Events, RecordingEncoder)>;

async fn next_text(state: StreamState) -> Option<(String, StreamState)> {
    let (mut events, mut encoder) = state?;
    // Some events show nothing, so the silence counts from the last text.
    let deadline = Instant::now() + KEEP_ALIVE;
    loop {
        let text = match timeout_at(deadline, events.next()).await {
            Ok(Some(Ok(event))) => encoder.push(event).await,
            Ok(Some(Err(error))) => return Some((encoder.fail(&error).await, None)),
            Ok(None) => return None,
            Err(_) => encoder.inner.keep_alive(),
        };
        if !text.is_empty() {
            return Some((text, Some((events, encoder))));
        }
    }
}

/// Nothing is sent until the outcome is known, since a keep-alive would have to follow the status.
pub(super) async fn whole(
    mut events: Events,
    mut encoder: RecordingEncoder,
) -> Result<Response, ApiError> {
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => {
                encoder.push(event).await;
            }
            Err(error) => {
                encoder.fail(&error).await;
                return Err(error);
            }
        }
    }
    // With log-probabilities, writing the body can take seconds.
    let body = run_blocking(move || Ok(encoder.inner.whole())).await?;
    Ok(json_text(body))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::response::Response;
    use futures_util::stream::{self, StreamExt};
    use reflexd_chat::{ApiError, ErrorKind, Event, Events};
    use reflexd_step::SamplingParams;
    use reflexd_wire::responses::NoStore;
    use reflexd_wire::{DecodeContext, Protocol};
    use serde_json::json;

    use super::{KEEP_ALIVE, RecordingEncoder, streamed, whole};

    /// A reply whose only event comes after three and a half intervals of virtual time.
    fn late(
        protocol: Protocol,
        stream: bool,
        event: Result<Event, ApiError>,
    ) -> (Events, RecordingEncoder) {
        let prompt = if protocol == Protocol::Completions {
            json!("a")
        } else {
            json!([{"role": "user", "content": "a"}])
        };
        let body = json!({protocol.prompt_field(): prompt, "stream": stream}).to_string();
        let context = DecodeContext {
            model: "model",
            routed_models: &[],
            now: 0,
            sampling: &SamplingParams::default(),
            store: Arc::new(NoStore),
            caller: &Arc::default(),
        };
        let events = stream::once(async {
            tokio::time::sleep(KEEP_ALIVE * 7 / 2).await;
            event
        });
        let encoder = protocol.decode(body.as_bytes(), &context).unwrap().encoder;
        (
            events.boxed(),
            RecordingEncoder::new(encoder, protocol, None),
        )
    }

    async fn text(response: Response) -> String {
        let bytes = axum::body::to_bytes(response.into_body(), usize::MAX).await;
        String::from_utf8(bytes.unwrap().into()).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_sends_what_its_clients_count_as_life_and_then_its_error() {
        for (protocol, keep_alive, count, failure) in [
            (
                Protocol::Completions,
                ": keep-alive\n\n",
                3,
                r#"data: {"error":{"message":"It broke.""#,
            ),
            (
                Protocol::Responses,
                "event: response.in_progress\n",
                4,
                "event: response.failed\n",
            ),
            (Protocol::Messages, "event: ping\n", 3, "event: error\n"),
        ] {
            let (events, encoder) = late(
                protocol,
                true,
                Err(ApiError::new(ErrorKind::Internal, "It broke.")),
            );
            let body = text(streamed(events, encoder)).await;
            let (before_failure, _) = body.split_once(failure).expect(&body);
            assert_eq!(before_failure.matches(keep_alive).count(), count, "{body}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_whole_reply_that_fails_late_has_the_status_of_its_error() {
        let (events, encoder) = late(
            Protocol::Completions,
            false,
            Err(ApiError::new(ErrorKind::Internal, "It broke.")),
        );
        assert_eq!(
            whole(events, encoder).await.unwrap_err().kind,
            ErrorKind::Internal
        );
    }
}
