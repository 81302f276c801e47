//! Makes a new playbook of a model's answers. It changes single lines, so what the playbook has
//! learned before cannot be lost in a rewrite.

use std::cmp::Reverse;
use std::collections::HashSet;

use reflexd_wire::playbooks::{MAX_HIDDEN_TOOLS, MAX_INSTRUCTION_BYTES, Playbook};
use serde::{Deserialize, Serialize};

use super::reading::Material;
use super::reflection::{Answer, EXAMPLE, MAX_ADDITIONS, MAX_REMOVALS};
use crate::excerpt::quoted;
use crate::playbook::author::{gist, instruction, without_bullet};

const MAX_CAUSE_BYTES: usize = 300;

/// One line of a proposal's diff. Clients and stored playbooks depend on these names.
#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    pub action: Action,
    /// An instruction, or the name of a tool.
    pub text: String,
    pub cause: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Add,
    Remove,
    HideTool,
}

pub(super) fn revise(material: &Material, answers: &[Answer]) -> (Playbook, Vec<Change>) {
    let mut playbook = material.base.clone();
    let mut changes = remove_lines(&mut playbook, answers);
    for change in additions(material, answers) {
        let line = format!("\n- {}", change.text);
        if playbook.instructions.len() + line.len() <= MAX_INSTRUCTION_BYTES {
            playbook.instructions += &line;
            changes.push(change);
        }
    }
    playbook.instructions = playbook.instructions.trim().to_owned();

    // One proposal tries one thing, so the cost is worked on only once the reward cannot be.
    if changes.is_empty() && (material.failed.is_empty() || answers.iter().any(Answer::is_usable)) {
        changes = hide_tools(&mut playbook, &material.unused_tools);
    }
    (playbook, changes)
}

fn remove_lines(playbook: &mut Playbook, answers: &[Answer]) -> Vec<Change> {
    let named = answers.iter().flat_map(|answer| &answer.remove);
    let wrong: HashSet<String> = named
        .filter_map(|text| instruction(text))
        .map(|it| gist(&it))
        .collect();

    let mut kept = Vec::new();
    let mut changes = Vec::new();
    for line in playbook.instructions.lines() {
        if changes.len() < MAX_REMOVALS && wrong.contains(&gist(line)) {
            changes.push(Change {
                action: Action::Remove,
                text: without_bullet(line).to_owned(),
                cause: "The model found it wrong.".to_owned(),
            });
        } else {
            kept.push(line);
        }
    }
    playbook.instructions = kept.join("\n");
    changes
}

/// The lessons that most answers have come first.
fn additions(material: &Material, answers: &[Answer]) -> Vec<Change> {
    let in_force: HashSet<String> = material.base.instructions.lines().map(gist).collect();
    let mut counted: Vec<(Change, usize)> = Vec::new();
    for lesson in answers.iter().flat_map(|answer| &answer.changes) {
        let Some(text) = instruction(&lesson.instruction) else {
            continue;
        };
        let is_from_the_example = EXAMPLE.1.contains(&format!("\"{text}\""));
        if is_from_the_example || in_force.contains(&gist(&text)) {
            continue;
        }
        match counted
            .iter_mut()
            .find(|(other, _)| gist(&other.text) == gist(&text))
        {
            Some((_, count)) => *count += 1,
            None => {
                let change = Change {
                    action: Action::Add,
                    text,
                    cause: quoted(&lesson.cause, MAX_CAUSE_BYTES),
                };
                counted.push((change, 1));
            }
        }
    }
    counted.sort_by_key(|&(_, count)| Reverse(count));
    counted.truncate(MAX_ADDITIONS);

    // A line may have lost through its company, so it can come again beside one that is new.
    let lost: HashSet<String> = material.lost_lines.iter().map(|line| gist(line)).collect();
    if counted
        .iter()
        .all(|(change, _)| lost.contains(&gist(&change.text)))
    {
        return Vec::new();
    }
    counted.into_iter().map(|(change, _)| change).collect()
}

fn hide_tools(playbook: &mut Playbook, unused: &[(String, usize)]) -> Vec<Change> {
    let mut changes = Vec::new();
    for (tool, offers) in unused {
        if playbook.hide_tools.len() < MAX_HIDDEN_TOOLS && !playbook.hide_tools.contains(tool) {
            playbook.hide_tools.push(tool.clone());
            changes.push(Change {
                action: Action::HideTool,
                text: tool.clone(),
                cause: format!("None of {offers} runs has called it."),
            });
        }
    }
    playbook.hide_tools.sort_unstable();
    changes
}
