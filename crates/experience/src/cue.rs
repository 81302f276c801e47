//! What a run is found by: the user's request in its first turn. The system text and the tools are
//! left out, since all runs of a harness share them.

use std::collections::HashMap;

use reflexd_chat::{Conversation, Message, Role};
use rusqlite::{Connection, params};

use crate::excerpt::shortened;

const MAX_BYTES: usize = 2048;

/// Claude Code opens the user's message with pages of these, which are the same for every task.
const REMINDER: (&str, &str) = ("<system-reminder>", "</system-reminder>");

#[derive(Clone)]
pub(crate) struct Cue {
    pub(crate) text: String,
    /// Later turns find the message by this.
    pub(crate) anchor: i64,
    pub(crate) has_tools: bool,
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

pub(crate) fn request_in(message: &str) -> String {
    let (open, close) = REMINDER;
    let mut request = String::new();
    let mut rest = message;
    while let Some((before, inside)) = rest.split_once(open)
        && let Some((_, after)) = inside.split_once(close)
    {
        request += before;
        rest = after;
    }
    request += rest;
    shortened(request.trim(), MAX_BYTES)
}

/// The position and the anchor of each of the user's messages. Those that repeat an earlier one
/// have anchors of their own.
pub(crate) fn anchors(messages: &[Message]) -> impl Iterator<Item = (usize, i64)> {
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
