//! What the cascade needs of a model in this process.

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use reflexd_chat::{Event, Prompter, Query};
use reflexd_step::Token;
use reflexd_wire::{ApiError, Protocol};

/// Ends after the usage or an error. Dropping it cancels the work.
pub type Events = BoxStream<'static, Result<Event, ApiError>>;

/// Dropping it cancels the work.
pub type Scoring = BoxFuture<'static, Result<LabelScores, ApiError>>;

pub struct LabelScores {
    /// For each label, the log-probability that it follows the prompt.
    pub logprobs: Vec<f32>,
    /// The final hidden state of the prompt's last token.
    pub hidden: Vec<f32>,
    pub cached_tokens: usize,
}

/// Requests share cached tokens only if they have the same `scope`.
pub trait Local: Send + Sync {
    fn name(&self) -> &str;

    fn prompter(&self) -> &Prompter;

    /// The most tokens in a prompt and its reply together.
    fn context(&self) -> usize;

    /// Starts the work, unless anything is wrong with the query. Errors name the fields of `protocol`.
    ///
    /// This tokenizes and compiles, so it belongs on a thread that may block.
    fn respond(&self, query: &Query, scope: &str, protocol: Protocol) -> Result<Events, ApiError>;

    /// Starts one forward pass, ahead of bulk work. Errors name `field`.
    fn score(&self, prompt: Vec<Token>, labels: Vec<Token>, scope: &str, field: &str) -> Result<Scoring, ApiError>;
}

/// Parsing, tokenizing or compiling on the runtime's own threads would hold up other clients' streams.
pub async fn off_the_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|_| ApiError::new(500, "The server failed while handling the request."))?
}
