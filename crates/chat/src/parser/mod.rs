//! Splits a model's output into reasoning, text and calls as it arrives.
//!
//! It takes one character at a time, so its result cannot depend on where tokens end. A grammar holds calls to their
//! syntax, so this has only to read them, and not to check them.

mod arguments;
#[cfg(test)]
mod tests;

use std::mem::take;
use std::sync::Arc;

use self::arguments::ArgumentReader;
use crate::dialect::Dialect;
use crate::{Conversation, Tool};

/// No template puts more white space before a tag. Holding all of it would take quadratic time.
const MAX_HELD_SPACE: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// A call to the tool of this name begins.
    Call(String),
    /// More of the current call's arguments, as JSON.
    Arguments(String),
    CallEnd,
}

#[derive(Clone)]
pub(crate) enum Phase {
    /// Reasoning may still open.
    Start,
    Reasoning,
    Answer,
    CallHeader,
    Arguments(ArgumentReader),
    BetweenCalls,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Calls {
    Never,
    BeforeAnyText,
    Anywhere,
}

#[derive(Clone)]
pub struct Parser {
    dialect: Dialect,
    tools: Arc<[Tool]>,
    calls: Calls,
    pub(crate) phase: Phase,
    /// What may turn out to be markup, or the white space before it.
    held: String,
    /// White space after a reasoning tag is part of the markup.
    skips_space: bool,
    pieces: Vec<Piece>,
}

impl Parser {
    /// One for which everything is text.
    pub fn plain() -> Self {
        Self::new(Dialect::PLAIN, &Conversation::default(), false)
    }

    pub(crate) fn new(
        dialect: Dialect,
        conversation: &Conversation,
        prompt_opens_reasoning: bool,
    ) -> Self {
        let tools: Arc<[Tool]> = conversation.callable().cloned().collect();
        let calls = if tools.is_empty() {
            Calls::Never
        } else if conversation.answer_schema.is_some() || dialect.calls.markup().between.is_none() {
            // Inside a JSON answer the opening is only part of a string.
            Calls::BeforeAnyText
        } else {
            Calls::Anywhere
        };
        let phase = match dialect.reasoning {
            Some(_) if prompt_opens_reasoning => Phase::Reasoning,
            Some(_) if conversation.prefill.is_empty() => Phase::Start,
            _ => Phase::Answer,
        };
        Self {
            dialect,
            tools,
            calls,
            phase,
            held: String::new(),
            skips_space: prompt_opens_reasoning,
            pieces: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.phase, Phase::Reasoning)
    }

    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        text.chars().for_each(|character| self.accept(character));
        take(&mut self.pieces)
    }

    /// Returns what was held back. If the reply `was_cut`, half of a tag is dropped rather than shown.
    pub fn finish(&mut self, was_cut: bool) -> Vec<Piece> {
        let held = take(&mut self.held);
        match self.phase {
            _ if was_cut && held.trim().len() > 1 => {}
            Phase::Start | Phase::Answer => self.emit(Piece::Text(held)),
            Phase::Reasoning => self.emit(Piece::Reasoning(held)),
            Phase::CallHeader | Phase::Arguments(_) | Phase::BetweenCalls => {}
        }
        take(&mut self.pieces)
    }

