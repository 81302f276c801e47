//! What is known of a request before it is answered.

use reflexd_chat::{Conversation, Privacy, Role};
use reflexd_wire::RunNames;

use crate::cue::Cue;
use crate::history::History;

const OPENING_CHARACTERS: usize = 200;

pub struct Arrival<'a> {
    pub request: &'a str,
    /// The name of the API key, which owns the run.
    pub key: &'a str,
    /// Without a name, only requests of one scope share a run.
    pub scope: &'a str,
    /// The request's `cache_salt`. Recall stays within it.
    pub salt: &'a str,
    pub privacy: Privacy,
    pub path: &'a str,
    pub names: RunNames,
    /// What the ledger calls its conversation.
    pub conversation_id: &'a str,
    /// The chat as its client sent it, since that is what the next request will repeat.
    pub conversation: Option<&'a Conversation>,
}

/// An arrival without most of its text, which is all that the writer's thread needs.
pub(crate) struct Head {
    pub(crate) request: String,
    pub(crate) key: String,
    pub(crate) salt: String,
    pub(crate) privacy: Privacy,
    pub(crate) path: String,
    pub(crate) names: RunNames,
    pub(crate) conversation_id: String,
    pub(crate) history: Option<History>,
    pub(crate) opening: String,
    pub(crate) cue: Option<Cue>,
    pub(crate) time: i64,
}

impl Arrival<'_> {
    pub(crate) fn into_head(self, time: i64) -> Head {
        let chat = self.conversation;
        Head {
            request: self.request.to_owned(),
            key: self.key.to_owned(),
            salt: self.salt.to_owned(),
            privacy: self.privacy,
            path: self.path.to_owned(),
            names: self.names,
            conversation_id: self.conversation_id.to_owned(),
            history: chat.map(|chat| History::new(self.scope, chat)),
            opening: chat.and_then(opening).unwrap_or_default(),
            cue: chat.and_then(Cue::of),
            time,
        }
    }
}

fn opening(conversation: &Conversation) -> Option<String> {
    let mut messages = conversation.messages.iter();
    let first = messages.find(|message| message.role == Role::User)?;
    Some(first.text.trim().chars().take(OPENING_CHARACTERS).collect())
}
