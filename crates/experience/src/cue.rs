//! What a run is found by: the user's request in its first turn. The system text and the tools are
//! left out, since all runs of a harness share them.

use std::collections::HashMap;

use reflexd_chat::{Conversation, Message, Role};
use rusqlite::{Connection, params};

use crate::excerpt::shortened;

const MAX_BYTES: usize = 2048;

/// A playbook's instructions stand between these.
pub(crate) const FRAME: (&str, &str) = ("<playbook>", "</playbook>");

/// Claude Code opens the user's message with pages of these, which are the same for every task.
const REMINDER: (&str, &str) = ("<system-reminder>", "</system-reminder>");

#[derive(Clone)]
pub(crate) struct Cue {
    pub(crate) text: String,
    /// Later turns find the message by this.
    pub(crate) anchor: i64,
    pub(crate) has_tools: bool,
    /// Its history has no reply yet.
    pub(crate) is_opening: bool,
}

impl Cue {
    /// The user's last message is the request. Those before it are a harness's context or examples.
    pub(crate) fn of(conversation: &Conversation) -> Option<Self> {
        let position = conversation.input_positions().pop()?;
        let text = request_in(&conversation.messages[position].text);
        let (_, anchor) = anchors(&conversation.messages[..=position]).last()?;
        (!text.is_empty()).then_some(Self {
            text,
            anchor,
            has_tools: !conversation.tools.is_empty(),
            is_opening: is_opening(conversation),
        })
    }

    /// A run keeps its first cue.
    pub(crate) fn store(&self, connection: &Connection, run: i64) -> rusqlite::Result<()> {
        let mut insert =
            connection.prepare_cached("INSERT INTO cues VALUES (?, ?) ON CONFLICT DO NOTHING")?;
        insert.execute(params![run, self.text])?;
        Ok(())
    }
}

/// A stored message also has its playbook, which is no part of the request either.
pub(crate) fn request_in(message: &str) -> String {
    let request = without_blocks(&without_blocks(message, REMINDER), FRAME);
    shortened(request.trim(), MAX_BYTES)
}

fn without_blocks(text: &str, (open, close): (&str, &str)) -> String {
    let mut kept = String::new();
    let mut rest = text;
    while let Some((before, inside)) = rest.split_once(open)
        && let Some((_, after)) = inside.split_once(close)
    {
        kept += before;
        rest = after;
    }
    kept + rest
}

/// The offset at which a message's opening reminders end.
pub(crate) fn after_reminders(message: &str) -> usize {
    let (open, close) = REMINDER;
    let mut rest = message;
    while let Some(inside) = rest.trim_start().strip_prefix(open)
        && let Some((_, after)) = inside.split_once(close)
    {
        rest = after.trim_start();
    }
    message.len() - rest.len()
}

pub(crate) fn request_position(messages: &[Message], anchor: i64) -> Option<usize> {
    let found = anchors(messages).find(|&(_, each)| each == anchor);
    found.map(|(position, _)| position)
}

/// The last of the user's messages that open a history.
pub(crate) fn opening_position(messages: &[Message]) -> Option<usize> {
    let is_input = |message: &Message| message.role == Role::User;
    let first = messages.iter().position(is_input)?;
    let opening = messages[first..].iter().take_while(|each| is_input(each));
    Some(first + opening.count() - 1)
}

/// A harness also asks for titles, and whether a command is safe. Past runs get no say there.
pub(crate) fn is_aside(conversation: &Conversation) -> bool {
    conversation.tools.is_empty() && is_opening(conversation)
}

fn is_opening(conversation: &Conversation) -> bool {
    let mut messages = conversation.messages.iter();
    !messages.any(|each| each.role == Role::Assistant)
}

/// The position and the anchor of each of the user's messages. Those that repeat an earlier one
/// have anchors of their own.
fn anchors(messages: &[Message]) -> impl Iterator<Item = (usize, i64)> {
    let mut repeats = HashMap::<i64, i64>::new();
    let inputs = messages.iter().enumerate();
    let inputs = inputs.filter(|(_, message)| message.role == Role::User);
    inputs.map(move |(position, message)| {
        let hash = hash_of(message);
        let count = repeats.entry(hash).and_modify(|count| *count += 1);
        (position, hash.wrapping_add(*count.or_default()))
    })
}

fn hash_of(message: &Message) -> i64 {
    let mut bytes = [0; size_of::<i64>()];
    let mut hasher = blake3::Hasher::new();
    hasher.update(message.text.as_bytes());
    hasher.finalize_xof().fill(&mut bytes);
    i64::from_le_bytes(bytes)
}
