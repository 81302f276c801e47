//! The members that `return_token_ids` adds to a reply, in the places where vLLM has them.

use reflexd_chat::Choice;
use reflexd_step::Token;
use serde::Serialize;

use super::Endpoint;

/// The members of one choice, or of one chunk of it.
#[derive(Default, Serialize)]
pub(super) struct TokenIds {
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// A chat has its prompt's ids beside its choices instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

impl TokenIds {
    /// The ids after the `sent` ones. That is `None` until something of the choice has been sent.
    /// There are no ids for a choice that an upstream or a head has answered.
    pub(super) fn after(sent: Option<usize>, choice: &Choice, endpoint: Endpoint) -> Self {
        let Some(generation) = &choice.generation else {
            return Self::default();
        };
        let has_prompt = sent.is_none() && endpoint == Endpoint::Completions;
        Self {
            token_ids: Some(ids(&generation.tokens[sent.unwrap_or(0)..])),
            prompt_token_ids: has_prompt.then(|| ids(&generation.prompt)),
        }
    }

    pub(super) fn count(&self) -> usize {
        self.token_ids.as_ref().map_or(0, Vec::len)
    }
}

/// All choices of a chat have the same prompt, so any that has begun can give it.
pub(super) fn chat_prompt_ids(choices: &[Choice]) -> Option<Vec<u32>> {
    let generation = choices.iter().find_map(|each| each.generation.as_ref())?;
    Some(ids(&generation.prompt))
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.0).collect()
}
