//! What a client asks of the engine, once its text has become tokens.

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

/// An index into the model's vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u32);

impl Token {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Requests share cached tokens only if they have the same scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope(pub [u8; 32]);

/// Weights that change the model for some requests. Those share cached tokens only with each other.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// A hash of all that decides what it computes.
    pub digest: [u8; 32],
    /// Only the executor knows their type. It frees its own copy once no request can name them.
    pub weights: Arc<dyn Any + Send + Sync>,
}

/// One continuation of one prompt.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub scope: Scope,
    pub adapter: Option<Adapter>,
    pub prompt: Vec<Token>,
    /// The most tokens to generate. Zero only computes the prompt.
    pub max_tokens: usize,
    /// Drawing one of these ends the request.
    pub end_tokens: Vec<Token>,
    pub scored: Scored,
    pub sampling: SamplingParams,
    pub priority: Priority,
    /// Where to keep snapshots or windows. They matter only to a model with a side pool, which
    /// cannot resume at every position.
    pub marks: Vec<Mark>,
}

/// The positions of a prompt whose next token is reported as if it had been drawn. The cache
/// supplies only what comes before the first of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Scored {
    #[default]
    None,
    All,
    At(BTreeSet<usize>),
}

impl Scored {
    /// In ascending order. The last position is never among them, since its next token is drawn.
    pub fn positions(&self, prompt_len: usize) -> Vec<usize> {
        let last = prompt_len.saturating_sub(1);
        match self {
            Self::None => Vec::new(),
            Self::All => (0..last).collect(),
            Self::At(positions) => positions.range(..last).copied().collect(),
        }
    }
}

/// A position of a prompt at which a later request may diverge from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub position: usize,
    pub worth: Worth,
}

/// How likely a later request is to resume at a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    /// It is unlikely, so the position is kept only while there is room to spare.
    Unlikely,
    /// It is likely, until a request resumes further on in the same conversation.
    NextTurn,
    /// It stays likely as the conversation goes on, as at the end of a system prompt.
    Lasting,
}

/// How urgent a request is. The more urgent sorts first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Other work waits for its answer, so it goes ahead of bulk prompts.
    Decision,
    #[default]
    Bulk,
}

/// The tokens that a reply may continue with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AllowedTokens {
    Any,
    /// Token `t` is allowed if bit `t % 32` of word `t / 32` is set. There is a bit for every
    /// token, and at least one is set.
    Mask(Vec<u32>),
    /// No token is allowed, because the reply is complete.
    End,
}

impl AllowedTokens {
    pub fn allows(&self, token: Token) -> bool {
        match self {
            Self::Any => true,
            Self::Mask(words) => {
                let bit = 1 << (token.0 % 32);
                let word = words.get(token.index() / 32);
                word.is_some_and(|word| word & bit != 0)
            }
            Self::End => false,
        }
    }
}

/// How a token is drawn from a row of logits.
#[derive(Clone, Debug, PartialEq)]
pub struct SamplingParams {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// This is subtracted once from the logit of each token generated so far.
    pub presence_penalty: f32,
    /// This is subtracted from a token's logit for each time it was generated.
    pub frequency_penalty: f32,
    /// Scales the logits of the prompt's and the reply's tokens to make them less likely. One does
    /// nothing.
    pub repetition_penalty: f32,
    /// These are added to the logits. Negative infinity bans a token.
    pub logit_bias: Vec<(Token, f32)>,
    /// A draw depends on this and on its position alone.
    pub seed: u64,
    /// Asks for log-probabilities, along with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Further tokens whose log-probabilities are reported, however unlikely they are.
    pub labels: Vec<Token>,
}

impl Default for SamplingParams {
    /// The model's own distribution, unaltered.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: 0,
            logprobs: None,
            labels: Vec::new(),
        }
    }
}
