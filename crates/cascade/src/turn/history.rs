//! Recognizes a conversation from turn to turn by its messages alone, since clients give it no name.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use blake3::{Hash, Hasher};
use reflexd_chat::{Conversation, Role};

const REMEMBERED: usize = 4096;
const ID_DIGITS: usize = 32;

/// For each turn, oldest first, the hash of what it was asked with. The last is for the turn that is asked for now.
///
/// Reasoning is left out, since some harnesses drop it from earlier turns. No two scopes have a hash in common.
pub(super) fn prompts(scope: &str, conversation: &Conversation) -> Vec<Hash> {
    let (mut hasher, mut hashes) = (
        Hasher::new_keyed(blake3::hash(scope.as_bytes()).as_bytes()),
        Vec::new(),
    );
    for message in &conversation.messages {
        if message.role == Role::Assistant {
            hashes.push(hasher.finalize());
        }
        let said = message.without_billing_header();
        let calls = message
            .calls
            .iter()
            .flat_map(|call| [call.name.as_str(), &call.arguments]);
        let images = message.images.iter().map(|image| image.url.as_str());
        for text in [message.role.name(), &said]
            .into_iter()
            .chain(calls)
            .chain(images)
        {
            hasher
                .update(&text.len().to_le_bytes())
                .update(text.as_bytes());
        }
    }
    hashes.push(hasher.finalize());
    hashes
}

pub(super) fn id_from(prompts: &[Hash]) -> String {
    format!("conv_{}", &prompts[0].to_hex()[..ID_DIGITS])
}

/// The same for all requests of a scope that open with the same messages, up to the assistant's first.
pub fn conversation_id(scope: &str, conversation: &Conversation) -> String {
    id_from(&prompts(scope, conversation))
}

/// The latest prompts that went up, newest first, each with the tier that answered.
#[derive(Default)]
pub(crate) struct Escalations(Mutex<VecDeque<(Hash, String)>>);

impl Escalations {
    pub(super) fn remember(&self, prompts: &[Hash], tier: &str) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.truncate(REMEMBERED - 1);
        prompts
            .last()
            .into_iter()
            .for_each(|prompt| known.push_front((*prompt, tier.to_owned())));
    }

    /// The tier that one of the last `turns` went up to.
    pub(super) fn tier_within(&self, prompts: &[Hash], turns: usize) -> Option<String> {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut earlier = prompts.iter().rev().skip(1).take(turns);
        earlier
            .find_map(|prompt| known.iter().find(|(hash, _)| hash == prompt))
            .map(|(_, tier)| tier.clone())
    }
}
