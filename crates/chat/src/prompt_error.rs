//! Why a prompt could not be turned into tokens.

use crate::attachment::AttachmentKind;

#[derive(Clone, Debug, thiserror::Error)]
pub enum PromptError {
    #[error(
        "This model has no chat template. Use /v1/completions, or start the server with \
         --chat-template FILE."
    )]
    NoTemplate,
    #[error("The model's chat template failed on these messages: {0}")]
    Template(String),
    #[error("The text could not be tokenized: {0}")]
    Tokenizer(String),
    /// The user's newest message has an attachment, which the request holds in `field`.
    #[error(
        "{}: `{field}` is not supported, since the local model reads no images or PDFs. An \
         upstream can, with the model `auto` and a policy other than `local`.",
        kind.refusal_words()
    )]
    Attachment { kind: AttachmentKind, field: String },
    #[error(
        "`{field}` is not supported, since this model has no tokens for filling in the middle. \
         Qwen's and Granite's models have them."
    )]
    NoInfill { field: &'static str },
    #[error("The prompt has at least {at_least} tokens.")]
    TooLong { at_least: usize },
}
