//! Puts the fragments of an upstream's reply in the order that events promise: one call at a time, each one whole.

use std::collections::HashMap;

use reflexd_chat::{Call, Event, Finish, ReplyText, Usage};
use serde_json::{Map, Value};

use crate::protocol::random_id;

const MAX_CALLS: usize = 1024;

pub(super) struct Assembler {
    pub(super) events: Vec<Event>,
    pub(super) finish: Option<Finish>,
    pub(super) usage: Option<Usage>,
    pub(super) is_over: bool,
    pub(super) generated_bytes: usize,
    original_names: HashMap<String, String>,
    /// Not every upstream takes stop strings, so they are looked for here as well.
    answer: ReplyText,
    calls: Vec<PendingCall>,
    /// The first call that has not ended. Later ones wait for it, as does text.
    current: usize,
    late_text: String,
}

struct PendingCall {
    /// The upstream's index for it.
    slot: Value,
    call: Call,
    /// How much of its arguments has been passed on, once it has started.
    sent: Option<usize>,
}

fn is_object(json: &str) -> bool {
    serde_json::from_str::<Map<String, Value>>(json).is_ok()
}

impl Assembler {
    pub(super) fn new(original_names: HashMap<String, String>, stop: &[String]) -> Self {
        Self {
            events: Vec::new(),
            finish: None,
            usage: None,
            is_over: false,
            generated_bytes: 0,
            original_names,
            answer: ReplyText::new(stop),
            calls: Vec::new(),
            current: 0,
            late_text: String::new(),
        }
    }

    /// Changes whenever the upstream says something.
    pub(super) fn progress(&self) -> (usize, usize, bool) {
        (
            self.generated_bytes,
            self.calls.len(),
            self.finish.is_some(),
        )
    }

    pub(super) fn reasoning(&mut self, text: &str) {
        self.generated_bytes += text.len();
        if !text.is_empty() && self.calls.is_empty() && self.answer.stopped_at().is_none() {
            self.events.push(Event::Reasoning {
                choice: 0,
                text: text.to_owned(),
            });
        }
    }

    pub(super) fn text(&mut self, text: &str) {
        self.generated_bytes += text.len();
        if self.calls.is_empty() {
            self.output(text)
        } else {
            self.late_text += text
        }
    }

    /// Starts a call, unless it is the one that its slot holds already.
    pub(super) fn call(&mut self, slot: &Value, id: &str, name: &str) -> Result<(), String> {
        let known = self.calls.iter().rfind(|known| known.slot == *slot);
        if known.is_some_and(|known| id.is_empty() || name.is_empty() || known.call.id == id) {
            return Ok(());
        } else if name.is_empty() {
            return Err("sent a call without a name".into());
        } else if self.calls.len() == MAX_CALLS {
            return Err(format!("sent over {MAX_CALLS} calls"));
        }
        self.release_held_text();
        let call = Call {
            id: if id.is_empty() {
                random_id("call_")
            } else {
                id.to_owned()
            },
            name: self
                .original_names
                .get(name)
                .map_or(name, String::as_str)
                .to_owned(),
            arguments: String::new(),
        };
        self.calls.push(PendingCall {
            slot: slot.clone(),
            call,
            sent: None,
        });
        self.pass_calls_on(false);
        Ok(())
    }

    pub(super) fn arguments(&mut self, slot: &Value, text: &str) -> Result<(), String> {
        self.generated_bytes += text.len();
        match self.calls.iter().rposition(|known| known.slot == *slot) {
            Some(index) if index >= self.current => self.calls[index].call.arguments += text,
            _ if text.trim().is_empty() => {}
            _ => return Err("sent arguments that belong to no call".into()),
        }
        self.pass_calls_on(false);
        Ok(())
    }

    /// Gives a call's arguments in one piece, unless they came in fragments.
    pub(super) fn whole_arguments(&mut self, slot: &Value, text: &str) -> Result<(), String> {
        let is_blank = self
            .calls
            .iter()
            .rfind(|known| known.slot == *slot)
            .is_some_and(|known| known.call.arguments.is_empty());
        if is_blank {
            self.arguments(slot, text)
        } else {
            Ok(())
        }
    }

    pub(super) fn end(&mut self) -> Result<(), String> {
        let finish = self
            .finish
            .clone()
            .ok_or("ended its reply before it was complete")?;
        // A call without arguments has none, unless it is the one that was cut off.
        let complete = self.calls.len().saturating_sub(finish.is_cut().into());
        for pending in self.calls[..complete]
            .iter_mut()
            .filter(|pending| pending.call.arguments.trim().is_empty())
        {
            pending.call.arguments += "{}";
        }
        self.pass_calls_on(true);
        if self.current < complete && self.answer.stopped_at().is_none() {
            return Err("sent a call whose arguments are not a JSON object".into());
        }
        if self.current == self.calls.len() && !self.late_text.trim().is_empty() {
            let text = std::mem::take(&mut self.late_text);
            self.output(&text);
        }
        self.release_held_text();
        let reason = match (self.answer.stopped_at(), finish) {
            (Some(stop), _) => Finish::StopString(stop.to_owned()),
            (None, Finish::Stop) if !self.calls.is_empty() => Finish::Calls,
            (None, finish) => finish,
        };
        self.events.push(Event::Finished { choice: 0, reason });
        Ok(())
    }

    fn output(&mut self, text: &str) {
        if self.answer.stopped_at().is_none() {
            let text = self.answer.push(text.as_bytes());
            self.emit(text);
        }
    }

    fn release_held_text(&mut self) {
        let text = self.answer.finish();
        self.emit(text);
    }

    fn emit(&mut self, text: String) {
        if !text.is_empty() {
            self.events.push(Event::Output {
                choice: 0,
                text,
                tokens: Vec::new(),
            });
        }
    }

    /// A call ends once another has begun after it, or the reply `is_whole`. A harness may run it then, so one with
    /// broken arguments never ends.
    fn pass_calls_on(&mut self, is_whole: bool) {
        let count = self.calls.len();
        while self.answer.stopped_at().is_none()
            && let Some(PendingCall { call, sent, .. }) = self.calls.get_mut(self.current)
        {
            if sent.is_none() {
                self.events.push(Event::CallStarted {
                    choice: 0,
                    id: call.id.clone(),
                    name: call.name.clone(),
                });
            }
            let fresh = &call.arguments[sent.replace(call.arguments.len()).unwrap_or(0)..];
            if !fresh.is_empty() {
                self.events.push(Event::Arguments {
                    choice: 0,
                    text: fresh.to_owned(),
                });
            }
            if !((is_whole || self.current + 1 < count) && is_object(&call.arguments)) {
                break;
            }
            self.events.push(Event::CallEnded { choice: 0 });
            self.current += 1;
        }
    }
}
