//! Ends every request with one error, when the server can serve no more.

use futures_util::stream::{self, StreamExt};
use reflexd_chat::{ApiError, Event, Events};
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Halt(watch::Sender<Option<ApiError>>);

impl Halt {
    pub fn call(&self, error: ApiError) {
        self.0.send_replace(Some(error));
    }

    pub async fn called(self) -> ApiError {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(error) = changes.borrow_and_update().clone() {
                return error;
            }
            changes.changed().await.ok();
        }
    }

    pub fn interrupting(self, events: Events) -> Events {
        let next = async |state: Option<(Events, _)>| {
            let (mut events, mut called) = state?;
            let event = tokio::select! {
                biased;
                error = &mut called => Err(error),
                event = events.next() => event?,
            };
            let is_last = matches!(event, Ok(Event::Usage(_)) | Err(_));
            Some((event, (!is_last).then_some((events, called))))
        };
        stream::unfold(Some((events, Box::pin(self.called()))), next).boxed()
    }
}