    /// What is missing of the tag that would end this phase, once it has begun.
    pub(crate) fn rest_of_tag(&self) -> Option<&'static str> {
        let (tag, begun) = (self.closing_tag()?, self.held.trim_start());
        tag.strip_prefix(begun).filter(|_| !begun.is_empty())
    }

    fn closing_tag(&self) -> Option<&'static str> {
        match self.phase {
            Phase::Reasoning => self.dialect.reasoning.map(|markup| markup.close),
            Phase::Start | Phase::Answer | Phase::BetweenCalls if self.calls != Calls::Never => {
                Some(self.dialect.calls.markup().open)
            }
            _ => None,
        }
    }

    fn accept(&mut self, character: char) {
        self.skips_space &= character.is_whitespace();
        if self.skips_space {
            return;
        }
        self.held.push(character);
        match &mut self.phase {
            Phase::Start => self.look_for_reasoning(),
            Phase::Reasoning => {
                let (reasoning, is_over) = self.release();
                self.emit(Piece::Reasoning(reasoning));
                if is_over {
                    (self.phase, self.skips_space) = (Phase::Answer, true);
                }
            }
            Phase::Answer => self.answer(),
            Phase::CallHeader => self.look_for_name(),
            Phase::Arguments(reader) => {
                let mut json = String::new();
                let is_over = reader.push(&mut self.held, &mut json);
                self.emit(Piece::Arguments(json));
                if is_over {
                    self.emit(Piece::CallEnd);
                    self.phase = Phase::BetweenCalls;
                }
            }
            Phase::BetweenCalls => {
                if self.release().1 {
                    self.phase = Phase::CallHeader;
                }
            }
        }
    }

    fn look_for_reasoning(&mut self) {
        let (open, begun) = (
            self.dialect.reasoning.map_or("", |markup| markup.open),
            self.held.trim_start(),
        );
        if begun == open {
            (self.phase, self.skips_space, self.held) = (Phase::Reasoning, true, String::new());
        } else if !open.starts_with(begun) || self.held.len() > MAX_HELD_SPACE {
            self.phase = Phase::Answer;
            take(&mut self.held)
                .chars()
                .for_each(|character| self.accept(character));
        }
    }

    fn answer(&mut self) {
        let (mut text, opens_call) = self.release();
        if self.calls == Calls::BeforeAnyText && !text.is_empty() {
            self.calls = Calls::Never;
            text += &take(&mut self.held);
        }
        self.emit(Piece::Text(text));
        if opens_call {
            self.phase = Phase::CallHeader;
        }
    }

    fn look_for_name(&mut self) {
        let markup = self.dialect.calls.markup();
        let name = self
            .held
            .strip_prefix(markup.before_name)
            .and_then(|rest| rest.strip_suffix(markup.after_name));
        if let Some(name) = name.map(str::to_owned) {
            let parameters = self
                .tools
                .iter()
                .find(|tool| tool.name == name)
                .map(|tool| &tool.parameters);
            let (reader, opening) = ArgumentReader::new(self.dialect.calls, parameters);
            (self.phase, self.held) = (Phase::Arguments(reader), String::new());
            self.emit(Piece::Call(name));
            self.emit(Piece::Arguments(opening.to_owned()));
        }
    }

    /// Takes what can no longer be part of the closing tag, or of the white space before it. Says if the tag is whole.
    fn release(&mut self) -> (String, bool) {
        let Some(tag) = self.closing_tag() else {
            return (take(&mut self.held), false);
        };
        if let Some(before) = self.held.strip_suffix(tag) {
            let text = before.trim_end().to_owned();
            self.held.clear();
            return (text, true);
        }
        let before = &self.held[..tag_start(&self.held, tag)];
        let end = before
            .trim_end()
            .len()
            .max(before.floor_char_boundary(before.len().saturating_sub(MAX_HELD_SPACE)));
        (self.held.drain(..end).collect(), false)
    }

    fn emit(&mut self, piece: Piece) {
        match (self.pieces.last_mut(), piece) {
            (_, Piece::Reasoning(text) | Piece::Text(text) | Piece::Arguments(text))
                if text.is_empty() => {}
            (Some(Piece::Reasoning(last)), Piece::Reasoning(text))
            | (Some(Piece::Text(last)), Piece::Text(text))
            | (Some(Piece::Arguments(last)), Piece::Arguments(text)) => *last += &text,
            (_, piece) => self.pieces.push(piece),
        }
    }
}

/// Where the longest ending of `text` that `tag` starts with begins. Tags are ASCII.
fn tag_start(text: &str, tag: &str) -> usize {
    text.len()
        - (0..=tag.len())
            .rev()
            .find(|&len| text.ends_with(&tag[..len]))
            .unwrap_or(0)
}
