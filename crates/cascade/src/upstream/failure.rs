//! Why an upstream gave no answer, and what a client is told of it.

use std::fmt;
use std::time::Duration;

use reflexd_chat::{ApiError, ErrorKind, OVERFLOW};

use super::Upstream;

/// OpenAI, Anthropic, TypeSafe and llama.cpp say in these words that a prompt is too long.
const OVERFLOW_PHRASES: [&str; 5] = [
    "context_length_exceeded",
    "maximum context length",
    "prompt is too long",
    "max_tokens_exceeded",
    "context size",
];

/// In these words they refuse a request whose reply has already begun.
const REFUSAL_PHRASES: [&str; 2] = ["invalid_request_error", "invalid_prompt"];

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(super) kind: FailureKind,
    /// This is worded to follow the upstream's name, as in "cannot be reached".
    pub(super) cause: String,
    /// The cause ends with the upstream's own message, which may quote the request.
    pub(super) quotes_upstream: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// Another attempt may work. The upstream may have said how long to wait.
    Transient { retry_after: Option<Duration> },
    /// The upstream will probably charge for the attempt, so it is not retried.
    Timeout,
    /// The API key, the URL or the model is wrong.
    Misconfigured,
    /// The upstream works, but refuses this request.
    Refused,
    /// The upstream works, but its context is too short for this request.
    Overflow,
    /// The upstream works, but its answer is of no use.
    BadAnswer,
    /// The upstream was not asked.
    Skipped,
    /// The upstream was not asked, since a daily budget is spent.
    BudgetSpent,
}

/// The failures on the way to one answer, each with its upstream's name.
#[derive(Default)]
pub(crate) struct Failures(Vec<(String, Failure)>);

impl Failure {
    pub(super) fn new(kind: FailureKind, cause: impl Into<String>) -> Self {
        Self {
            kind,
            cause: cause.into(),
            quotes_upstream: false,
        }
    }

    pub(super) fn transient(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::Transient { retry_after: None }, cause)
    }

    pub(crate) fn bad_answer(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::BadAnswer, cause)
    }

    pub(super) fn refused(cause: String) -> Self {
        if contains_any(&cause, &OVERFLOW_PHRASES) {
            Self::new(FailureKind::Overflow, cause)
        } else {
            Self::new(FailureKind::Refused, cause)
        }
    }

    /// Classifies an error that turned up inside a reply that had begun as a success.
    pub(super) fn within_reply(cause: String) -> Self {
        let is_refusal =
            contains_any(&cause, &OVERFLOW_PHRASES) || contains_any(&cause, &REFUSAL_PHRASES);
        let mut failure = if is_refusal {
            Self::refused(cause)
        } else {
            Self::transient(cause)
        };
        failure.quotes_upstream = failure.cause.contains(": ");
        failure
    }

    /// Use this for the log and the ledger where the request is not at hand, so that its quotes
    /// cannot be redacted.
    pub(crate) fn without_upstream_message(&self) -> Self {
        match self.cause.split_once(": ") {
            Some((own_words, _)) if self.quotes_upstream => Self::new(self.kind, own_words),
            _ => Self::new(self.kind, &self.cause),
        }
    }

    /// Whether the upstream works, and it was this request that it could not answer.
    pub(crate) fn is_about_the_request(&self) -> bool {
        matches!(
            self.kind,
            FailureKind::Refused | FailureKind::Overflow | FailureKind::BadAnswer
        )
    }
}

fn contains_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

impl Failures {
    pub(crate) fn push(&mut self, upstream: &Upstream, mut failure: Failure) {
        failure.cause = upstream.sanitize(&failure.cause);
        self.0.push((upstream.name().to_owned(), failure));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `local_refusal` is the local model's error, if it could not answer either.
    pub(crate) fn to_error(&self, local_refusal: Option<ApiError>) -> ApiError {
        use FailureKind::{BudgetSpent, Overflow, Refused, Timeout};

        let causes = self.to_string();
        let message = format!("No upstream answered: {}.", causes.trim_end_matches('.'));

        if let Some(mut refusal) = local_refusal {
            if self.is_empty() {
                return refusal;
            }
            // A harness that is told of an overflow shortens its history. That is the right cure
            // only where trying again would not help.
            if refusal.overflow.is_some() && self.all_are(&[Refused, Overflow, BudgetSpent]) {
                refusal.message = format!("{} {message}", refusal.message);
                return refusal;
            }
        }

        let (kind, code) = if self.all_are(&[Overflow]) {
            (ErrorKind::Invalid, OVERFLOW)
        } else if self.all_are(&[Refused, Overflow]) {
            (ErrorKind::Invalid, "upstream_refused")
        } else if self.all_are(&[BudgetSpent]) {
            (ErrorKind::BudgetSpent, "budget_spent")
        } else if self.all_are(&[Timeout]) {
            (ErrorKind::UpstreamTimeout, "upstream_timeout")
        } else {
            (ErrorKind::UpstreamFailed, "upstream_failed")
        };
        ApiError {
            code: Some(code),
            ..ApiError::new(kind, message)
        }
    }

    fn all_are(&self, kinds: &[FailureKind]) -> bool {
        self.0
            .iter()
            .all(|(_, failure)| kinds.contains(&failure.kind))
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<String> = self
            .0
            .iter()
            .map(|(upstream, failure)| format!("{upstream} {}", failure.cause))
            .collect();
        out.write_str(&each.join("; "))
    }
}
