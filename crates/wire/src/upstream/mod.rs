//! The client's side of the three chat protocols: a conversation goes to an upstream, and its reply
//! becomes events.
//!
//! A request is built from the conversation alone, so a client's credentials and metadata cannot
//! reach an upstream.

mod assembler;
mod chat;
mod decoder;
mod errors;
mod json;
mod messages;
mod portable;
mod refused_fields;
mod responses;
#[cfg(test)]
mod tests;
pub(crate) mod usage;

use reflexd_chat::Conversation;
use serde_json::{Map, Value};

pub use self::decoder::ReplyDecoder;
pub use self::errors::error_message;
pub use self::refused_fields::RefusedField;

/// The protocol that an upstream speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Responses,
    Messages,
}

/// The next turn of a conversation, as an upstream is asked for it.
#[derive(Clone, Copy)]
pub struct UpstreamTurn<'a> {
    pub model: Option<&'a str>,
    pub conversation: &'a Conversation,
    pub sampling: &'a Map<String, Value>,
    pub stop: &'a [String],
    /// The Messages API requires a limit.
    pub max_tokens: Option<usize>,
    /// A chat turn is streamed, and is cached for the turns that will follow it. A single question
    /// is neither.
    pub is_chat: bool,
}

impl Api {
    /// The part of the endpoint's URL that follows the base URL.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "chat/completions",
            Self::Responses => "responses",
            Self::Messages => "messages",
        }
    }

    /// Builds the body of a request. Fails if the protocol cannot express the turn.
    pub fn request(self, turn: UpstreamTurn<'_>) -> Result<Value, &'static str> {
        if self != Self::Messages && !turn.conversation.prefill.is_empty() {
            return Err("cannot continue the assistant's text");
        }
        let turn = UpstreamTurn {
            conversation: &portable::normalize(turn.conversation),
            ..turn
        };

        let mut body = match self {
            Self::Chat => chat::request(turn),
            Self::Responses => responses::request(turn),
            Self::Messages => messages::request(turn),
        };
        // The builders write null for a member that is to be left out.
        if let Value::Object(members) = &mut body {
            members.retain(|_, member| !member.is_null());
        }
        Ok(body)
    }

    pub fn decoder(self, turn: UpstreamTurn<'_>) -> ReplyDecoder {
        ReplyDecoder::new(self, turn)
    }
}
