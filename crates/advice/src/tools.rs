//! Finds the tools that every request carries, and no run calls.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use reflexd_experience::RunSummary;
use reflexd_formatting::{counted, listed};

use crate::Detector;
use crate::finding::{Finding, Kind, Stake};
use crate::step::Step;

/// Fewer runs may just not have needed a tool.
const MIN_RUNS: usize = 10;
const NAMES_SHOWN: usize = 32;

#[derive(Default)]
pub(crate) struct UnusedTools {
    offers: BTreeMap<String, Offers>,
    offered_in_this_run: BTreeSet<String>,
    called: HashSet<String>,
}

#[derive(Default)]
struct Offers {
    runs: usize,
    latest_run: String,
    stake: Stake,
}

impl Detector for UnusedTools {
    fn observe(&mut self, step: &Step<'_>) {
        for tool in &step.prompt.tools {
            self.offered_in_this_run.insert(tool.name.clone());
            let offers = self.offers.entry(tool.name.clone()).or_default();
            offers.stake += step.old_part(tool.definition.len());
        }
        let messages = step
            .turn
            .conversation
            .messages
            .iter()
            .chain([&step.turn.reply]);
        for call in messages.flat_map(|message| &message.calls) {
            if !self.called.contains(&call.name) {
                self.called.insert(call.name.clone());
            }
        }
    }

    fn end_run(&mut self, run: &RunSummary) {
        for name in std::mem::take(&mut self.offered_in_this_run) {
            let offers = self.offers.entry(name).or_default();
            offers.runs += 1;
            offers.latest_run.clone_from(&run.run);
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let mut unused: Vec<_> = self.offers.iter().collect();
        unused.retain(|(name, offers)| offers.runs >= MIN_RUNS && !self.called.contains(*name));
        unused.sort_by(|a, b| b.1.stake.tokens.total_cmp(&a.1.stake.tokens));
        let Some((_, rarest)) = unused.iter().min_by_key(|(_, offers)| offers.runs) else {
            return Vec::new();
        };

        let mut stake = Stake::default();
        for (_, offers) in &unused {
            stake += offers.stake;
        }
        let shown = unused.iter().take(NAMES_SHOWN);
        let mut names: Vec<String> = shown.map(|(name, _)| format!("`{name}`")).collect();
        if unused.len() > NAMES_SHOWN {
            names.push(format!("{} more", unused.len() - NAMES_SHOWN));
        }
        let summary = "Some tools are offered and never called.".to_owned();
        let evidence = format!(
            "{} or more had {}.",
            counted(rarest.runs, "run"),
            listed(names)
        );
        vec![Finding {
            runs: vec![rarest.latest_run.clone()],
            ..Finding::new(Kind::UnusedTools, summary, evidence, stake)
        }]
    }
}
