//! Why a tier gave no answer, and what a client is told of it.

use std::fmt;
use std::time::Duration;

use reflexd_chat::{ApiError, ErrorKind, OVERFLOW};

use super::Upstream;

/// How OpenAI, Anthropic, TypeSafe and llama.cpp say that a prompt is too long.
const OVERFLOW_MARKS: [&str; 5] = [
    "context_length_exceeded",
    "maximum context length",
    "prompt is too long",
    "max_tokens_exceeded",
    "context size",
];

/// How they refuse a request after its status has been sent.
const REFUSAL_MARKS: [&str; 2] = ["invalid_request_error", "invalid_prompt"];

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(super) kind: Kind,
    /// Follows the tier's name, as in "answered 500".
    pub(super) cause: String,
    /// The cause ends with the upstream's own message, which may quote the request.
    pub(super) has_upstreams_words: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Another attempt may work: after this long, if the upstream says so.
    Passing(Option<Duration>),
    /// It will probably charge for the attempt, so there is no other.
    Timeout,
    /// Its key, its URL or its model is wrong.
    Misconfigured,
    /// It works, but refuses this request.
    Refused,
    /// It works, but its context is too short for this request.
    Overflow,
    /// It works, but its answer is of no use.
    BadAnswer,
    /// It was not asked.
    Skipped,
    BudgetSpent,
}

/// Each tier that failed one answer, with its name.
#[derive(Default)]
pub(crate) struct Failures(Vec<(String, Failure)>);

impl Failure {
    pub(super) fn new(kind: Kind, cause: impl Into<String>) -> Self {
        Self {
            kind,
            cause: cause.into(),
            has_upstreams_words: false,
        }
    }

    pub(super) fn passing(cause: impl Into<String>) -> Self {
        Self::new(Kind::Passing(None), cause)
    }

    pub(crate) fn bad_answer(cause: &str) -> Self {
        Self::new(Kind::BadAnswer, cause)
    }

    /// For the log and the ledger, where the request is not at hand to find its quotes by.
    pub(crate) fn without_upstreams_words(&self) -> Self {
        let own_words = self
            .cause
            .split_once(": ")
            .filter(|_| self.has_upstreams_words)
            .map(|(own, _)| own);
        Self::new(self.kind, own_words.unwrap_or(&self.cause))
    }

    /// Whether the upstream works, and it was this request that it could not answer.
    pub(crate) fn is_about_the_request(&self) -> bool {
        matches!(self.kind, Kind::Refused | Kind::Overflow | Kind::BadAnswer)
    }

    pub(super) fn refused(cause: String) -> Self {
        let is_overflow = OVERFLOW_MARKS.iter().any(|mark| cause.contains(mark));
        Self::new(
            if is_overflow {
                Kind::Overflow
            } else {
                Kind::Refused
            },
            cause,
        )
    }

    /// For what is wrong with a reply whose status was 200.
    pub(super) fn within_reply(cause: String) -> Self {
        let is_refusal = OVERFLOW_MARKS
            .iter()
            .chain(&REFUSAL_MARKS)
            .any(|mark| cause.contains(mark));
        let has_upstreams_words = cause.contains(": ");
        Self {
            has_upstreams_words,
            ..if is_refusal {
                Self::refused(cause)
            } else {
                Self::passing(cause)
            }
        }
    }
}

impl Failures {
    pub(crate) fn push(&mut self, tier: &Upstream, failure: Failure) {
        self.0.push((
            tier.name().to_owned(),
            Failure {
                cause: tier.printable(&failure.cause),
                ..failure
            },
        ));
    }

    /// `refusal` is the local model's, if it could not answer either.
    pub(crate) fn error(&self, refusal: Option<ApiError>) -> ApiError {
        let message = format!(
            "No upstream answered: {}.",
            self.to_string().trim_end_matches('.')
        );
        let all_are = |kinds: &[Kind]| {
            self.0
                .iter()
                .all(|(_, failure)| kinds.contains(&failure.kind))
        };
        // A harness that hears of an overflow shortens its history. That helps only where trying again would not.
        let is_final = all_are(&[Kind::Refused, Kind::Overflow, Kind::BudgetSpent]);
        let (kind, code) = match refusal {
            Some(refusal) if self.0.is_empty() => return refusal,
            Some(refusal) if is_final && refusal.overflow.is_some() => {
                return ApiError {
                    message: format!("{} {message}", refusal.message),
                    ..refusal
                };
            }
            _ if all_are(&[Kind::Overflow]) => (ErrorKind::Invalid, OVERFLOW),
            _ if all_are(&[Kind::Refused, Kind::Overflow]) => {
                (ErrorKind::Invalid, "upstream_refused")
            }
            _ if all_are(&[Kind::BudgetSpent]) => (ErrorKind::BudgetSpent, "budget_spent"),
            _ if all_are(&[Kind::Timeout]) => (ErrorKind::UpstreamTimeout, "upstream_timeout"),
            _ => (ErrorKind::UpstreamFailed, "upstream_failed"),
        };
        ApiError {
            code: Some(code),
            ..ApiError::new(kind, message)
        }
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<String> = self
            .0
            .iter()
            .map(|(tier, failure)| format!("{tier} {}", failure.cause))
            .collect();
        out.write_str(&each.join("; "))
    }
}
