//! Keeps requests and their replies in full, for a server that stores trajectories.

use reflexd_cascade::{Ledger, Trajectory, conversation_id};
use reflexd_chat::{ApiError, Event, Prompt, Query};
use reflexd_wire::{Protocol, ReplyEncoder};

use super::request_context::RequestContext;

/// A request that waits for its reply. If its client leaves first, the reply is `null`.
pub(super) struct Recording {
    ledger: Ledger,
    trajectory: Trajectory,
}

/// Stores a streamed reply as it would have been sent whole.
struct RecordingEncoder {
    encoder: Box<dyn ReplyEncoder>,
    protocol: Protocol,
    recording: Option<Recording>,
}

impl Recording {
    /// The request counts as a conversation of its own, unless `wrap` finds that it is a chat.
    pub(super) fn new(
        ledger: &Ledger,
        context: &RequestContext,
        path: &'static str,
        body: &[u8],
    ) -> Self {
        let body = String::from_utf8_lossy(body);
        let trajectory = Trajectory {
            request: context.id.clone(),
            key: context.caller.name.clone(),
            conversation: context.id.clone(),
            path,
            body: body.trim_start_matches('\u{feff}').to_owned(),
            reply: "null".into(),
        };
        Self {
            ledger: ledger.clone(),
            trajectory,
        }
    }

    pub(super) fn end(mut self, reply: String) {
        self.trajectory.reply = reply;
    }

    pub(super) fn wrap(
        mut self,
        encoder: Box<dyn ReplyEncoder>,
        query: &Query,
        scope: &str,
        protocol: Protocol,
    ) -> Box<dyn ReplyEncoder> {
        if let [Prompt::Chat(conversation)] = &query.prompts[..] {
            self.trajectory.conversation = conversation_id(scope, conversation);
        }
        Box::new(RecordingEncoder {
            encoder,
            protocol,
            recording: Some(self),
        })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.ledger
            .record_trajectory(std::mem::take(&mut self.trajectory));
    }
}

impl ReplyEncoder for RecordingEncoder {
    fn opening(&mut self) -> String {
        self.encoder.opening()
    }

    fn push(&mut self, event: Event) -> String {
        let is_last = matches!(event, Event::Usage(_));
        let text = self.encoder.push(event);
        if is_last && let Some(recording) = self.recording.take() {
            recording.end(self.encoder.whole());
        }
        text
    }

    fn keep_alive(&mut self) -> String {
        self.encoder.keep_alive()
    }

    fn fail(&mut self, error: &ApiError) -> String {
        if let Some(recording) = self.recording.take() {
            recording.end(self.protocol.error_body(error).to_string());
        }
        self.encoder.fail(error)
    }

    fn whole(&self) -> String {
        self.encoder.whole()
    }
}
