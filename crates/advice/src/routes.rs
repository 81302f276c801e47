//! Finds upstreams that are paid for what the local model does as well.

use std::collections::{BTreeMap, BTreeSet};

use reflexd_chat::{LOCAL, Message, Reason};
use reflexd_experience::RunSummary;
use reflexd_formatting::{counted, rounded};

use crate::Detector;
use crate::finding::{Finding, Kind, Stake, Tally};
use crate::step::Step;

const MIN_ESCALATIONS: usize = 10;
const SAME_SHARE: f64 = 0.8;
const MIN_SCORED_RUNS: usize = 20;

#[derive(Default)]
pub(crate) struct Routes {
    escalations: BTreeMap<String, Escalations>,
    /// The scored runs that one tier has answered alone, by that tier.
    rewards: BTreeMap<String, Rewards>,
    tiers_of_this_run: BTreeSet<String>,
    this_run_was_escalated: bool,
}

#[derive(Default)]
struct Escalations {
    all: usize,
    same_as_the_draft: Tally,
}

#[derive(Default)]
struct Rewards {
    sum: f64,
    runs: Tally,
}

impl Rewards {
    fn mean(&self) -> Option<f64> {
        (self.runs.count >= MIN_SCORED_RUNS).then(|| self.sum / self.runs.count as f64)
    }
}

impl Detector for Routes {
    fn observe(&mut self, step: &Step<'_>) {
        self.tiers_of_this_run.insert(step.tier().to_owned());
        if step.tier() == LOCAL {
            return;
        }
        self.this_run_was_escalated |= step.reason() != Reason::Pinned.name();

        // These replace a draft so that the judge can learn, which ends by itself or by choice.
        let is_for_learning = [Reason::Shadow, Reason::Unproven]
            .map(Reason::name)
            .contains(&step.reason());
        let Some(draft) = step.turn.draft.as_ref().filter(|_| !is_for_learning) else {
            return;
        };
        let escalations = self.escalations.entry(step.tier().to_owned()).or_default();
        escalations.all += 1;
        if content(draft) == content(&step.turn.reply) {
            escalations
                .same_as_the_draft
                .add(&step.run.run, step.whole());
        }
    }

    fn end_run(&mut self, run: &RunSummary) {
        let mut tiers = std::mem::take(&mut self.tiers_of_this_run);
        // The cascade escalates the harder runs, and runs without a task have nothing in common.
        let is_comparable = !std::mem::take(&mut self.this_run_was_escalated) && run.task.is_some();
        if let (Some(tier), Some(reward)) = (tiers.pop_first(), run.reward)
            && is_comparable
            && tiers.is_empty()
        {
            let stake = Stake {
                tokens: (run.input_tokens + run.output_tokens) as f64,
                usd: run.cost_usd,
            };
            let rewards = self.rewards.entry(tier).or_default();
            rewards.sum += reward;
            rewards.runs.add(&run.run, stake);
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let escalations = self
            .escalations
            .iter()
            .filter_map(|(tier, each)| each.finding(tier));
        let upstreams = self
            .rewards
            .keys()
            .filter_map(|tier| self.needless_upstream(tier));
        escalations.chain(upstreams).collect()
    }
}

fn content(message: &Message) -> (&str, Vec<(&str, String)>) {
    let calls = message
        .calls
        .iter()
        .map(|call| (&*call.name, call.canonical_arguments()));
    (message.text.trim(), calls.collect())
}

impl Escalations {
    fn finding(&self, tier: &str) -> Option<Finding> {
        let same = &self.same_as_the_draft;
        let is_usual = same.count as f64 >= SAME_SHARE * self.all as f64;
        (is_usual && self.all >= MIN_ESCALATIONS).then(|| {
            let summary = format!("Escalations to `{tier}` pay for nothing.");
            let turns = counted(self.all, "turn");
            let evidence = format!(
                "In {} of {turns}, its reply was the local draft.",
                same.count
            );
            same.finding(Kind::NeedlessEscalation, summary, evidence)
        })
    }
}

impl Routes {
    fn needless_upstream(&self, tier: &str) -> Option<Finding> {
        let local = self.rewards.get(LOCAL)?;
        let paid = self.rewards.get(tier).filter(|_| tier != LOCAL)?;
        let local_mean = local.mean()?;
        let paid_mean = paid.mean()?;
        (paid_mean <= local_mean).then(|| {
            let summary = format!("Runs on `{tier}` score no higher than local ones.");
            let evidence = format!(
                "Its {} have a mean reward of {}, and the {} local ones {}. \
                 Their cases may have been harder.",
                counted(paid.runs.count, "run"),
                rounded(paid_mean),
                local.runs.count,
                rounded(local_mean),
            );
            paid.runs.finding(Kind::NeedlessUpstream, summary, evidence)
        })
    }
}
