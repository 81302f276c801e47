//! What a client asks, whichever protocol it spoke.

use reflexd_step::{Sampling, Token};

#[derive(Clone, Debug)]
pub struct Query {
    pub prompts: Vec<Prompt>,
    /// The number of replies to each prompt.
    pub choices: usize,
    pub max_tokens: Option<usize>,
    pub sampling: Sampling,
    /// The seed of each prompt's first reply. Without one, every prompt gets its own.
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    /// Never draw an end token.
    pub ignore_end: bool,
    /// Start each reply with its prompt.
    pub echo: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    Chat(Conversation),
    /// Its author does the templating, so control tokens in it are taken as such.
    Text(String),
    Tokens(Vec<Token>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    pub messages: Vec<Message>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

impl Role {
    /// What chat templates call it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}
