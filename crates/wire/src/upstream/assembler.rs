//! Puts the fragments of an upstream's reply in the order that events promise: one call at a time,
//! and each one whole. An upstream may interleave its calls, and send text between them.

use std::collections::HashMap;

use reflexd_chat::passback::PassbackItem;
use reflexd_chat::{Event, FinishReason, IncrementalDetokenizer, ToolCall, Usage};
use serde_json::{Map, Value};

use super::collector::Collector;
use crate::id::random_id;

const MAX_CALLS: usize = 1024;

pub(super) struct Assembler {
    pub(super) events: Vec<Event>,
    pub(super) finish: Option<FinishReason>,
    /// Why the upstream says that its reply is of no use. That fails it only at its end, since the
    /// counts of what it cost may still follow.
    defect: Option<&'static str>,
    pub(super) usage: Option<Usage>,
    pub(super) reported_usd: Option<f64>,
    pub(super) passback: Collector,
    /// Whether the upstream has said that nothing more will come.
    pub(super) is_over: bool,
    pub(super) generated_bytes: usize,
    /// The client's name for each tool, under the name that the upstream was given.
    original_names: HashMap<String, String>,
    /// Not every upstream takes stop strings, so this looks for them as well.
    answer: IncrementalDetokenizer,
    calls: Vec<PendingCall>,
    /// The number of calls that have ended. The next is being emitted, and the rest wait for it.
    ended_calls: usize,
    /// Text that came after the first call began, which waits until all calls have ended.
    late_text: String,
    has_refused: bool,
}

struct PendingCall {
    /// The index by which the upstream refers to the call.
    index: Value,
    call: ToolCall,
    /// How much of its arguments has been emitted. It is `None` until the call's start has been.
    emitted_bytes: Option<usize>,
}

/// Changes whenever the upstream says something.
#[derive(PartialEq, Eq)]
pub(super) struct Progress {
    generated_bytes: usize,
    calls: usize,
    has_finished: bool,
}

impl Assembler {
    pub(super) fn new(
        original_names: HashMap<String, String>,
        stop: &[String],
        origin: &str,
    ) -> Self {
        Self {
            events: Vec::new(),
            finish: None,
            defect: None,
            usage: None,
            reported_usd: None,
            passback: Collector::new(origin),
            is_over: false,
            generated_bytes: 0,
            original_names,
            answer: IncrementalDetokenizer::new(stop),
            calls: Vec::new(),
            ended_calls: 0,
            late_text: String::new(),
            has_refused: false,
        }
    }

    pub(super) fn progress(&self) -> Progress {
        Progress {
            generated_bytes: self.generated_bytes,
            calls: self.calls.len(),
            has_finished: self.finish.is_some(),
        }
    }

    pub(super) fn push_reasoning(&mut self, text: &str) {
        self.generated_bytes += text.len();
        if !text.is_empty() && self.calls.is_empty() && !self.has_stopped() {
            self.events.push(Event::Reasoning {
                choice: 0,
                text: text.to_owned(),
            });
        }
    }

    /// Emits what has been collected to be passed back. Call this once all of that is complete.
    pub(super) fn emit_passback(&mut self) {
        self.passback.drop_unsigned_thinking();
        if let Some(passback) = self.passback.take_new() {
            self.events.push(Event::Passback {
                choice: 0,
                passback,
            });
        }
    }

    pub(super) fn push_text(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.emit_passback();
        self.passback.push(PassbackItem::TextPlace);
        self.generated_bytes += text.len();
        if self.calls.is_empty() {
            self.extend_answer(text);
        } else {
            self.late_text += text;
        }
    }

    /// A refusal is no answer, so it is neither cut at a stop string nor held to a schema.
    pub(super) fn push_refusal(&mut self, text: &str) {
        self.generated_bytes += text.len();
        if !text.is_empty() && self.calls.is_empty() && !self.has_stopped() {
            self.has_refused = true;
            self.events.push(Event::Refusal {
                choice: 0,
                text: text.to_owned(),
            });
        }
    }

    /// Starts a call, unless this only repeats or continues the one that has the index already.
    pub(super) fn start_call(&mut self, index: &Value, id: &str, name: &str) -> Result<(), String> {
        if self.position_for(index, id, name) < self.calls.len() {
            return Ok(());
        }
        if name.is_empty() {
            return Err("sent a call without a name".into());
        }
        if self.calls.len() == MAX_CALLS {
            return Err(format!("sent over {MAX_CALLS} calls"));
        }
        self.flush_answer();
        self.emit_passback();
        self.passback.push(PassbackItem::CallPlace);

        let id = match id {
            "" => random_id("call_"),
            id => id.to_owned(),
        };
        let name = match self.original_names.get(name) {
            Some(original) => original.clone(),
            None => name.to_owned(),
        };
        self.calls.push(PendingCall {
            index: index.clone(),
            call: ToolCall {
                id,
                name,
                arguments: String::new(),
            },
            emitted_bytes: None,
        });
        self.emit_calls_so_far();
        Ok(())
    }

    /// The position of the call that a fragment belongs to, which is at the end if it starts one.
    pub(super) fn position_for(&self, index: &Value, id: &str, name: &str) -> usize {
        let is_continued =
            |&at: &usize| id.is_empty() || name.is_empty() || self.calls[at].call.id == id;
        let position = self.position_of(index).filter(is_continued);
        position.unwrap_or(self.calls.len())
    }

