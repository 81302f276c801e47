//! Encodes a reply, and has its step written before the client sees its end. So whoever has a reply
//! can read it in its run, and the next turn finds it there.

use reflexd_chat::{ApiError, Event};
use reflexd_wire::{Protocol, ReplyEncoder};
use tokio::task::block_in_place;

use super::recording::Recording;

pub(super) struct RecordingEncoder {
    pub(super) inner: Box<dyn ReplyEncoder>,
    protocol: Protocol,
    recording: Option<Box<Recording>>,
    /// Some clients hang up at a choice's last chunk, so that waits for the next event.
    held_back: String,
}

impl RecordingEncoder {
    pub(super) fn new(
        mut inner: Box<dyn ReplyEncoder>,
        protocol: Protocol,
        recording: Option<Recording>,
    ) -> Self {
        if let Some(recording) = &recording {
            inner.push(Event::Joined(recording.label.clone()));
        }
        Self {
            inner,
            protocol,
            recording: recording.map(Box::new),
            held_back: String::new(),
        }
    }

    pub(super) async fn push(&mut self, event: Event) -> String {
        let must_wait = matches!(event, Event::Finished { .. }) && self.recording.is_some();
        let is_last = matches!(event, Event::Usage(_));
        self.held_back += &self.inner.push(event);
        if must_wait {
            return String::new();
        }
        // A streamed reply is stored as it would have been sent whole.
        if let Some(recording) = self.recording.take_if(|_| is_last) {
            // With log-probabilities, writing the body can take seconds.
            let body = block_in_place(|| self.inner.whole());
            recording.answered(body).await;
        }
        std::mem::take(&mut self.held_back)
    }

    pub(super) async fn fail(&mut self, error: &ApiError) -> String {
        if let Some(recording) = self.recording.take() {
            let body = self.protocol.error_body(error).to_string();
            recording.failed(body).await;
        }
        std::mem::take(&mut self.held_back) + &self.inner.fail(error)
    }
}
