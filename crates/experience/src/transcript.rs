//! Reads a run as one conversation, and a step in full.

use std::collections::HashSet;

use reflexd_chat::{Conversation, Message, Role, ToolCall};
use reflexd_database::StoreError;
use serde_json::{Value, json};

use crate::briefing::Briefing;
use crate::playbook::RunPlaybook;
use crate::reader::{RunReader, RunSummary, StepSummary};
use crate::record::{Ending, Output, Record};
use crate::selection::Selection;

/// A step that is no chat shows this much of its body and its reply.
const EXCERPT_BYTES: usize = 4096;

/// The parts of a run that only its own key may read.
pub struct RunText {
    pub transcript: Conversation,
    pub briefing: Option<Briefing>,
    /// The runs whose briefings have drawn on this one.
    pub recalled_by: Vec<String>,
    pub playbook: Option<RunPlaybook>,
}

/// A chat turn as the model got it, with its first reply.
pub struct Turn {
    pub conversation: Conversation,
    pub reply: Message,
    /// The reply was neither cut off nor refused.
    pub is_complete: bool,
    /// The local draft that the reply has replaced.
    pub draft: Option<Message>,
}

impl RunReader {
    pub fn text(&self, run: &RunSummary, steps: &[StepSummary]) -> Result<RunText, StoreError> {
        let briefing = Briefing::load(&self.connection, run.number);
        let playbook = RunPlaybook::load(&self.connection, run.number);
        let query = "SELECT name FROM sources CROSS JOIN runs ON id = briefing
            WHERE run = ? ORDER BY id";
        Ok(RunText {
            transcript: self.transcript(steps)?,
            briefing: briefing.map_err(|error| self.error(error))?,
            recalled_by: self.query_all(query, [run.number], |row| row.get(0))?,
            playbook: playbook.map_err(|error| self.error(error))?,
        })
    }

    /// Returns `None` for a step that is no chat turn, or has no reply.
    pub fn turn(&self, step: &StepSummary) -> Result<Option<Turn>, StoreError> {
        let turn = |record: Record| {
            let reply = record.outputs.choices.into_iter().next()?;
            let draft = record.outputs.drafts.into_iter().next();
            Some(Turn {
                conversation: record.conversation?,
                reply: reply.message,
                is_complete: reply.ending == Ending::Complete,
                draft: draft.map(|output| output.message),
            })
        };
        Ok(self.record(step)?.and_then(turn))
    }

    /// Each step adds what is new in its prompt, and the reply that its client went by. So the
    /// transcript also has what a compaction has dropped. The tools are the last that were offered.
    pub(crate) fn transcript(&self, steps: &[StepSummary]) -> Result<Conversation, StoreError> {
        let selection = Selection::new(steps);
        let mut transcript = Conversation::default();
        let mut seen = HashSet::new();
        let mut last_prompt = None;
        for step in steps {
            let Some(record) = self.record(step)? else {
                continue;
            };
            let Some(conversation) = &record.conversation else {
                let parts = [(Role::User, &record.body), (Role::Assistant, &record.reply)];
                transcript.messages.extend(parts.map(excerpt));
                continue;
            };

            let replies = selection.taken(step, &record);
            if step.superseded && replies.is_empty() {
                continue;
            }
            if step.links.prompt != last_prompt {
                let inputs = new_inputs(conversation, step, &mut seen);
                transcript.messages.extend(inputs);
            }
            for output in replies {
                seen.insert(identity(&output.message));
                transcript.messages.push(output.message.clone());
            }
            last_prompt = step.links.prompt;
            if !conversation.tools.is_empty() {
                transcript.tools.clone_from(&conversation.tools);
            }
        }
        Ok(transcript)
    }

    /// All that is stored of a step, as JSON. It is `None` while the step is unfinished.
    pub fn step_in_full(&self, step: &StepSummary) -> Result<Option<Value>, StoreError> {
        let Some(record) = self.record(step)? else {
            return Ok(None);
        };
        let describe = |outputs: &[Output]| -> Value {
            let bodies = outputs.iter().map(|output| output_body(output, &record));
            bodies.collect()
        };
        let mut body = json!(step);
        body["body"] = parsed(&record.body);
        body["reply"] = parsed(&record.reply);
        body["choices"] = describe(&record.outputs.choices);
        body["rejected_drafts"] = describe(&record.outputs.drafts);
        Ok(Some(body))
    }
}

fn excerpt((role, text): (Role, &String)) -> Message {
    Message::new(role, &text[..text.floor_char_boundary(EXCERPT_BYTES)])
}

/// What follows the assistant's last turn is new. If the step carries on no other, so is any
/// earlier message that the run has not had yet.
fn new_inputs(
    conversation: &Conversation,
    step: &StepSummary,
    seen: &mut HashSet<blake3::Hash>,
) -> Vec<Message> {
    let messages = &conversation.messages;
    let last_turn = messages
        .iter()
        .rposition(|each| each.role == Role::Assistant);
    let mut inputs = Vec::new();
    for (position, message) in messages.iter().enumerate() {
        let is_latest = last_turn.is_none_or(|turn| position > turn);
        if !is_latest && step.links.parent.is_some() {
            continue;
        }
        let is_unseen = seen.insert(identity(message));
        if is_unseen || is_latest && message.role != Role::System {
            inputs.push(message.clone());
        }
    }
    inputs
}

fn identity(message: &Message) -> blake3::Hash {
    let call_ids: Vec<&str> = message.calls.iter().map(|call| &*call.id).collect();
    let parts = json!([
        message.role.name(),
        message.without_billing_header(),
        call_ids
    ]);
    blake3::hash(parts.to_string().as_bytes())
}

/// JSON that was stored as text becomes a nested value, if it can.
pub(crate) fn parsed(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

fn output_body(output: &Output, record: &Record) -> Value {
    let mut body = json!({"message": message_body(&output.message), "ending": output.ending});
    if let Some(sample) = &output.sample {
        body["weights"] = json!(sample.weights);
        body["prompt_token_ids"] = json!(record.outputs.prompts.get(sample.prompt));
        body["token_ids"] = json!(sample.token_ids);
        body["logprobs"] = json!(sample.logprobs);
    }
    body
}

/// A message as a chat template of `transformers` takes it. Templates test whether a member is
/// present, so empty ones are left out. An attachment becomes the note that a local model gets.
pub fn message_body(message: &Message) -> Value {
    let mut message = message.clone();
    message.replace_attachments(|_| false);
    let mut body =
        json!({"role": message.role.name(), "content": message.without_billing_header()});
    if !message.reasoning.is_empty() {
        body["reasoning_content"] = message.reasoning.into();
    }
    if !message.calls.is_empty() {
        body["tool_calls"] = message.calls.iter().map(call_body).collect();
    }
    if let Some(id) = message.tool_call_id {
        body["tool_call_id"] = id.into();
    }
    body
}

/// Templates go through the members of a call's arguments, so those must be an object.
fn call_body(call: &ToolCall) -> Value {
    let arguments = match parsed(&call.arguments) {
        object @ Value::Object(_) => object,
        _ if call.arguments.trim().is_empty() => json!({}),
        _ => json!({"arguments": call.arguments}),
    };
    let function = json!({"name": call.name, "arguments": arguments});
    json!({"id": call.id, "type": "function", "function": function})
}
