//! Splits a model's output into reasoning, text and calls as it arrives.
//!
//! The parser takes one character at a time, so its result cannot depend on where tokens end. A
//! grammar holds calls to their syntax, so the parser has only to read them, and not to check them.

mod arguments;
mod tag;
#[cfg(test)]
mod tests;

use std::mem::take;
use std::sync::Arc;

use self::arguments::ArgumentReader;
use self::tag::partial_tag_start;
use crate::conversation::{Conversation, Tool};
use crate::reply_format::ReplyFormat;

/// No template puts more white space than this before a tag. Holding back any amount of it would
/// take quadratic time.
const MAX_HELD_SPACE: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delta {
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

/// Where in the answer a call may open.
#[derive(Clone, Copy, PartialEq, Eq)]
enum CallsAllowed {
    Never,
    BeforeAnyText,
    Anywhere,
}

/// The text that is no longer held back.
struct Released {
    text: String,
    /// Whether the whole tag that ends the phase came after the text.
    reached_tag: bool,
}

#[derive(Clone)]
pub struct Parser {
    format: ReplyFormat,
    tools: Arc<[Tool]>,
    calls_allowed: CallsAllowed,
    phase: Phase,
    /// Text that may turn out to be markup, or the white space before markup.
    held: String,
    /// White space after a reasoning tag is part of the markup.
    skips_space: bool,
    deltas: Vec<Delta>,
}

impl Parser {
    /// A parser for which everything is text.
    pub fn plain() -> Self {
        Self::new(ReplyFormat::PLAIN, &Conversation::default(), false)
    }

    pub(crate) fn new(
        format: ReplyFormat,
        conversation: &Conversation,
        prompt_opens_reasoning: bool,
    ) -> Self {
        let tools: Arc<[Tool]> = conversation.callable().cloned().collect();
        let call_is_whole_turn = format.calls.markup().between.is_none();
        let calls_allowed = if tools.is_empty() {
            CallsAllowed::Never
        } else if conversation.answer_schema.is_some() || call_is_whole_turn {
            // Inside a JSON answer, a call's opening tag is only part of a string.
            CallsAllowed::BeforeAnyText
        } else {
            CallsAllowed::Anywhere
        };
        let phase = match format.reasoning {
            Some(_) if prompt_opens_reasoning => Phase::Reasoning,
            Some(_) if conversation.prefill.is_empty() => Phase::Start,
            _ => Phase::Answer,
        };
        Self {
            format,
            tools,
            calls_allowed,
            phase,
            held: String::new(),
            skips_space: prompt_opens_reasoning,
            deltas: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.phase, Phase::Reasoning)
    }

    pub fn push(&mut self, text: &str) -> Vec<Delta> {
        for character in text.chars() {
            self.accept(character);
        }
        take(&mut self.deltas)
    }

    /// Returns what was held back. If the reply `was_cut`, half of a tag is dropped and not shown.
    pub fn finish(&mut self, was_cut: bool) -> Vec<Delta> {
        let held = take(&mut self.held);
        let is_half_a_tag = was_cut && held.trim().len() > 1;
        if !is_half_a_tag {
            match self.phase {
                Phase::Start | Phase::Answer => self.emit(Delta::Text(held)),
                Phase::Reasoning => self.emit(Delta::Reasoning(held)),
                Phase::CallHeader | Phase::Arguments(_) | Phase::BetweenCalls => {}
            }
        }
        take(&mut self.deltas)
    }

    pub(crate) fn phase(&self) -> &Phase {
        &self.phase
    }

    /// If the tag that would end this phase has begun, gives the part of it that is still missing.
    pub(crate) fn rest_of_tag(&self) -> Option<&'static str> {
        let begun = self.held.trim_start();
        if begun.is_empty() {
            return None;
        }
        self.phase_ending_tag()?.strip_prefix(begun)
    }

    fn phase_ending_tag(&self) -> Option<&'static str> {
        let may_call = self.calls_allowed != CallsAllowed::Never;
        match self.phase {
            Phase::Reasoning => self.format.reasoning.map(|markup| markup.close),
            Phase::Start | Phase::Answer | Phase::BetweenCalls if may_call => {
                Some(self.format.calls.markup().open)
            }
            _ => None,
        }
    }

    fn accept(&mut self, character: char) {
        if self.skips_space && character.is_whitespace() {
            return;
        }
        self.skips_space = false;
        self.held.push(character);

        match &mut self.phase {
            Phase::Start => self.read_start(),
            Phase::Reasoning => self.read_reasoning(),
            Phase::Answer => self.read_answer(),
            Phase::CallHeader => self.read_call_header(),
            Phase::Arguments(reader) => {
                let mut json = String::new();
                let has_ended = reader.push(&mut self.held, &mut json);
                self.emit(Delta::Arguments(json));
                if has_ended {
                    self.emit(Delta::CallEnd);
                    self.phase = Phase::BetweenCalls;
                }
            }
            Phase::BetweenCalls => {
                // Whatever stands between two calls is markup, so it is dropped.
                if self.release().reached_tag {
                    self.phase = Phase::CallHeader;
                }
            }
        }
    }

    fn read_start(&mut self) {
        let open = self.format.reasoning.map_or("", |markup| markup.open);
        let begun = self.held.trim_start();
        if begun == open {
            self.phase = Phase::Reasoning;
            self.skips_space = true;
            self.held.clear();
        } else if !open.starts_with(begun) || self.held.len() > MAX_HELD_SPACE {
            // There is no reasoning, so what was held is read again as the answer.
            self.phase = Phase::Answer;
            for character in take(&mut self.held).chars() {
                self.accept(character);
            }
        }
    }

    fn read_reasoning(&mut self) {
        let Released { text, reached_tag } = self.release();
        self.emit(Delta::Reasoning(text));
        if reached_tag {
            self.phase = Phase::Answer;
            self.skips_space = true;
        }
    }

    fn read_answer(&mut self) {
        let Released {
            mut text,
            reached_tag,
        } = self.release();
        if self.calls_allowed == CallsAllowed::BeforeAnyText && !text.is_empty() {
            self.calls_allowed = CallsAllowed::Never;
            text.push_str(&take(&mut self.held));
        }
        self.emit(Delta::Text(text));
        if reached_tag {
            self.phase = Phase::CallHeader;
        }
    }

    fn read_call_header(&mut self) {
        let markup = self.format.calls.markup();
        let Some(rest) = self.held.strip_prefix(markup.before_name) else {
            return;
        };
        let Some(name) = rest.strip_suffix(markup.after_name) else {
            return;
        };

        let tool = self.tools.iter().find(|tool| tool.name == name);
        let reader = ArgumentReader::new(self.format.calls, tool.map(|tool| &tool.parameters));
        self.emit(Delta::Call(name.to_owned()));
        self.emit(Delta::Arguments(reader.opening().to_owned()));
        self.phase = Phase::Arguments(reader);
        self.held.clear();
    }

    /// Takes the held text that can no longer be part of the tag that ends this phase, or of the
    /// white space before that tag.
    fn release(&mut self) -> Released {
        let Some(tag) = self.phase_ending_tag() else {
            return Released {
                text: take(&mut self.held),
                reached_tag: false,
            };
        };
        if let Some(before_tag) = self.held.strip_suffix(tag) {
            let text = before_tag.trim_end().to_owned();
            self.held.clear();
            return Released {
                text,
                reached_tag: true,
            };
        }

        let before_tag = &self.held[..partial_tag_start(&self.held, tag)];
        let space_start = before_tag.trim_end().len();
        let earliest_held = before_tag.len().saturating_sub(MAX_HELD_SPACE);
        let end = space_start.max(before_tag.floor_char_boundary(earliest_held));
        Released {
            text: self.held.drain(..end).collect(),
            reached_tag: false,
        }
    }

    fn emit(&mut self, delta: Delta) {
        append_delta(&mut self.deltas, delta);
    }
}

/// Drops an empty delta, and joins a delta to the one before it if they are of one kind.
fn append_delta(deltas: &mut Vec<Delta>, delta: Delta) {
    if let Delta::Reasoning(text) | Delta::Text(text) | Delta::Arguments(text) = &delta
        && text.is_empty()
    {
        return;
    }
    match (deltas.last_mut(), delta) {
        (Some(Delta::Reasoning(last)), Delta::Reasoning(text))
        | (Some(Delta::Text(last)), Delta::Text(text))
        | (Some(Delta::Arguments(last)), Delta::Arguments(text)) => last.push_str(&text),
        (_, delta) => deltas.push(delta),
    }
}
