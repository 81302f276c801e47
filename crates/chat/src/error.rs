//! Why a request failed, before any protocol gives it a shape.

use crate::prompt_error::PromptError;

/// Clients match on these error codes.
pub const OVERFLOW: &str = "context_length_exceeded";
pub const NO_CREDIT: &str = "insufficient_quota";
pub const UNSUPPORTED: &str = "unsupported_parameter";

/// A step on the way to a value in a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathSegment {
    Member(String),
    Item(usize),
}

/// Writes a path in the form `messages[0].role`.
pub fn format_path(path: &[PathSegment]) -> String {
    let mut text = String::new();
    for segment in path {
        match segment {
            PathSegment::Member(name) => {
                if !text.is_empty() {
                    text.push('.');
                }
                text.push_str(name);
            }
            PathSegment::Item(index) => text.push_str(&format!("[{index}]")),
        }
    }
    text
}

/// What went wrong. Each protocol has its own status and name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Invalid,
    Unauthenticated,
    BudgetSpent,
    Forbidden,
    NotFound,
    WrongMethod,
    SlowClient,
    Conflict,
    TooLarge,
    UnsupportedMedia,
    BreaksSchema,
    RateLimited,
    Internal,
    UpstreamFailed,
    Unavailable,
    UpstreamTimeout,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
    /// The path to the request's field that is at fault, if one is.
    pub field: Vec<PathSegment>,
    pub code: Option<&'static str>,
    pub overflow: Option<ContextOverflow>,
    pub retry_after_s: Option<u32>,
    /// Trying again cannot help, although clients retry errors of this kind.
    pub is_permanent: bool,
}

/// The lengths, in tokens, of a prompt that is too long and of the context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContextOverflow {
    pub prompt_tokens: usize,
    pub context: usize,
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            field: Vec::new(),
            code: None,
            overflow: None,
            retry_after_s: None,
            is_permanent: false,
        }
    }

    pub fn too_many(code: &'static str, retry_after_s: u32, message: impl Into<String>) -> Self {
        Self {
            code: Some(code),
            retry_after_s: Some(retry_after_s),
            ..Self::new(ErrorKind::RateLimited, message)
        }
    }

    pub fn invalid(field: &str, message: impl Into<String>) -> Self {
        Self {
            field: vec![PathSegment::Member(field.to_owned())],
            ..Self::new(ErrorKind::Invalid, message)
        }
    }

    /// The error for a prompt that the local model refused. The request had it in `field`.
    pub fn from_prompt(error: PromptError, field: &str, context: usize) -> Self {
        match &error {
            PromptError::TooLong { at_least } => {
                Self::context_overflow(field, context, *at_least, false)
            }
            PromptError::Attachment { field, .. } => Self {
                code: Some(UNSUPPORTED),
                ..Self::invalid(field, error.to_string())
            },
            PromptError::NoInfill { field } => Self {
                code: Some(UNSUPPORTED),
                ..Self::invalid(field, error.to_string())
            },
            _ => Self::invalid(field, error.to_string()),
        }
    }

    /// Harnesses look for this code and this opening sentence, and only then compact their
    /// history.
    pub fn context_overflow(field: &str, context: usize, tokens: usize, is_exact: bool) -> Self {
        let at_least = if is_exact { "" } else { "at least " };
        let message = format!(
            "This model's maximum context length is {context} tokens. However, the prompt has \
             {at_least}{tokens} tokens, which leaves no room for a reply. Please shorten `{field}`."
        );
        Self {
            code: Some(OVERFLOW),
            overflow: Some(ContextOverflow {
                prompt_tokens: tokens,
                context,
            }),
            ..Self::invalid(field, message)
        }
    }
}
