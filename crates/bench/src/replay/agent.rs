//! Plays one task against the server, a turn at a time.

use std::num::NonZeroUsize;

use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::task::{Prompt, Task, Turn};
use crate::client::errors::RequestError;
use crate::client::stream::Reply;
use crate::client::{CHAT, COMPLETIONS, Client, Length};

const DEFAULT_OUTPUT_TOKENS: usize = 48;

/// How every agent of a run makes its requests.
pub(super) struct Agent<'a> {
    pub(super) client: &'a Client,
    pub(super) progress: ProgressBar,
    /// A number that changes the start of every prompt, so that none hits an earlier run's cache.
    pub(super) salt: Option<u64>,
    /// A trace's token counts are divided by this.
    pub(super) shrink: usize,
    /// The length of every reply, in place of the recorded ones.
    pub(super) output_tokens: Option<NonZeroUsize>,
    pub(super) natural_ends: bool,
}

/// What came of one task, which ends at its first error.
pub(super) struct Outcome {
    pub(super) replies: Vec<Reply>,
    pub(super) error: Option<RequestError>,
}

impl Agent<'_> {
    pub(super) async fn run(&self, task: &Task) -> Outcome {
        let mut outcome = Outcome {
            replies: Vec::new(),
            error: None,
        };
        let mut history = Vec::new();
        for turn in task {
            match self.send(turn, &mut history).await {
                Ok(reply) => {
                    history.push(json!({"role": "assistant", "content": reply.text}));
                    outcome.replies.push(reply);
                    self.progress.inc(1);
                }
                Err(error) => {
                    let turns_left = task.len() - outcome.replies.len();
                    self.progress.inc(turns_left as u64);
                    outcome.error = Some(error);
                    break;
                }
            }
        }
        outcome
    }

    async fn send(&self, turn: &Turn, history: &mut Vec<Value>) -> Result<Reply, RequestError> {
        let (route, body) = match &turn.prompt {
            Prompt::Messages(messages) => {
                history.extend_from_slice(messages);
                (CHAT, self.salted(json!({"messages": history})))
            }
            Prompt::Recorded(body) => (CHAT, self.salted(body.clone())),
            Prompt::Blocks(blocks) => {
                let tokens = blocks.tokens(self.shrink, self.salt.unwrap_or(0));
                (COMPLETIONS, json!({"prompt": tokens}))
            }
        };
        self.client.stream(route, body, self.length(turn)).await
    }

    /// Puts the salt at the start of a chat's first message.
    fn salted(&self, mut body: Value) -> Value {
        if let Some(salt) = self.salt
            && let Some(Value::String(text)) = first_text(&mut body)
        {
            text.insert_str(0, &format!("Run {salt}.\n"));
        }
        body
    }

    fn length(&self, turn: &Turn) -> Length {
        let tokens = match self.output_tokens {
            Some(tokens) => tokens.get(),
            None => self.recorded_length(turn).unwrap_or(DEFAULT_OUTPUT_TOKENS),
        };
        if self.natural_ends {
            Length::AtMost(tokens)
        } else {
            Length::Exactly(tokens)
        }
    }

    fn recorded_length(&self, turn: &Turn) -> Option<usize> {
        let mut tokens = turn.output_tokens?;
        if let Prompt::Blocks(_) = turn.prompt {
            tokens = tokens.div_ceil(self.shrink);
        }
        Some(tokens.max(1))
    }
}

fn first_text(body: &mut Value) -> Option<&mut Value> {
    let content = body.pointer_mut("/messages/0/content")?;
    if content.is_array() {
        content.pointer_mut("/0/text")
    } else {
        Some(content)
    }
}
