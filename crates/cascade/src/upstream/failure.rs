//! Why an upstream gave no answer, and what a client is told of it.

use std::fmt;
use std::time::Duration;

use reflexd_chat::{ApiError, AttachmentKind, ContextOverflow, ErrorKind, NO_CREDIT, OVERFLOW};

use super::Upstream;
use super::wording::{Complaint, complaint_in, overflow_lengths};

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(super) kind: FailureKind,
    /// This is worded to follow the upstream's name, as in "cannot be reached".
    pub(super) cause: String,
    /// The cause ends with the upstream's own message, which may quote the request.
    pub(super) quotes_upstream: bool,
    /// The lengths that an overflow's message names.
    lengths: Option<ContextOverflow>,
    /// What the refusal is about, if that is an attachment of the user's newest input.
    pub(super) attachment: Option<AttachmentKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FailureKind {
    /// Another attempt may work. The upstream may have said how long to wait.
    Transient {
        retry_after: Option<Duration>,
    },
    /// The upstream will probably charge for the attempt, so it is not retried.
    Timeout,
    /// The URL or the model is wrong.
    Misconfigured,
    BadKey,
    /// The upstream's account has no money left, which no retry cures.
    NoCredit,
    /// The upstream works, but refuses this request.
    Refused,
    /// The upstream works, but its context is too short for this request.
    Overflow,
    /// The upstream works, but the request has too many bytes for it.
    TooLarge,
    /// The upstream was asked for a call in words, and made none.
    NoCall,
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
            lengths: None,
            attachment: None,
        }
    }

    pub(super) fn transient(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::Transient { retry_after: None }, cause)
    }

    pub(super) fn no_call() -> Self {
        Self::new(
            FailureKind::NoCall,
            "did not make the call that is required",
        )
    }

    pub(crate) fn bad_answer(cause: impl Into<String>) -> Self {
        Self::new(FailureKind::BadAnswer, cause)
    }

    /// Classifies an upstream's error by its words, and by its status where they say nothing.
    pub(super) fn in_its_words(by_status: FailureKind, cause: String) -> Self {
        let kind = match complaint_in(&cause) {
            Some(Complaint::NoCredit) => FailureKind::NoCredit,
            _ if matches!(by_status, FailureKind::BadKey | FailureKind::NoCredit) => by_status,
            Some(Complaint::BadKey) => FailureKind::BadKey,
            Some(Complaint::Overflow) => FailureKind::Overflow,
            Some(Complaint::Flagged | Complaint::Unsupported) => FailureKind::Refused,
            Some(Complaint::RateLimit) if by_status == FailureKind::TooLarge => {
                FailureKind::Refused
            }
            Some(Complaint::RateLimit | Complaint::Invalid) | None => by_status,
        };
        Self {
            kind,
            quotes_upstream: true,
            lengths: overflow_lengths(&cause).filter(|_| kind == FailureKind::Overflow),
            attachment: None,
            cause,
        }
    }

    /// Classifies an error that turned up inside a reply that had begun as a success.
    pub(super) fn within_reply(cause: String) -> Self {
        let by_status = match complaint_in(&cause) {
            Some(Complaint::Invalid) => FailureKind::Refused,
            _ => FailureKind::Transient { retry_after: None },
        };
        let mut failure = Self::in_its_words(by_status, cause);
        failure.quotes_upstream = failure.cause.contains(": ");
        failure
    }

    pub(super) fn is_transient(&self) -> bool {
        matches!(self.kind, FailureKind::Transient { .. })
    }

    /// Use this for the log and the ledger where the request is not at hand, so that its quotes
    /// cannot be redacted.
    pub(crate) fn without_upstream_message(&self) -> Self {
        match self.cause.split_once(": ") {
            Some((own_words, _)) if self.quotes_upstream => Self::new(self.kind, own_words),
            _ => Self::new(self.kind, &self.cause),
        }
    }

    /// Says what happened with nothing of the request, the answer or the upstream's message.
    pub(super) fn summary(&self) -> &str {
        match self.kind {
            FailureKind::BadAnswer => "gave an answer that was of no use",
            _ => self.cause.split(": ").next().unwrap_or_default(),
        }
    }

    /// Whether the upstream works, and it was this request that it could not answer.
    pub(crate) fn is_about_the_request(&self) -> bool {
        matches!(
            self.kind,
            FailureKind::Refused
                | FailureKind::Overflow
                | FailureKind::TooLarge
                | FailureKind::BadAnswer
                | FailureKind::NoCall
        )
    }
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
        use FailureKind::{BadKey, BudgetSpent, NoCredit, Overflow, Refused, Timeout, TooLarge};

        let opening = self.opening_words();
        let message = format!("{opening}: {}.", self.causes_for_client());

        // A harness that is told of an overflow shortens its history. That is the right cure only
        // where trying again would not help.
        let is_final = self.all_are(&[Refused, Overflow, TooLarge, BudgetSpent, NoCredit]);
        if let Some(mut refusal) = local_refusal {
            if self.is_empty() {
                return refusal;
            }
            if refusal.overflow.is_some() && is_final {
                refusal.message = format!("{} {message}", refusal.message);
                return refusal;
            }
        }
        if is_final && !self.all_are(&[Refused, BudgetSpent, NoCredit]) {
            return self.overflow(&message);
        }

        let (kind, code) = if self.all_are(&[Refused]) {
            (ErrorKind::Invalid, "upstream_refused")
        } else if self.all_are(&[BudgetSpent]) {
            (ErrorKind::BudgetSpent, "budget_spent")
        } else if self.all_are(&[BudgetSpent, NoCredit]) {
            (ErrorKind::BudgetSpent, NO_CREDIT)
        } else if self.all_are(&[Timeout]) {
            (ErrorKind::UpstreamTimeout, "upstream_timeout")
        } else {
            (ErrorKind::UpstreamFailed, "upstream_failed")
        };
        ApiError {
            code: Some(code),
            is_permanent: self.all_are(&[BadKey, NoCredit]),
            ..ApiError::new(kind, message)
        }
    }

    fn opening_words(&self) -> &'static str {
        let attachment = self.0.iter().find_map(|(_, failure)| failure.attachment);
        match attachment.filter(|_| self.all_are(&[FailureKind::Refused])) {
            Some(kind) => kind.refusal_words(),
            None => "No upstream answered",
        }
    }

    /// Harnesses look for this code and these opening words, and only then compact their history.
    fn overflow(&self, details: &str) -> ApiError {
        let all_lengths = self.0.iter().filter_map(|(_, failure)| failure.lengths);
        let lengths = all_lengths.max_by_key(|lengths| lengths.context);
        let length = match lengths {
            Some(lengths) => format!("{} tokens", lengths.context - 1),
            None => "exceeded".to_owned(),
        };
        let message = format!("This model's maximum context length is {length}. {details}");
        ApiError {
            code: Some(OVERFLOW),
            overflow: lengths,
            ..ApiError::new(ErrorKind::Invalid, message)
        }
    }

    /// An upstream's own words on a bad key are left out. A harness would take them to be about its
    /// own key, and ask its user to log in.
    fn causes_for_client(&self) -> String {
        let mut causes = Vec::new();
        for (upstream, failure) in &self.0 {
            causes.push(if failure.kind == FailureKind::BadKey {
                let status = failure.without_upstream_message().cause;
                format!("{upstream} {status}, as it refuses the key that this server holds for it")
            } else {
                format!("{upstream} {}", failure.cause.trim_end_matches('.'))
            });
        }
        causes.join("; ")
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