    pub(super) fn has_whole_arguments(&self, index: &Value) -> bool {
        self.position_of(index)
            .is_some_and(|position| is_json_object(&self.calls[position].call.arguments))
    }

    pub(super) fn push_arguments(&mut self, index: &Value, text: &str) -> Result<(), String> {
        self.generated_bytes += text.len();
        if let Some(position) = self.position_of(index)
            && position >= self.ended_calls
        {
            self.calls[position].call.arguments += text;
        } else if !text.trim().is_empty() {
            return Err("sent arguments that belong to no call".into());
        }
        self.emit_calls_so_far();
        Ok(())
    }

    /// Gives a call its arguments in one piece, unless they have come in fragments.
    pub(super) fn set_arguments(&mut self, index: &Value, text: &str) -> Result<(), String> {
        if let Some(position) = self.position_of(index)
            && self.calls[position].call.arguments.is_empty()
        {
            self.push_arguments(index, text)?;
        }
        Ok(())
    }

    pub(super) fn discard(&mut self, defect: &'static str) {
        self.finish = Some(FinishReason::Stop);
        self.defect = Some(defect);
    }

    /// Emits all that was held back, and then `Finished`.
    pub(super) fn end(&mut self) -> Result<(), String> {
        if let Some(defect) = self.defect {
            return Err(defect.into());
        }
        let Some(finish) = self.finish.clone() else {
            return Err("ended its reply before it was complete".into());
        };

        // Blank arguments mean an empty object, except in a last call that was cut off.
        let mut complete_calls = self.calls.len();
        if finish.is_cut() {
            complete_calls = complete_calls.saturating_sub(1);
        }
        for pending in &mut self.calls[..complete_calls] {
            if pending.call.arguments.trim().is_empty() {
                pending.call.arguments += "{}";
            }
        }
        self.emit_calls(self.calls.len());
        if self.ended_calls < complete_calls && !self.has_stopped() {
            return Err("sent a call whose arguments are not a JSON object".into());
        }

        if self.ended_calls == self.calls.len() && !self.late_text.trim().is_empty() {
            let text = std::mem::take(&mut self.late_text);
            self.extend_answer(&text);
        }
        self.flush_answer();
        self.emit_passback();

        let reason = match self.answer.stopped_at() {
            Some(stop) => FinishReason::StopString(stop.to_owned()),
            None if finish == FinishReason::Stop && !self.calls.is_empty() => FinishReason::Calls,
            None if finish == FinishReason::Stop && self.has_refused => FinishReason::Refused,
            None => finish,
        };
        self.events.push(Event::Finished { choice: 0, reason });
        Ok(())
    }

    /// Whether the answer has come to a stop string, after which nothing more is emitted.
    fn has_stopped(&self) -> bool {
        self.answer.stopped_at().is_some()
    }

    /// An upstream may use an index again, and then it means the latest call.
    fn position_of(&self, index: &Value) -> Option<usize> {
        self.calls.iter().rposition(|call| call.index == *index)
    }

    fn extend_answer(&mut self, text: &str) {
        if !self.has_stopped() {
            let released = self.answer.push(text.as_bytes());
            self.emit_text(released);
        }
    }

    /// Emits the text that was held back because it could have been the start of a stop string.
    fn flush_answer(&mut self) {
        let released = self.answer.finish();
        self.emit_text(released);
    }

    fn emit_text(&mut self, text: String) {
        if !text.is_empty() {
            self.events.push(Event::Output {
                choice: 0,
                text,
                tokens: Vec::new(),
            });
        }
    }

    /// While the reply goes on, its last call may still grow, and so cannot end.
    fn emit_calls_so_far(&mut self) {
        self.emit_calls(self.calls.len().saturating_sub(1));
    }

    /// Emits what is new in the calls, in order, and ends at most the first `endable` of them.
    ///
    /// A harness may run a call as soon as it ends, so one with broken arguments never does.
    fn emit_calls(&mut self, endable: usize) {
        if self.has_stopped() {
            return;
        }
        while let Some(pending) = self.calls.get_mut(self.ended_calls) {
            pending.emit_progress(&mut self.events);
            if self.ended_calls >= endable || !is_json_object(&pending.call.arguments) {
                break;
            }
            self.events.push(Event::CallEnded { choice: 0 });
            self.ended_calls += 1;
        }
    }
}

impl PendingCall {
    fn emit_progress(&mut self, events: &mut Vec<Event>) {
        if self.emitted_bytes.is_none() {
            events.push(Event::CallStarted {
                choice: 0,
                id: self.call.id.clone(),
                name: self.call.name.clone(),
            });
        }

        let new_text = &self.call.arguments[self.emitted_bytes.unwrap_or(0)..];
        if !new_text.is_empty() {
            events.push(Event::Arguments {
                choice: 0,
                text: new_text.to_owned(),
            });
        }
        self.emitted_bytes = Some(self.call.arguments.len());
    }
}

fn is_json_object(text: &str) -> bool {
    serde_json::from_str::<Map<String, Value>>(text).is_ok()
}
