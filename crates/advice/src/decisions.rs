//! Finds chat turns that only ever choose among a few short answers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use reflexd_chat::{LOCAL, Reason, Role};
use reflexd_formatting::{counted, listed};

use crate::Detector;
use crate::finding::{Finding, Kind, Stake, Tally, excerpt};
use crate::step::Step;

const MIN_TURNS: usize = 20;
const MAX_ANSWER_BYTES: usize = 64;
const MAX_ANSWERS: usize = 8;
const COVERED_SHARE: f64 = 0.9;

/// Without a system prompt, turns are of one question if the user's text opens alike this far.
const OPENING_BYTES: usize = 32;

#[derive(Default)]
pub(crate) struct Decisions {
    /// They are known by the hash of their instructions.
    questions: BTreeMap<[u8; 32], Question>,
}

#[derive(Default)]
struct Question {
    instructions: String,
    turns: usize,
    answers: BTreeMap<String, usize>,
    short_turns: Tally,
}

impl Detector for Decisions {
    fn observe(&mut self, step: &Step<'_>) {
        let conversation = &step.turn.conversation;
        // With a schema, the cascade already treats such a turn as a decision.
        let is_routed =
            conversation.answer_schema.is_some() && step.reason() != Reason::Pinned.name();
        let Some((role, text)) = step.prompt.messages.first() else {
            return;
        };
        if is_routed || !conversation.tools.is_empty() {
            return;
        }
        let instructions = match role {
            Role::System => text,
            _ => &text[..text.floor_char_boundary(OPENING_BYTES)],
        };
        let hash = blake3::hash(instructions.as_bytes());
        let question = self.questions.entry(hash.into()).or_default();
        if question.turns == 0 {
            question.instructions = excerpt(text);
        }
        question.turns += 1;

        let answer = step.turn.reply.text.trim().trim_end_matches('.');
        if step.turn.is_complete && (1..=MAX_ANSWER_BYTES).contains(&answer.len()) {
            *question.answers.entry(answer.to_lowercase()).or_default() += 1;
            question.short_turns.add(&step.run.run, stake(step));
        }
    }

    fn findings(&self) -> Vec<Finding> {
        self.questions
            .values()
            .filter_map(Question::finding)
            .collect()
    }
}

/// The judge reads the prompt too, so a local turn saves only its writing.
fn stake(step: &Step<'_>) -> Stake {
    match step.tier() {
        LOCAL => Stake {
            tokens: step.summary.output_tokens as f64,
            ..Stake::default()
        },
        _ => step.whole(),
    }
}

impl Question {
    fn finding(&self) -> Option<Finding> {
        let mut usual: Vec<_> = self
            .answers
            .iter()
            .filter(|(_, count)| **count > 1)
            .collect();
        usual.sort_by_key(|&(_, count)| Reverse(count));
        usual.truncate(MAX_ANSWERS);
        let covered: usize = usual.iter().map(|&(_, count)| count).sum();
        let is_closed = covered as f64 >= COVERED_SHARE * self.turns as f64;
        if !is_closed || covered < MIN_TURNS || usual.len() < 2 {
            return None;
        }

        let answers = usual
            .iter()
            .map(|(answer, count)| format!("{} ({count})", excerpt(answer)));
        let turns = counted(self.turns, "turn");
        let evidence = format!(
            "{turns} open with {}. The answers are {}.",
            self.instructions,
            listed(answers)
        );
        let summary = "Some chat turns are really decisions.".to_owned();
        Some(
            self.short_turns
                .finding(Kind::DecisionAsChat, summary, evidence),
        )
    }
}
