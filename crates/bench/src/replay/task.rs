//! What an agent sends, whichever kind of file it came from.

use serde_json::{Value, json};

use super::blocks::BlockPrompt;

/// One agent's conversation.
pub(crate) type Task = Vec<Turn>;

/// One request of a task.
pub(crate) struct Turn {
    pub(super) prompt: Prompt,
    /// The length of the recorded reply, if there is one.
    pub(super) output_tokens: Option<usize>,
}

pub(super) enum Prompt {
    /// Messages that follow the task's earlier ones, and the server's own replies to those.
    Messages(Vec<Value>),
    /// The whole body of a chat request.
    Recorded(Value),
    Blocks(BlockPrompt),
}

/// A chat with one turn for each of the user's messages. The first turn has the system prompt too.
pub(super) fn chat(system: Option<&str>, user_messages: Vec<String>) -> Task {
    let mut turns = Vec::new();
    for text in user_messages {
        let mut messages = Vec::new();
        if turns.is_empty()
            && let Some(system) = system
        {
            messages.push(json!({"role": "system", "content": system}));
        }
        messages.push(json!({"role": "user", "content": text}));
        turns.push(Turn {
            prompt: Prompt::Messages(messages),
            output_tokens: None,
        });
    }
    turns
}
