//! Compares two prompts, to tell a small change that spoils a long prefix from a real difference.

use reflexd_chat::Role;

use crate::finding::excerpt;
use crate::step::{Prompt, ToolText};

/// A timestamp, an id or a counter is shorter than this.
const MAX_CHANGE_BYTES: usize = 256;
const MAX_CHANGED_LINES: usize = 4;
const CONTEXT_BYTES: usize = 40;

#[derive(Default)]
pub(crate) struct Divergence {
    /// What the prompts would share if the faults were fixed.
    pub(crate) shared_bytes: usize,
    /// All of the earlier prompt would be shared.
    pub(crate) is_whole: bool,
    pub(crate) faults: Vec<Fault>,
}

pub(crate) struct Fault {
    pub(crate) place: Place,
    pub(crate) evidence: String,
    /// What is sure to come before it. Tools may stand before or after the system text.
    pub(crate) bytes_before: usize,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    ToolOrder,
    Tool(String),
    SystemText,
    /// It has the role's name.
    Message(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Whole,
    /// Two runs may go on alike, but no harness could make them share what follows the first reply.
    Opening,
}

/// The small differences between two texts.
struct Changes {
    first_offset: usize,
    /// Of the later text.
    changed_bytes: usize,
    evidence: String,
}

impl Divergence {
    /// Returns `None` if the prompts offer different tools.
    pub(crate) fn between(earlier: &Prompt, later: &Prompt, scope: Scope) -> Option<Self> {
        let mut divergence = Self::default();
        divergence.compare_tools(&earlier.tools, &later.tools)?;
        divergence.compare_messages(earlier, later, scope);
        Some(divergence)
    }

    fn compare_tools(&mut self, earlier: &[ToolText], later: &[ToolText]) -> Option<()> {
        if earlier.len() != later.len() {
            return None;
        }
        let in_place = earlier
            .iter()
            .zip(later)
            .take_while(|(old, new)| old == new);
        let bytes_before = in_place.map(|(_, tool)| tool.definition.len()).sum();
        if let Some((old, new)) = earlier
            .iter()
            .zip(later)
            .find(|(old, new)| old.name != new.name)
        {
            self.faults.push(Fault {
                place: Place::ToolOrder,
                evidence: format!("`{}` took the place of `{}`", new.name, old.name),
                bytes_before,
            });
        }

        for (old, new) in by_name(earlier).into_iter().zip(by_name(later)) {
            self.shared_bytes += new.definition.len();
            if old == new {
                continue;
            }
            let changes = Changes::between(&old.definition, &new.definition);
            let changes = changes.filter(|_| old.name == new.name)?;
            self.add_fault(Place::Tool(new.name.clone()), changes, bytes_before);
        }
        Some(())
    }

    fn compare_messages(&mut self, earlier: &Prompt, later: &Prompt, scope: Scope) {
        let mut is_system_text = true;
        for ((old_role, old), (role, new)) in earlier.messages.iter().zip(&later.messages) {
            if old_role != role || scope == Scope::Opening && *role == Role::Assistant {
                return;
            }
            is_system_text &= *role == Role::System;
            if old != new {
                let Some(changes) = Changes::between(old, new) else {
                    self.shared_bytes += common_start(old, new);
                    return;
                };
                let before = self.shared_bytes + changes.first_offset;
                match is_system_text {
                    true => {
                        let before = before.saturating_sub(later.tool_bytes());
                        self.add_fault(Place::SystemText, changes, before);
                    }
                    false => self.add_fault(Place::Message(role.name()), changes, before),
                }
            }
            self.shared_bytes += new.len();
        }
        self.is_whole = earlier.messages.len() <= later.messages.len();
    }

    fn add_fault(&mut self, place: Place, changes: Changes, bytes_before: usize) {
        self.shared_bytes = self.shared_bytes.saturating_sub(changes.changed_bytes);
        self.faults.push(Fault {
            place,
            evidence: changes.evidence,
            bytes_before,
        });
    }
}

fn by_name(tools: &[ToolText]) -> Vec<&ToolText> {
    let mut sorted: Vec<_> = tools.iter().collect();
    sorted.sort_unstable();
    sorted
}

impl Changes {
    /// Returns `None` if the texts differ by more than a few short spans.
    fn between(old: &str, new: &str) -> Option<Self> {
        let lines = |text| str::split_inclusive(text, '\n');
        let mut pairs = vec![(old, new)];
        if lines(old).count() == lines(new).count() {
            let differing = lines(old).zip(lines(new)).filter(|(old, new)| old != new);
            pairs = differing.take(MAX_CHANGED_LINES + 1).collect();
        }
        if pairs.len() > MAX_CHANGED_LINES {
            return None;
        }

        let mut changed_bytes = 0;
        for &(old, new) in &pairs {
            let (start, end) = common_ends(old, new);
            if old.len().max(new.len()) - start - end > MAX_CHANGE_BYTES {
                return None;
            }
            changed_bytes += new.len() - start - end;
        }
        let &(old_line, new_line) = pairs.first()?;
        let (start, end) = common_ends(old_line, new_line);
        let around = |text: &str| {
            let from = text.floor_char_boundary(start.saturating_sub(CONTEXT_BYTES));
            let to = text.ceil_char_boundary(text.len() - end.saturating_sub(CONTEXT_BYTES / 2));
            excerpt(&text[from..to])
        };
        Some(Self {
            first_offset: common_start(old, new),
            changed_bytes,
            evidence: format!("{} became {}", around(old_line), around(new_line)),
        })
    }
}

fn common_start(one: &str, other: &str) -> usize {
    one.bytes()
        .zip(other.bytes())
        .take_while(|(a, b)| a == b)
        .count()
}

/// The bytes that two texts share at their start, and in the rest at their end.
fn common_ends(one: &str, other: &str) -> (usize, usize) {
    let start = common_start(one, other);
    let backwards = one.bytes().rev().zip(other.bytes().rev());
    let rest = one.len().min(other.len()) - start;
    (
        start,
        backwards.take(rest).take_while(|(a, b)| a == b).count(),
    )
}

#[cfg(test)]
mod tests {
    use super::Changes;

    #[test]
    fn a_few_short_spans_are_a_change_and_more_is_another_text() {
        let rules = "Be brief.\n".repeat(50);
        let text = |time, id| format!("It is {time}.\n{rules}Session {id}\n");
        let changes = Changes::between(&text("9:41", "aé"), &text("9:57", "aè")).unwrap();
        assert_eq!((changes.first_offset, changes.changed_bytes), (8, 3));
        assert_eq!(changes.evidence, "“It is 9:41.” became “It is 9:57.”");

        let one_more_line = Changes::between(&format!("a\n{rules}"), &format!("a\nb\n{rules}"));
        assert_eq!(one_more_line.unwrap().changed_bytes, 2);
        assert!(Changes::between(&rules, &rules.replace("brief", "kind")).is_none());
        assert!(Changes::between(&"a".repeat(300), &"b".repeat(300)).is_none());
    }
}
