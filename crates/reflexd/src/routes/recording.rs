//! Keeps requests and their replies in full, for a server that stores trajectories.

use reflexd_cascade::{Ledger, Trajectory, conversation_id};
use reflexd_chat::{ApiError, Event, Prompt, Query};
use reflexd_wire::{Encoder, Protocol};

use super::exchange::Exchange;

/// A request that waits for its reply. If its client leaves first, the reply is `null`.
pub(super) struct Recording {
    ledger: Ledger,
    trajectory: Trajectory,
}

/// Stores a streamed reply as it would have been sent whole.
struct Recorded {
    encoder: Box<dyn Encoder>,
    protocol: Protocol,
    recording: Option<Recording>,
}

impl Recording {
    /// It is a conversation of its own, unless it is given one.
    pub(super) fn new(
        ledger: &Ledger,
        exchange: &Exchange,
        path: &'static str,
        body: &[u8],
    ) -> Self {
        let body = String::from_utf8_lossy(body)
            .trim_start_matches('\u{feff}')
            .to_owned();
        let (conversation, request, key) = (
            exchange.id.clone(),
            exchange.id.clone(),
            exchange.caller.name.clone(),
        );
        Self {
            ledger: ledger.clone(),
            trajectory: Trajectory {
                request,
                key,
                conversation,
                path,
                body,
                reply: "null".into(),
            },
        }
    }

    pub(super) fn end(mut self, reply: String) {
        self.trajectory.reply = reply;
    }

    pub(super) fn around(
        mut self,
        encoder: Box<dyn Encoder>,
        query: &Query,
        scope: &str,
        protocol: Protocol,
    ) -> Box<dyn Encoder> {
        if let [Prompt::Chat(conversation)] = &query.prompts[..] {
            self.trajectory.conversation = conversation_id(scope, conversation);
        }
        Box::new(Recorded {
            encoder,
            protocol,
            recording: Some(self),
        })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.ledger.keep(std::mem::take(&mut self.trajectory));
    }
}

impl Encoder for Recorded {
    fn opening(&mut self) -> String {
        self.encoder.opening()
    }

    fn push(&mut self, event: Event) -> String {
        let recording = self.recording.take_if(|_| matches!(event, Event::Usage(_)));
        let text = self.encoder.push(event);
        recording
            .into_iter()
            .for_each(|recording| recording.end(self.encoder.whole()));
        text
    }

    fn keep_alive(&mut self) -> String {
        self.encoder.keep_alive()
    }

    fn fail(&mut self, error: &ApiError) -> String {
        self.recording
            .take()
            .into_iter()
            .for_each(|recording| recording.end(self.protocol.error_body(error).to_string()));
        self.encoder.fail(error)
    }

    fn whole(&self) -> String {
        self.encoder.whole()
    }
}
