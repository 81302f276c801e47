//! Tells which of a run's replies its client has gone by.

use std::collections::HashSet;

use crate::reader::StepSummary;
use crate::record::{Output, Record};

pub(crate) struct Selection {
    /// Each step and choice that a later step carries on.
    carried_on: HashSet<(i64, u32)>,
    /// The prompts of those steps.
    settled_prompts: HashSet<i64>,
}

impl Selection {
    pub(crate) fn new(steps: &[StepSummary]) -> Self {
        let carried_on: HashSet<_> = steps.iter().filter_map(|step| step.links.parent).collect();
        let parents: HashSet<i64> = carried_on.iter().map(|&(step, _)| step).collect();
        let settled = steps.iter().filter(|step| parents.contains(&step.links.id));
        Self {
            settled_prompts: settled.filter_map(|step| step.links.prompt).collect(),
            carried_on,
        }
    }

    /// If the run has gone on from one reply to a prompt, the other replies to it earned none of
    /// the reward. Otherwise all count, unless the client has asked again.
    pub(crate) fn taken<'a>(&self, step: &StepSummary, record: &'a Record) -> Vec<&'a Output> {
        let prompt = step.links.prompt;
        let is_settled = prompt.is_some_and(|prompt| self.settled_prompts.contains(&prompt));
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
