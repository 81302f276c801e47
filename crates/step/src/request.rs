//! What a client asks of the engine, once its text has become tokens.

/// An index into the model's vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(pub u32);

impl Token {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Requests share cached tokens only within one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope(pub [u8; 32]);

/// One continuation of one prompt.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub scope: Scope,
    pub prompt: Vec<Token>,
    /// The most tokens to generate. Zero only computes the prompt.
    pub max_tokens: usize,
    /// Drawing one of these ends the request.
    pub end_tokens: Vec<Token>,
    /// Report each prompt token after the first as if it had been drawn. Such a prompt is computed in full.
    pub score_prompt: bool,
    pub sampling: Sampling,
    pub priority: Priority,
    /// Matter only to a model with a side pool, which cannot resume just anywhere.
    pub marks: Vec<Mark>,
}

/// A position of a prompt at which a later request may part from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub position: usize,
    pub worth: Worth,
}

/// How likely a later request is to resume somewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worth {
    Chance,
    /// Likely, until a request resumes further on in the same conversation.
    Turn,
    Lasting,
}

/// Sorts the more urgent first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Other work waits for its answer, so it goes ahead of bulk prompts.
    Decision,
    #[default]
    Bulk,
}

/// What a reply may go on with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    Any,
    /// Token `t` is allowed if bit `t % 32` of word `t / 32` is set. There is a bit for every token, and one is set.
    Among(Vec<u32>),
    /// Nothing: the reply is complete.
    End,
}

impl Next {
    pub fn allows(&self, token: Token) -> bool {
        match self {
            Self::Any => true,
            Self::Among(words) => words
                .get(token.index() / 32)
                .is_some_and(|word| word >> (token.0 % 32) & 1 == 1),
            Self::End => false,
        }
    }
}

/// How a token is drawn from a row of logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Taken once from the logit of each token generated so far.
    pub presence_penalty: f32,
    /// Taken from a token's logit for each time it was generated.
    pub frequency_penalty: f32,
    /// Scales the logits of tokens in the prompt or the reply towards unlikely. One does nothing.
    pub repetition_penalty: f32,
    /// Added to logits. Negative infinity bans a token.
    pub logit_bias: Vec<(Token, f32)>,
    /// A draw depends on this and on its position alone.
    pub seed: u64,
    /// Report log-probabilities, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Tokens to report beside those, however unlikely they are.
    pub labels: Vec<Token>,
}

impl Default for Sampling {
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
