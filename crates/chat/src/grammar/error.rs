//! Why a request's grammar could not be made.

#[derive(Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("The schema of the answer cannot be used: {0}")]
    Answer(String),
    #[error("These tools cannot be used together: {0}")]
    Tools(String),
}
