//! Checks that whatever a parser produced can be encoded for a client.

use std::sync::Arc;

use reflexd_chat::{ApiError, Event};
use reflexd_wire::responses::NoStore;
use reflexd_wire::{DecodeContext, DecodedRequest, Protocol, ReplyEncoder};
use serde_json::Value;

/// Decodes a request as a server with no keys and no stored responses would.
pub(crate) fn decode_request(protocol: Protocol, body: &[u8]) -> Result<DecodedRequest, ApiError> {
    let context = DecodeContext {
        model: "model",
        routed_models: &[],
        now: 0,
        sampling: &Default::default(),
        store: Arc::new(NoStore),
        caller: &Arc::default(),
    };
    protocol.decode(body, &context)
}

pub(crate) fn assert_json_object(text: &str) {
    match serde_json::from_str::<Value>(text) {
        Ok(value) => assert!(value.is_object(), "{text}"),
        // A reply may repeat a part of its request a few levels further down, which can take it
        // past the parser's limit on nesting.
        Err(error) => assert!(error.to_string().starts_with("recursion"), "{text}"),
    }
}

/// Checks that no text can break out of its server-sent event or its JSON string.
pub(crate) fn assert_encodable(mut encoder: Box<dyn ReplyEncoder>, events: &[Event]) {
    let mut stream = encoder.opening();
    for event in events {
        stream += &encoder.push(event.clone());
    }

    for line in stream.split(['\n', '\r']) {
        if line.is_empty() || line == "data: [DONE]" {
            continue;
        }
        match line.strip_prefix("data: ") {
            Some(data) => assert_json_object(data),
            None => assert!(line.starts_with("event: "), "{line}"),
        }
    }
    assert_json_object(&encoder.whole());
}
