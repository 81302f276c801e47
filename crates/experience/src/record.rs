//! All that one step sent and got, and its form as bytes.

use reflexd_chat::{Choice, Conversation, FinishReason, Generation, Message, Role, Weights};
use reflexd_step::Token;
use serde::{Deserialize, Serialize};

use crate::format::{damaged, unstorable};

/// This stands between the parts of a record. No JSON has it.
const SEPARATOR: char = '\0';

pub(crate) struct Record {
    pub(crate) body: String,
    pub(crate) reply: String,
    /// The chat as the model got it, whichever protocol it came in.
    pub(crate) conversation: Option<Conversation>,
    pub(crate) outputs: Outputs,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Outputs {
    /// The token ids of each prompt, which its choices and drafts share.
    pub(crate) prompts: Vec<Vec<u32>>,
    pub(crate) choices: Vec<Output>,
    /// The local drafts that the client did not get.
    pub(crate) drafts: Vec<Output>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Output {
    pub(crate) message: Message,
    pub(crate) ending: Ending,
    /// Only what the local model has written has one.
    pub(crate) sample: Option<Sample>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Ending {
    Complete,
    Cut,
    Refused,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) weights: Weights,
    /// Its place in `Outputs::prompts`.
    pub(crate) prompt: usize,
    pub(crate) token_ids: Vec<u32>,
    pub(crate) logprobs: Vec<f32>,
}

impl Record {
    /// The parts are not nested in one JSON text. That way a text has the same bytes in each, and
    /// no part gets deeper than its parser allows.
    pub(crate) fn to_bytes(&self) -> rusqlite::Result<Vec<u8>> {
        let mut text = serde_json::to_string(&self.conversation).map_err(unstorable)?;
        let outputs = serde_json::to_string(&self.outputs).map_err(unstorable)?;
        for part in [&outputs, &self.reply, &self.body] {
            text.push(SEPARATOR);
            text.push_str(part);
        }
        Ok(text.into_bytes())
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> rusqlite::Result<Self> {
        let text = str::from_utf8(bytes).map_err(damaged)?;
        let parts: Vec<&str> = text.splitn(4, SEPARATOR).collect();
        let [conversation, outputs, reply, body] = parts[..] else {
            return Err(damaged("a record lacks a part"));
        };
        Ok(Self {
            body: body.to_owned(),
            reply: reply.to_owned(),
            conversation: serde_json::from_str(conversation).map_err(damaged)?,
            outputs: serde_json::from_str(outputs).map_err(damaged)?,
        })
    }
}

impl Outputs {
    /// `prefill` is the start of each message, which the client wrote.
    pub(crate) fn new(choices: Vec<Choice>, drafts: Vec<Choice>, prefill: &str) -> Self {
        let mut outputs = Self::default();
        for choice in choices {
            let output = outputs.convert(choice, prefill);
            outputs.choices.push(output);
        }
        for draft in drafts {
            let output = outputs.convert(draft, prefill);
            outputs.drafts.push(output);
        }
        outputs
    }

    fn convert(&mut self, choice: Choice, prefill: &str) -> Output {
        let ending = match choice.finish {
            _ if !choice.refusal.is_empty() => Ending::Refused,
            Some(FinishReason::Refused | FinishReason::Filtered) => Ending::Refused,
            Some(FinishReason::Length) | None => Ending::Cut,
            Some(FinishReason::Stop | FinishReason::StopString(_) | FinishReason::Calls) => {
                Ending::Complete
            }
        };
        let text = [prefill, &choice.text, &choice.refusal].concat();
        Output {
            message: Message {
                reasoning: choice.reasoning,
                calls: choice.calls,
                ..Message::new(Role::Assistant, text)
            },
            ending,
            sample: choice.generation.map(|generation| self.sample(generation)),
        }
    }

    fn sample(&mut self, generation: Generation) -> Sample {
        // The choices of one prompt come in a row.
        let prompt = ids(&generation.prompt);
        if self.prompts.last() != Some(&prompt) {
            self.prompts.push(prompt);
        }
        // JSON has no infinity.
        let finite = |logprob: f32| logprob.max(f32::MIN);
        Sample {
            weights: generation.weights,
            prompt: self.prompts.len() - 1,
            token_ids: ids(&generation.tokens),
            logprobs: generation.logprobs.into_iter().map(finite).collect(),
        }
    }
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}
