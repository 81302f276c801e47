//! Events that a parser made must be fit for every client.

use std::sync::Arc;

use reflexd_chat::{ApiError, Event};
use reflexd_wire::responses::NoStore;
use reflexd_wire::{Context, Decoded, Encoder, Protocol};
use serde_json::Value;

pub(crate) const PROTOCOLS: [Protocol; 4] = [
    Protocol::Chat,
    Protocol::Responses,
    Protocol::Messages,
    Protocol::Completions,
];

pub(crate) fn decode(protocol: Protocol, body: &[u8]) -> Result<Decoded, ApiError> {
    let (store, caller) = (Arc::new(NoStore), &Arc::default());
    protocol.decode(
        body,
        &Context {
            model: "model",
            routed_models: &[],
            now: 0,
            sampling: &Default::default(),
            store,
            caller,
        },
    )
}

pub(crate) fn assert_json(text: &str) {
    // A reply may repeat a part of its request, a few levels further down than a parser goes.
    let outcome = serde_json::from_str::<Value>(text);
    assert!(
        outcome.map_or_else(
            |error| error.to_string().starts_with("recursion"),
            |value| value.is_object()
        ),
        "{text}"
    );
}

/// No text can break out of its event or its string.
pub(crate) fn assert_encodable(mut encoder: Box<dyn Encoder>, events: &[Event]) {
    let opening = encoder.opening();
    let stream = events.iter().fold(opening, |stream, event| {
        stream + &encoder.push(event.clone())
    });
    for line in stream
        .split(['\n', '\r'])
        .filter(|line| !["", "data: [DONE]"].contains(line))
    {
        match line.split_once(": ") {
            Some(("data", data)) => assert_json(data),
            field => assert!(matches!(field, Some(("event", _))), "{line}"),
        }
    }
    assert_json(&encoder.whole());
}
