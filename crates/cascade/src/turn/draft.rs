//! The local model's reply to a chat turn, and how far it can be trusted.

use std::sync::Arc;

use reflexd_chat::{
    ApiError, Choice, Conversation, Event, Finish, PromptError, Reason, Reply, cache_scope,
};
use reflexd_step::{Scope, Token};
use reflexd_wire::decisions::Question;
use serde_json::json;

use super::{stuck, validity};
use crate::Cascade;
use crate::judge::Asked;

const QUESTION: &str = "Is your last reply correct, and the right next step?";

/// Good prose has tokens about this likely, as a geometric mean. A draft is marked down in proportion below it.
const USUAL_TOKEN_PROBABILITY: f64 = 0.5;

#[derive(Default)]
pub(super) struct Draft {
    pub(super) reply: Reply,
    tokens: Vec<Token>,
    logprob: f64,
    /// Its latest tokens repeat themselves.
    pub(super) is_looping: bool,
}

impl Draft {
    /// Takes the log-probabilities, which the client did not ask for. Returns what is left for the client.
    pub(super) fn absorb(&mut self, mut event: Event) -> Option<Event> {
        if let Event::Output { text, tokens, .. } = &mut event {
            for token in tokens.drain(..) {
                self.tokens.push(token.text.token);
                self.logprob += token.score.map_or(0.0, |score| score.logprob.into());
                self.is_looping = stuck::ends_in_a_loop(&self.tokens);
            }
            if text.is_empty() {
                return None;
            }
        }
        self.reply.absorb(event.clone());
        Some(event)
    }

    pub(super) fn len(&self) -> usize {
        self.tokens.len()
    }

    pub(super) fn finish(&self) -> Option<&Finish> {
        self.choice()?.finish.as_ref()
    }

    pub(super) fn choice(&self) -> Option<&Choice> {
        self.reply.choices.first()
    }

    /// What rules it out, whatever the judge would say. This may block.
    pub(super) fn fault(&self, conversation: &Conversation) -> Option<Reason> {
        match self.choice() {
            _ if self.is_looping => Some(Reason::Looping),
            Some(Choice {
                finish: Some(Finish::Length),
                ..
            }) => Some(Reason::Truncated),
            Some(choice) if stuck::repeats_calls(&conversation.messages, &choice.calls) => {
                Some(Reason::Looping)
            }
            Some(choice) if validity::is_valid(conversation, choice) => None,
            _ => Some(Reason::Invalid),
        }
    }

    /// The most probability that its own tokens allow it.
    pub(super) fn ceiling(&self) -> f64 {
        (self.logprob / self.tokens.len().max(1) as f64).exp() / USUAL_TOKEN_PROBABILITY
    }

    /// Asks the judge in a further turn. If it wrote the draft itself, all before that turn is cached. This may block.
    pub(super) fn put_to_the_judge(
        &self,
        cascade: &Cascade,
        conversation: &Conversation,
        scope: &str,
        field: &str,
    ) -> Result<Asked, ApiError> {
        let history = self.history(cascade, conversation, cache_scope(scope));
        let history = history
            .map_err(|error| ApiError::from_prompt(error, field, cascade.judge.model.context()))?;
        cascade
            .judge
            .ask_after(&history, &Question::yes_or_no(QUESTION), scope, field)
    }

    /// The conversation and the draft, in the judge's tokens and without an end token.
    fn history(
        &self,
        cascade: &Cascade,
        conversation: &Conversation,
        scope: Scope,
    ) -> Result<Vec<Token>, PromptError> {
        let judge = &cascade.judge.model;
        let (prompter, context) = (judge.prompter(), judge.context());
        if Arc::ptr_eq(judge, &cascade.drafter) {
            let end = self
                .tokens
                .iter()
                .rposition(|&token| !prompter.visible_bytes(token).is_empty());
            return Ok([
                &prompter.encode_turn(scope, conversation, context)?,
                &self.tokens[..end.map_or(0, |last| last + 1)],
            ]
            .concat());
        }
        let Choice { text, calls, .. } = self.choice().cloned().unwrap_or_default();
        let calls = calls.iter().map(|call| {
            format!(
                r#"{{"name": {}, "arguments": {}}}"#,
                json!(call.name),
                call.arguments
            )
        });
        let lines: Vec<String> = Some(text)
            .filter(|text| !text.is_empty())
            .into_iter()
            .chain(calls)
            .collect();
        let prompt = prompter.encode_turn(
            scope,
            &Conversation {
                thinking: Some(false),
                ..conversation.clone()
            },
            context,
        )?;
        Ok([prompt, prompter.encode_reply(&lines.join("\n"))?].concat())
    }
}
