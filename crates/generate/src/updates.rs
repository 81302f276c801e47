//! Carries a request's updates from the engine's thread to the runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use reflexd_chat::{ApiError, ErrorKind, Guide};
use reflexd_engine::{Ending, Engine, Listener, Update};
use reflexd_step::{Next, Request, StepError, Token};
use tokio::sync::mpsc;

use super::Counters;

/// The channel is unbounded so that a slow client never stalls the engine. The context's length bounds it anyway.
struct Forwarder {
    updates: mpsc::UnboundedSender<Update>,
    guide: Option<Guide>,
    generated: Option<Arc<AtomicU64>>,
}

impl Listener for Forwarder {
    fn send(&mut self, update: Update) {
        if let (Update::Generated(_), Some(generated)) = (&update, &self.generated) {
            generated.fetch_add(1, Ordering::Relaxed);
        }
        self.updates.send(update).ok();
    }

    fn is_gone(&self) -> bool {
        self.updates.is_closed()
    }

    fn after(&mut self, last: Option<Token>) -> Result<Next, StepError> {
        self.guide
            .as_mut()
            .map_or(Ok(Next::Any), |guide| guide.after(last))
    }

    fn forced(&self, most: usize) -> Vec<Token> {
        self.guide
            .as_ref()
            .map_or_else(Vec::new, |guide| guide.forced(most))
    }

    fn foresee(&mut self, draft: &[Token]) -> Vec<Next> {
        self.guide.as_mut().map_or_else(
            || vec![Next::Any; draft.len()],
            |guide| guide.foresee(draft),
        )
    }

    fn awaits_tool(&self) -> bool {
        self.guide.as_ref().is_some_and(Guide::has_called)
    }
}

/// The engine cancels the request once the receiver is dropped.
pub(super) fn submit(
    engine: &Engine,
    request: Request,
    guide: Option<Guide>,
    counters: Option<&Counters>,
) -> mpsc::UnboundedReceiver<Update> {
    let (sender, updates) = mpsc::unbounded_channel();
    let generated = counters.map(|counters| Arc::clone(&counters.generated));
    engine.submit(
        request,
        Box::new(Forwarder {
            updates: sender,
            guide,
            generated,
        }),
    );
    updates
}

/// For a request whose last update, if it had one, was not the one it needed.
pub(super) fn failure(last: Option<Update>) -> ApiError {
    let cause = match last {
        Some(Update::Ended(Ending::Failed(error))) if Guide::has_caused(&error) => {
            return ApiError::new(
                ErrorKind::Invalid,
                format!("The request's schema is too complex: {error}."),
            );
        }
        Some(Update::Ended(Ending::Failed(error))) => error.to_string(),
        _ => "the engine stopped".to_owned(),
    };
    tracing::error!("a request failed: {cause}");
    ApiError::new(ErrorKind::Internal, format!("The request failed: {cause}."))
}
