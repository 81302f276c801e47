//! Carries a request's updates from the engine's thread to the runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use reflexd_chat::{ApiError, ErrorKind, Guide};
use reflexd_engine::{Ending, Listener, Update};
use reflexd_step::{AllowedTokens, Request, StepError, Token};
use tokio::sync::mpsc;

use crate::runner::{Job, Runner};

/// The channel is unbounded so that a slow client never stalls the engine. The context's length
/// bounds it anyway.
pub(crate) struct Forwarder {
    updates: mpsc::UnboundedSender<Update>,
    guide: Option<Guide>,
    pub(crate) generated: Option<Arc<AtomicU64>>,
    pub(crate) lease: Option<Box<dyn Send>>,
}

impl Listener for Forwarder {
    fn send(&mut self, update: Update) {
        if let Update::Generated(_) = &update
            && let Some(generated) = &self.generated
        {
            generated.fetch_add(1, Ordering::Relaxed);
        }
        self.updates.send(update).ok();
    }

    fn is_cancelled(&self) -> bool {
        self.updates.is_closed()
    }

    fn allowed_after(&mut self, last: Option<Token>) -> Result<AllowedTokens, StepError> {
        match &mut self.guide {
            Some(guide) => guide.allowed_after(last),
            None => Ok(AllowedTokens::Any),
        }
    }

    fn forced_tokens(&self, most: usize) -> Vec<Token> {
        match &self.guide {
            Some(guide) => guide.forced_tokens(most),
            None => Vec::new(),
        }
    }

    fn allowed_after_each(&mut self, draft: &[Token]) -> Vec<AllowedTokens> {
        match &mut self.guide {
            Some(guide) => guide.allowed_after_each(draft),
            None => vec![AllowedTokens::Any; draft.len()],
        }
    }

    fn awaits_tool(&self) -> bool {
        self.guide.as_ref().is_some_and(Guide::has_called)
    }
}

/// What a request is for. Only the tokens of a reply count as generated.
#[derive(PartialEq, Eq)]
pub(crate) enum Purpose {
    Reply,
    Scoring,
}

/// The engine cancels the request once the receiver is dropped.
pub(crate) fn submit(
    runner: &dyn Runner,
    request: Request,
    purpose: Purpose,
    guide: Option<Guide>,
) -> mpsc::UnboundedReceiver<Update> {
    let (sender, updates) = mpsc::unbounded_channel();
    let forwarder = Forwarder {
        updates: sender,
        guide,
        generated: None,
        lease: None,
    };
    runner.run(Job {
        request,
        forwarder,
        purpose,
    });
    updates
}

/// Makes the error of a request that did not end well, from its last update if it had one.
pub(crate) fn failure(last: Option<Update>) -> ApiError {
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
