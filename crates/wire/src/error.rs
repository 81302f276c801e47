//! Why a request failed, before any protocol gives it a shape.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    pub status: u16,
    pub message: String,
    /// The request's field that is at fault, as a path like `messages[0].role`.
    pub field: Option<String>,
    pub code: Option<&'static str>,
    /// For a prompt that is too long, its tokens and the context's.
    pub overflow: Option<(usize, usize)>,
}

impl ApiError {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None, code: None, overflow: None }
    }

    pub fn invalid(field: &str, message: impl Into<String>) -> Self {
        Self { field: Some(field.to_owned()), ..Self::new(400, message) }
    }

    /// Harnesses look for this code and this opening sentence, and only then compact their history.
    pub fn context_overflow(field: &str, context: usize, tokens: usize, is_exact: bool) -> Self {
        let prompt_tokens = format!("{}{tokens}", if is_exact { "" } else { "at least " });
        let message = format!(
            "This model's maximum context length is {context} tokens. However, the prompt has {prompt_tokens} tokens, \
             which leaves no room for a reply. Please shorten `{field}`."
        );
        Self {
            code: Some("context_length_exceeded"),
            overflow: Some((tokens, context)),
            ..Self::invalid(field, message)
        }
    }
}
