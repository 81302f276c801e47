//! Sends events as a stream or as one body, and keeps the connection alive while there are none.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, HeaderName};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use reflexd_chat::Reply;
use reflexd_wire::ApiError;
use reflexd_wire::openai::{self, Encoder};
use tokio::time::timeout;

use super::Failure;
use crate::local::Events;

/// The longest that a client hears nothing.
const KEEP_ALIVE: Duration = Duration::from_secs(3);

const JSON: [(HeaderName, &str); 1] = [(CONTENT_TYPE, "application/json")];

pub(super) fn streamed(events: Events, encoder: Encoder) -> Response {
    let opening = stream::iter(encoder.opening());
    let chunks = events.filter_map(move |event| {
        std::future::ready(event.map_or_else(|error| Some(error_text(&error)), |event| encoder.chunk(&event)))
    });
    let lines = opening.chain(chunks).chain(stream::iter(["[DONE]".to_owned()]));
    let messages = lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line)));
    Sse::new(messages).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive")).into_response()
}

/// A slow reply is preceded by line breaks, which JSON allows. Its status is then sent before its outcome is known.
pub(super) async fn whole(events: Events, encoder: Encoder) -> Result<Response, Failure> {
    let fold = events.try_fold(Reply::default(), async |mut reply, event| {
        reply.absorb(event);
        Ok(reply)
    });
    let mut body = Box::pin(async move {
        let reply = fold.await?;
        // With log-probabilities this can take seconds, which would hold up other clients' streams.
        let encoded = tokio::task::spawn_blocking(move || encoder.whole(&reply)).await;
        encoded.map_err(|_| ApiError::new(500, "The reply could not be encoded."))
    });
    if let Ok(body) = timeout(KEEP_ALIVE, &mut body).await {
        return Ok((JSON, body?).into_response());
    }
    let pieces = stream::unfold(Some(body), async |pending| {
        let mut pending = pending?;
        Some(match timeout(KEEP_ALIVE, &mut pending).await {
            Ok(body) => (body.unwrap_or_else(|error| error_text(&error)), None),
            Err(_) => ("\n".to_owned(), Some(pending)),
        })
    });
    let pieces = stream::iter(["\n".to_owned()]).chain(pieces).map(Ok::<_, Infallible>);
    Ok((JSON, Body::from_stream(pieces)).into_response())
}

fn error_text(error: &ApiError) -> String {
    openai::error_body(error).to_string()
}

#[cfg(test)]
mod tests {
    use axum::response::Response;
    use futures_util::stream::{self, StreamExt};
    use reflexd_chat::Event;
    use reflexd_step::Sampling;
    use reflexd_wire::ApiError;
    use reflexd_wire::openai::{Encoder, Endpoint};
    use serde_json::Value;

    use super::{KEEP_ALIVE, streamed, whole};
    use crate::local::Events;

    /// A reply whose only event comes after three and a half intervals of virtual time.
    fn late(event: Result<Event, ApiError>) -> (Events, Encoder) {
        let (query, delivery) = Endpoint::Completions.decode(br#"{"prompt": "a"}"#, Sampling::default()).unwrap();
        let events = stream::once(async {
            tokio::time::sleep(KEEP_ALIVE * 7 / 2).await;
            event
        });
        (events.boxed(), Encoder::new(Endpoint::Completions, delivery, &query, "model", 0))
    }

    async fn text(response: Response) -> String {
        String::from_utf8(axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_stream_sends_comments_and_then_its_error() {
        let (events, encoder) = late(Err(ApiError::new(500, "It broke.")));
        let body = text(streamed(events, encoder)).await;
        assert!(
            body.starts_with(&(": keep-alive\n\n".repeat(3) + r#"data: {"error":{"message":"It broke.""#)),
            "{body}"
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_whole_reply_sends_line_breaks_and_is_still_json() {
        let (events, encoder) = late(Ok(Event::Output { choice: 0, text: "b".into(), tokens: Vec::new() }));
        let body = text(whole(events, encoder).await.ok().unwrap()).await;
        assert!(body.starts_with("\n\n\n{"), "{body}");
        assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["choices"][0]["text"], "b");
    }
}
