//! A model in this process, as those who ask it see it.

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use reflexd_step::Token;

use crate::{ApiError, Event, Prompter, Query};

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

/// What the client's protocol calls the parts of a request, for errors to name them.
#[derive(Clone, Copy, Debug)]
pub struct FieldNames {
    pub prompt: &'static str,
    /// The field that holds the schema of the answer.
    pub format: &'static str,
}

/// Requests share cached tokens only if they have the same `scope`.
pub trait LocalModel: Send + Sync {
    fn name(&self) -> &str;

    fn prompter(&self) -> &Prompter;

    /// The most tokens in a prompt and its reply together.
    fn context(&self) -> usize;

    /// Starts the work, unless anything is wrong with the query. Errors use the names in `fields`.
    ///
    /// This tokenizes and compiles, so it belongs on a thread that may block.
    fn respond(&self, query: &Query, scope: &str, fields: FieldNames) -> Result<Events, ApiError>;

    /// Starts one forward pass, ahead of bulk work. Errors name `field`.
    fn score(
        &self,
        prompt: Vec<Token>,
        labels: Vec<Token>,
        scope: &str,
        field: &str,
    ) -> Result<Scoring, ApiError>;
}
