//! Patches one request with its run's playbook.

use reflexd_chat::{Conversation, EFFORTS, Privacy, Skipped, ToolChoice};
use reflexd_wire::playbooks::Playbook;

use super::Playbooks;
use super::just_in_time::Occasion;
use super::own::OwnPlaybook;
use crate::cue::{FRAME, after_reminders, is_aside, opening_position, request_position};
use crate::runs::OpenStep;

pub struct Guide {
    pub playbook: Playbook,
    pub(super) instructions: Result<String, Skipped>,
    /// There is one while the run's own instructions have yet to be written.
    pub(super) occasion: Option<Occasion>,
    anchor: i64,
    has_tools: bool,
}

/// The place in a conversation that takes the instructions.
#[derive(Clone, Copy)]
pub struct Spot {
    message: usize,
    offset: usize,
}

impl Playbooks {
    /// `step` is a chat turn. It has no guide under the plain harness.
    pub fn guide(&self, step: &OpenStep) -> Option<Guide> {
        let begun = &step.begun;
        let head = &begun.head;
        let assignment = begun.assignment.as_ref()?;
        let stored = &assignment.stored;

        let mut occasion = None;
        let instructions = if self.sharing.could_leak(stored.privacy, head.privacy) {
            Err(Skipped::Withheld)
        } else if !stored.playbook.just_in_time {
            Ok(stored.playbook.instructions.clone())
        } else if let Some(own) = &assignment.own {
            self.release(own, &head.salt, head.privacy)
        } else {
            occasion = Occasion::of(begun, assignment);
            Err(Skipped::NotWritten)
        };
        Some(Guide {
            playbook: stored.playbook.clone(),
            instructions,
            occasion,
            anchor: assignment.anchor,
            has_tools: assignment.has_tools,
        })
    }

    /// A later request of a run may have another salt, or be one that an upstream can answer.
    pub(super) fn release(
        &self,
        own: &OwnPlaybook,
        salt: &str,
        privacy: Privacy,
    ) -> Result<String, Skipped> {
        if own.salt != salt || self.sharing.could_leak(own.privacy, privacy) {
            return Err(Skipped::Withheld);
        }
        own.instructions.clone().map_err(|_| Skipped::NotWritten)
    }
}

impl Guide {
    /// Whether the turn must wait for [`Playbooks::write_own`].
    pub fn awaits_writing(&self) -> bool {
        self.occasion.is_some()
    }

    /// The instructions open the user's request. So all that comes before them is cached for every
    /// playbook, and they themselves for every run of this one. A side request has no spot.
    pub fn spot_in(&self, conversation: &Conversation) -> Option<Spot> {
        let messages = &conversation.messages;
        let message = match request_position(messages, self.anchor) {
            Some(position) => position,
            // In a run that has never had tools, such a request is the next piece of its work.
            None if self.has_tools && is_aside(conversation) => return None,
            None => opening_position(messages)?,
        };
        let offset = after_reminders(&messages[message].text);
        Some(Spot { message, offset })
    }

    pub fn add_instructions(
        &self,
        spot: Spot,
        conversation: &mut Conversation,
    ) -> Result<(), Skipped> {
        let instructions = self.instructions.as_ref().map_err(|&skipped| skipped)?;
        if instructions.is_empty() {
            return Ok(());
        }
        let (open, close) = FRAME;
        let instructions = instructions.replace(close, &close.replace('<', "‹"));
        let framed = format!("{open}\n{instructions}\n{close}\n\n");
        conversation.messages[spot.message].insert(spot.offset, &framed);
        Ok(())
    }

    /// Applies all but the instructions. It only ever takes away from what the request allows.
    pub fn restrict(&self, conversation: &mut Conversation) {
        self.hide_tools(conversation);
        let Some(effort) = &self.playbook.reasoning_effort else {
            return;
        };
        let ceiling = match (&conversation.effort, conversation.thinking) {
            (_, Some(false)) => return,
            (Some(stated), _) => stated,
            // The request may have a budget of tokens for it, which no effort is sure to keep.
            (None, Some(true)) => "low",
            (None, None) => effort,
        };
        let rank = |effort: &str| EFFORTS.iter().position(|known| *known == effort);
        if rank(effort) <= rank(ceiling) {
            conversation.thinking = None;
            conversation.set_effort(effort);
        }
    }

    fn hide_tools(&self, conversation: &mut Conversation) {
        let is_shown = |name: &String| !self.playbook.hide_tools.contains(name);
        let needs_a_call = conversation.calls.mode == ToolChoice::Required;
        if needs_a_call && !conversation.callable().any(|tool| is_shown(&tool.name)) {
            return;
        }
        conversation.tools.retain(|tool| is_shown(&tool.name));
        if let Some(names) = &mut conversation.calls.only {
            names.retain(is_shown);
            if names.is_empty() {
                conversation.calls.mode = ToolChoice::None;
                conversation.calls.only = None;
            }
        }
    }
}
