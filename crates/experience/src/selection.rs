//! Tells which of a run's replies its client has gone by.

use std::collections::{HashMap, HashSet};

use crate::reader::StepSummary;
use crate::record::{Output, Record};

pub(crate) struct Selection {
    /// Each step and choice that a later step carries on.
    carried_on: HashSet<(i64, u32)>,
    /// For the prompt of each of those steps, the last step that carries on a reply to it.
    settled_by: HashMap<i64, i64>,
}

impl Selection {
    pub(crate) fn new(steps: &[StepSummary]) -> Self {
        let links = steps.iter().map(|step| &step.links);
        let prompts: HashMap<i64, _> = links.clone().map(|it| (it.id, it.prompt)).collect();
        let mut carried_on = HashSet::new();
        let mut settled_by = HashMap::new();
        for step in links {
            let Some((parent, choice)) = step.parent else {
                continue;
            };
            carried_on.insert((parent, choice));
            if let Some(&Some(prompt)) = prompts.get(&parent) {
                settled_by.insert(prompt, step.id);
            }
        }
        Self {
            carried_on,
            settled_by,
        }
    }

    /// If the run has gone on from one reply to a prompt, the others that it could have chosen
    /// earned none of the reward. Otherwise all count, unless the client has asked again.
    pub(crate) fn taken<'a>(&self, step: &StepSummary, record: &'a Record) -> Vec<&'a Output> {
        let prompt = step.links.prompt;
        let settled_by = prompt.and_then(|prompt| self.settled_by.get(&prompt));
        let is_settled = settled_by.is_some_and(|&later| later > step.links.id);
        let mut taken = Vec::new();
        for (choice, output) in (0..).zip(&record.outputs.choices) {
            let is_taken = if is_settled {
                self.carried_on.contains(&(step.links.id, choice))
            } else {
                step.outcome == "answered" && !step.superseded
            };
            if is_taken {
                taken.push(output);
            }
        }
        taken
    }
}
