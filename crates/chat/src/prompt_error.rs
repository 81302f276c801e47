//! Why a prompt could not be turned into tokens.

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
    /// Holds the request's field that has the first image.
    #[error(
        "`{0}` is not supported: the local model reads no images. An upstream can, with the model \
         `auto` and a policy other than `local`."
    )]
    Image(String),
    #[error("The prompt has at least {at_least} tokens.")]
    TooLong { at_least: usize },
}
