//! The stream of events that answers a query. An unstreamed reply is a fold of the same events.

use std::ops::AddAssign;
use std::sync::Arc;

use reflexd_step::Token;

use crate::cache_report::CacheReport;
use crate::conversation::ToolCall;
use crate::generation::{Generation, Weights};
use crate::passback::Passback;
use crate::route::Route;
use crate::run_label::RunLabel;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The first event, on a server that stores runs. It comes again if the turn has had to wait
    /// for its briefing.
    Joined(RunLabel),
    /// The first event of a local choice, if the query asks for its tokens.
    Prompted {
        choice: usize,
        prompt: Arc<[Token]>,
        weights: Weights,
    },
    /// A token of such a choice. It comes before the events that hold its text.
    Sampled {
        choice: usize,
        token: Token,
        logprob: Option<f32>,
    },
    /// A draft for a recorded query, before the cascade keeps or replaces it.
    Drafted(Box<Choice>),
    /// More of one choice's answer. Text may lag behind its tokens, while it could be the start of
    /// a character or of a stop string.
    Output {
        choice: usize,
        text: String,
        tokens: Vec<ScoredToken>,
    },
    Reasoning {
        choice: usize,
        text: String,
    },
    /// More of an upstream's reason for giving no answer.
    Refusal {
        choice: usize,
        text: String,
    },
    /// More of what an upstream wants back with this turn. It follows the reasoning that it signs.
    Passback {
        choice: usize,
        passback: Passback,
    },
    CallStarted {
        choice: usize,
        id: String,
        name: String,
    },
    /// More of the JSON of the call that started last.
    Arguments {
        choice: usize,
        text: String,
    },
    /// This never comes for a call that the length limit cuts off.
    CallEnded {
        choice: usize,
    },
    Finished {
        choice: usize,
        reason: FinishReason,
    },
    /// This comes before the first choice of each prompt finishes, if the local model answered.
    Cached(CacheReport),
    /// Who answered, if that was the cascade's to decide. It comes just before `Finished`.
    Routed(Route),
    /// The last event, after every choice has finished.
    Usage(Usage),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model ended its answer.
    Stop,
    StopString(String),
    /// The model ended its turn, and waits for the results of its calls.
    Calls,
    Length,
    /// An upstream's safety filter ended it.
    Filtered,
    /// An upstream's model has declined to answer, and said why.
    Refused,
}

impl FinishReason {
    /// Whether the reply may end in the middle of a call.
    pub fn is_cut(&self) -> bool {
        matches!(self, Self::Length | Self::Filtered)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// The part of `prompt_tokens` that the cache supplied.
    pub cached_tokens: usize,
    /// Another part of `prompt_tokens`, which an upstream charges more for since it cached them.
    pub cache_write_tokens: usize,
    pub generated_tokens: usize,
    /// The part of `generated_tokens` that is reasoning.
    pub reasoning_tokens: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.prompt_tokens += more.prompt_tokens;
        self.cached_tokens += more.cached_tokens;
        self.cache_write_tokens += more.cache_write_tokens;
        self.generated_tokens += more.generated_tokens;
        self.reasoning_tokens += more.reasoning_tokens;
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ScoredToken {
    pub text: TokenText,
    /// Where it starts in the choice's text, in characters.
    pub offset: usize,
    /// It is `None` for the first token of an echoed prompt, which nothing predicts.
    pub score: Option<Score>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    pub logprob: f32,
    /// The likeliest tokens and their log-probabilities, in descending order.
    pub top: Vec<(TokenText, f32)>,
}

/// A token's bytes, which need not be whole characters.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenText {
    pub token: Token,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub choices: Vec<Choice>,
    pub run: Option<RunLabel>,
    pub route: Option<Route>,
    pub cache: Option<CacheReport>,
    pub usage: Usage,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub reasoning: String,
    pub passback: Passback,
    pub text: String,
    pub refusal: String,
    pub calls: Vec<ToolCall>,
    pub tokens: Vec<ScoredToken>,
    pub generation: Option<Generation>,
    pub finish: Option<FinishReason>,
}

impl Reply {
    pub fn absorb(&mut self, event: Event) {
        match event {
            Event::Joined(label) => self.run = Some(label),
            Event::Prompted {
                choice,
                prompt,
                weights,
            } => {
                self.choice(choice).generation = Some(Generation {
                    weights,
                    prompt,
                    tokens: Vec::new(),
                    logprobs: Vec::new(),
                });
            }
            Event::Sampled {
                choice,
                token,
                logprob,
            } => {
                if let Some(generation) = &mut self.choice(choice).generation {
                    generation.tokens.push(token);
                    generation.logprobs.extend(logprob);
                }
            }
            Event::Output {
                choice,
                text,
                tokens,
            } => {
                let choice = self.choice(choice);
                choice.text.push_str(&text);
                choice.tokens.extend(tokens);
            }
            Event::Reasoning { choice, text } => self.choice(choice).reasoning += &text,
            Event::Refusal { choice, text } => self.choice(choice).refusal += &text,
            Event::Passback { choice, passback } => self.choice(choice).passback.append(passback),
            Event::CallStarted { choice, id, name } => {
                let call = ToolCall {
                    id,
                    name,
                    arguments: String::new(),
                };
                self.choice(choice).calls.push(call);
            }
            Event::Arguments { choice, text } => {
                if let Some(call) = self.choice(choice).calls.last_mut() {
                    call.arguments += &text;
                }
            }
            Event::CallEnded { .. } | Event::Drafted(_) => {}
            Event::Finished { choice, reason } => self.choice(choice).finish = Some(reason),
            Event::Cached(report) => *self.cache.get_or_insert_default() += report,
            Event::Routed(route) => self.route = Some(route),
            Event::Usage(usage) => self.usage = usage,
        }
    }

    fn choice(&mut self, index: usize) -> &mut Choice {
        if index >= self.choices.len() {
            self.choices.resize_with(index + 1, Choice::default);
        }
        &mut self.choices[index]
    }
}
