//! The hashes by which a request is known to carry on an earlier reply.
//!
//! Harnesses do not send a history back as it was. They drop reasoning, write a call's JSON anew,
//! put the time into the system text or shorten old results. So a reply is looked for at several
//! levels of detail, from the strictest down.

use blake3::Hasher;
use reflexd_chat::{Conversation, Message, Role, ToolCall};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Detail {
    /// All messages count, and the names of the tools.
    Everything,
    /// From this level on, only the first user message and the assistant's turns count.
    Turns,
    TurnsWithoutArguments,
    TurnsWithoutIds,
}

const LEVELS: [Detail; 4] = [
    Detail::Everything,
    Detail::Turns,
    Detail::TurnsWithoutArguments,
    Detail::TurnsWithoutIds,
];

#[derive(Clone)]
pub(crate) struct History {
    /// There is one for each of `LEVELS`. They are too large to move with a request's future.
    hashers: Vec<Hasher>,
    /// What `with_reply` gave for the assistant's last turn. It is empty if there is no such turn.
    pub(crate) last_reply: Vec<i64>,
}

impl History {
    /// No two scopes have a hash in common.
    pub(crate) fn new(scope: &str, conversation: &Conversation) -> Self {
        let hasher = Hasher::new_keyed(blake3::hash(scope.as_bytes()).as_bytes());
        let mut history = Self {
            hashers: vec![hasher; LEVELS.len()],
            last_reply: Vec::new(),
        };
        for tool in conversation.tools.iter().filter(|tool| !tool.is_deferred) {
            add_text(&mut history.hashers[0], &tool.name);
        }

        // Responses can spread one turn over several messages.
        let is_one_turn = |a: &Message, b: &Message| a.role == b.role && a.role == Role::Assistant;
        let mut has_opening = false;
        for group in conversation.messages.chunk_by(is_one_turn) {
            let message = &group[0];
            if message.role == Role::Assistant {
                history.last_reply = history.add_turn(group);
            } else if message.role == Role::User && !has_opening {
                has_opening = true;
                for hasher in &mut history.hashers {
                    add_input(hasher, message);
                }
            } else {
                add_input(&mut history.hashers[0], message);
            }
        }
        history
    }

    /// This is the same for a request and its retry.
    pub(crate) fn prompt(&self) -> i64 {
        finish(&self.hashers[0])
    }

    /// The hashes that a later request will have if it carries on this reply, strictest first.
    /// The last fits any reply to the same prompt.
    pub(crate) fn with_reply(&self, reply: &Message) -> Vec<i64> {
        self.clone().add_turn(std::slice::from_ref(reply))
    }

    fn add_turn(&mut self, turn: &[Message]) -> Vec<i64> {
        let mut any_reply = self.hashers[0].clone();
        add_text(&mut any_reply, "any reply");

        // Protocols join a turn's blocks in different ways, so white space does not count.
        let words = turn.iter().flat_map(|part| part.text.split_whitespace());
        let text: String = words.collect();
        let calls = || turn.iter().flat_map(|part| &part.calls);
        let arguments: Vec<String> = calls().map(ToolCall::canonical_arguments).collect();

        let mut hashes = Vec::new();
        for (hasher, detail) in self.hashers.iter_mut().zip(LEVELS) {
            add_text(hasher, Role::Assistant.name());
            add_text(hasher, &text);
            for (call, arguments) in calls().zip(&arguments) {
                add_text(hasher, &call.name);
                if detail != Detail::TurnsWithoutIds {
                    add_text(hasher, &call.id);
                }
                if detail != Detail::TurnsWithoutArguments {
                    add_text(hasher, arguments);
                }
            }
            hashes.push(finish(hasher));
        }
        // The last resort is for a harness that has edited the reply.
        hashes.push(finish(&any_reply));
        hashes.dedup();
        hashes
    }
}

fn add_input(hasher: &mut Hasher, message: &Message) {
    add_text(hasher, message.role.name());
    add_text(hasher, &message.without_billing_header());
    for attachment in &message.attachments {
        add_text(hasher, &attachment.url);
    }
}

fn add_text(hasher: &mut Hasher, text: &str) {
    hasher.update(&(text.len() as u64).to_le_bytes());
    hasher.update(text.as_bytes());
}

fn finish(hasher: &Hasher) -> i64 {
    let mut bytes = [0; size_of::<i64>()];
    hasher.finalize_xof().fill(&mut bytes);
    i64::from_le_bytes(bytes)
}
