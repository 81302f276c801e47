//! Reads a streamed reply, and notes when each part of it arrives.

use std::pin::pin;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use reqwest::Response;
use serde_json::Value;
use sse_stream::SseByteStream;

use super::errors::{RequestError, check_body, root_cause, sanitized};
use crate::costs::stated_fee;
use crate::usage::Usage;

/// The fields of a chat's `delta` that hold output other than its text.
const OTHER_OUTPUT: [&str; 3] = ["reasoning_content", "reasoning", "tool_calls"];

/// One streamed reply. Times count from when the request was sent.
#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) text: String,
    /// When each event with output arrived.
    arrivals: Vec<Duration>,
    duration: Duration,
    pub(crate) usage: Usage,
    /// Whether it has fewer tokens than were asked for.
    pub(crate) is_short: bool,
    /// What a cascade says that it paid upstream.
    pub(crate) fee_usd: Option<f64>,
}

impl Reply {
    /// A reply that showed no output at all is taken to have had its first token at its end.
    pub(crate) fn time_to_first_token(&self) -> Duration {
        self.arrivals.first().copied().unwrap_or(self.duration)
    }

    /// The mean time for each token after the first. Unlike the inter-token latencies, it does not
    /// depend on how the server groups tokens into events.
    pub(crate) fn time_per_output_token(&self) -> Option<Duration> {
        let later_tokens = u32::try_from(self.usage.output.saturating_sub(1)).ok()?;
        let decoding = self.duration - self.time_to_first_token();
        decoding.checked_div(later_tokens)
    }

    pub(crate) fn inter_token_latencies(&self) -> impl Iterator<Item = Duration> {
        self.arrivals.windows(2).map(|pair| pair[1] - pair[0])
    }
}

/// The text that a chunk of either a text completion or a chat adds.
fn text_of(choice: &Value) -> &str {
    choice["text"]
        .as_str()
        .or(choice["delta"]["content"].as_str())
        .unwrap_or_default()
}

fn has_other_output(choice: &Value) -> bool {
    OTHER_OUTPUT
        .into_iter()
        .any(|name| match &choice["delta"][name] {
            Value::String(text) => !text.is_empty(),
            list => !list[0].is_null(),
        })
}

/// `fingerprint` is set to the server's `system_fingerprint`, unless it has one already.
pub(super) async fn read(
    response: Response,
    sent_at: Instant,
    max_tokens: usize,
    fingerprint: &OnceLock<String>,
) -> Result<Reply, RequestError> {
    let mut events = pin!(SseByteStream::new(response.bytes_stream()));
    let mut reply = Reply::default();
    let mut last_usage = None;

    while let Some(event) = events.next().await {
        let arrival = sent_at.elapsed();
        let event = event.map_err(|error| format!("the stream broke: {}", root_cause(&error)))?;
        let data = event.data.unwrap_or_default();
        if matches!(data.trim(), "" | "[DONE]") {
            continue;
        }
        let chunk: Value = serde_json::from_str(&data).map_err(|_| "an event was not JSON")?;
        check_body(&chunk)?;

        let choice = &chunk["choices"][0];
        let text = text_of(choice);
        if !text.is_empty() || has_other_output(choice) {
            reply.arrivals.push(arrival);
        }
        reply.text += text;

        if let Some(fee) = stated_fee(&chunk["reflexd"]) {
            reply.fee_usd = Some(fee);
        }
        if let Some(usage) = Usage::from_json(&chunk["usage"]) {
            last_usage = Some(usage);
        }
        if let Some(stated) = chunk["system_fingerprint"].as_str() {
            fingerprint.get_or_init(|| sanitized(stated));
        }
    }

    reply.duration = sent_at.elapsed();
    reply.usage = last_usage.ok_or("the reply was not a stream that ends with its usage")?;
    reply.is_short = reply.usage.output < max_tokens as u64;
    Ok(reply)
}
