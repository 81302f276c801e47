//! Ends every request with one error, when the server can serve no more.

use futures_util::stream::{self, StreamExt};
use reflexd_chat::{ApiError, Event, Events};
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Halt(watch::Sender<Option<ApiError>>);

impl Halt {
    pub fn trigger(&self, error: ApiError) {
        self.0.send_replace(Some(error));
    }

    pub async fn triggered(self) -> ApiError {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(error) = changes.borrow_and_update().clone() {
                return error;
            }
            changes.changed().await.ok();
        }
    }

    /// Makes the error the last of `events`, if the halt comes before their end.
    pub fn interrupting(self, events: Events) -> Events {
        let start = Some((events, Box::pin(self.triggered())));
        let interrupted = stream::unfold(start, async |state| {
            let (mut events, mut triggered) = state?;
            let event = tokio::select! {
                biased;
                error = &mut triggered => Err(error),
                event = events.next() => event?,
            };
            match event {
                Ok(Event::Usage(_)) | Err(_) => Some((event, None)),
                Ok(_) => Some((event, Some((events, triggered)))),
            }
        });
        interrupted.boxed()
    }
}
