//! What a client asks, whichever protocol it spoke.

use reflexd_step::{SamplingParams, Scope, Token};
use serde_json::{Map, Value};

use crate::conversation::Conversation;
use crate::infill::Infill;

#[derive(Clone, Debug)]
pub struct Query {
    pub prompts: Vec<Prompt>,
    /// The number of replies to each prompt.
    pub choices: usize,
    pub max_tokens: Option<usize>,
    pub sampling: SamplingParams,
    /// The sampling settings that the client itself gave, by name. An upstream has its own
    /// defaults for the rest.
    pub stated_sampling: Map<String, Value>,
    /// The seed of each prompt's first reply. Without one, every prompt gets its own.
    pub seed: Option<u64>,
    pub stop: Vec<String>,
    /// Whether end tokens are banned, so that a reply runs to its length limit.
    pub ignore_eos: bool,
    /// Whether each reply starts with its prompt.
    pub echo: bool,
    /// Whether the client wants the token ids of the prompt and the reply.
    pub returns_token_ids: bool,
    /// Whether the server keeps those ids, their log-probabilities and the cascade's drafts.
    pub is_recorded: bool,
    /// What the request asked for and does not get, for the log.
    pub warnings: Vec<String>,
}

impl Query {
    /// A query of the server's own, for one reply to each prompt.
    pub fn new(prompts: Vec<Prompt>, max_tokens: usize) -> Self {
        Self {
            prompts,
            choices: 1,
            max_tokens: Some(max_tokens),
            sampling: SamplingParams::default(),
            stated_sampling: Map::new(),
            seed: None,
            stop: Vec::new(),
            ignore_eos: false,
            echo: false,
            returns_token_ids: false,
            is_recorded: false,
            warnings: Vec::new(),
        }
    }

    /// The conversation, if that is the only prompt.
    pub fn conversation(&self) -> Option<&Conversation> {
        match &self.prompts[..] {
            [Prompt::Chat(conversation)] => Some(conversation),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    Chat(Box<Conversation>),
    /// Its author does the templating, so control tokens in it are taken as such.
    Text(String),
    Tokens(Vec<Token>),
    Infill(Box<Infill>),
}

/// `name` stands for a client's API key, and is empty without one.
pub fn cache_scope(name: &str) -> Scope {
    Scope(blake3::hash(name.as_bytes()).into())
}
