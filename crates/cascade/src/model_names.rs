//! Refuses a `model` that misspells a name which decides who may answer. Any other name is a client's own habit.

use reflexd_chat::{ApiError, LOCAL};
use reflexd_wire::{Wishes, is_near_miss};

use crate::{AUTO, Cascade};

/// A shorter name is one slip away from too many others.
const LEAST_CHECKED_NAME: usize = 4;

fn misspelt(right: &str) -> ApiError {
    let message =
        format!("`model` names no model here; did you mean `{right}`? Nothing was sent on.");
    ApiError {
        code: Some("model_not_found"),
        ..ApiError::invalid("model", message)
    }
}

pub(crate) fn is_local(model: &str) -> bool {
    model.trim().eq_ignore_ascii_case(LOCAL)
}

impl Cascade {
    /// For any request.
    pub fn check_model(&self, wishes: &Wishes) -> Result<(), ApiError> {
        let Some(model) = wishes.model.as_deref() else {
            return Ok(());
        };
        let tiers = || self.tiers.iter().map(|tier| tier.name());
        let mut known = tiers().chain([AUTO, self.drafter.name(), self.judge.model.name()]);
        if is_local(model) || known.any(|name| name == model) {
            return Ok(());
        }
        // Names with digits, such as `gpt-4` and `gpt-4o` or `qwen` and `qwen3`, are near each other without any slip.
        let has_digits = |name: &str| name.contains(|c: char| c.is_ascii_digit());
        let is_checked = |name: &&str| {
            name.len() >= LEAST_CHECKED_NAME && !has_digits(name) && !has_digits(model)
        };
        let mut checked = [LOCAL, AUTO].into_iter().chain(tiers().filter(is_checked));
        checked
            .find(|name| is_near_miss(model, name))
            .map_or(Ok(()), |right| Err(misspelt(right)))
    }

    /// For a request that is about to be let up. This is stricter, since a mistake here sends text away.
    pub(crate) fn check_model_is_not_meant_as_local(
        &self,
        wishes: &Wishes,
    ) -> Result<(), ApiError> {
        let Some(model) = wishes.model.as_deref().filter(|model| *model != AUTO) else {
            return Ok(());
        };
        // Gateways put a provider before the name, as in `openai/local`.
        let mut words = model.split(|c: char| !c.is_alphabetic());
        if words.any(|word| {
            is_local(word) || is_near_miss(word, LOCAL) || word.eq_ignore_ascii_case("localhost")
        }) {
            return Err(misspelt(LOCAL));
        }
        let given = last_part(model);
        let is_meant =
            |name: &&str| given == last_part(name) || is_near_miss(given, last_part(name));
        let meant = [self.drafter.name(), self.judge.model.name()]
            .into_iter()
            .find(is_meant);
        meant.map_or(Ok(()), |right| Err(misspelt(right)))
    }
}

/// A model's name without its owner or its folder.
fn last_part(name: &str) -> &str {
    name.trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or(name)
}
