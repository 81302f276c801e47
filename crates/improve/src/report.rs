//! Says what a search has tried and found, as text and as a page.

use reflexd_formatting::{
    Bar, BarChart, BarGroup, Better, Colour, Page, Scale, counted, dollars, indented, printable,
    rounded,
};

use crate::playbook::Playbook;
use crate::scores::Scores;

pub struct Report {
    pub(crate) task: String,
    pub(crate) in_force: String,
    pub(crate) best: Option<Playbook>,
    pub(crate) outcome: Outcome,
    /// Of training, validation and the held-out test.
    pub(crate) case_counts: [usize; 3],
    pub(crate) rounds: Vec<Round>,
    pub(crate) needed_usd: Option<f64>,
    pub(crate) rollouts: usize,
    pub(crate) timeouts: usize,
    pub(crate) unanswered: usize,
    pub(crate) spent_usd: f64,
    pub(crate) budget_usd: f64,
}

pub(crate) enum Round {
    /// It has the cause.
    Empty(String),
    Tried {
        playbook: Box<Playbook>,
        comparison: String,
        is_kept: bool,
    },
}

pub(crate) enum Outcome {
    NothingBetter,
    Stopped(anyhow::Error),
    Tested { before: Scores, after: Scores },
}

impl Round {
    pub(crate) fn summary(&self) -> String {
        match self {
            Self::Empty(cause) => cause.clone(),
            Self::Tried {
                playbook,
                comparison,
                is_kept,
            } => {
                let changes = counted(playbook.changes.len(), "change");
                let verdict = if *is_kept { "kept" } else { "dropped" };
                format!(
                    "{} has {changes}, and is {verdict}: {comparison}.",
                    playbook.name
                )
            }
        }
    }
}

impl Report {
    pub fn text(&self) -> String {
        let mut text = String::new();
        if let Some(best) = &self.best {
            text += &format!("{}:\n{}\n", best.name, indented(&lines_of(best).join("\n")));
        }
        let sentences = [self.headline()].into_iter().chain(self.findings());
        for sentence in sentences.chain([self.effort()]) {
            text += &printable(&sentence);
            text.push('\n');
        }
        text
    }

    pub fn page(&self) -> String {
        let mut page = Page::new(&format!("reflexd improve {}", self.task), &self.headline());
        for finding in self.findings() {
            page.paragraph(&finding);
        }
        if let (Some(best), Outcome::Tested { before, after }) = (&self.best, &self.outcome) {
            let arms = [(&*self.in_force, before), (&*best.name, after)];
            page.bar_charts(&[
                chart("Reward", Better::Higher, arms, Scores::reward),
                chart("Tokens", Better::Lower, arms, Scores::tokens),
            ]);
        }
        if let Some(best) = &self.best {
            page.heading(&format!("The playbook {}", best.name));
            for line in lines_of(best) {
                page.paragraph(&line);
            }
        }

        page.heading("Rounds");
        page.paragraph(&self.effort());
        for (index, round) in self.rounds.iter().enumerate() {
            page.subheading(&format!("Round {}", index + 1));
            page.paragraph(&round.summary());
            if let Round::Tried { playbook, .. } = round {
                let changes = playbook
                    .changes
                    .iter()
                    .map(|change| (change.cause.clone(), change.line()));
                page.terms(&changes.collect::<Vec<_>>());
            }
        }
        page.finish()
    }

    /// Fails with the cause if the search has not come to its end.
    pub fn into_result(self) -> anyhow::Result<()> {
        match self.outcome {
            Outcome::Stopped(cause) => Err(cause.context("the search has stopped")),
            _ => Ok(()),
        }
    }

    fn headline(&self) -> String {
        let rival = &self.in_force;
        let best = self.best.as_ref().map(|best| &best.name);
        match (&self.outcome, best) {
            (Outcome::Stopped(_), None) => "The search has stopped early.".to_owned(),
            (Outcome::Stopped(_), Some(best)) => {
                format!("The search has stopped early. To go on, run it with --from {best}.")
            }
            (Outcome::Tested { before, after }, Some(best)) if after.beats(before) => {
                format!("{best} beat {rival} on held-out cases, and has entered the live test.")
            }
            (_, Some(best)) => {
                format!("{best} did not beat {rival} on held-out cases, and is rejected.")
            }
            (_, None) if self.rounds.is_empty() => "No proposal was tried.".to_owned(),
            (_, None) => "No proposal did better in validation.".to_owned(),
        }
    }

    fn findings(&self) -> Vec<String> {
        let mut findings = Vec::new();
        if let Outcome::Tested { before, after } = &self.outcome {
            findings.push(format!("It had {}.", after.beside(before)));
            let gain = after.reward() - before.reward();
            let (low, high) = after.gain_interval(before);
            let doubt = if (low..=high).contains(&0.0) {
                ", so it may be chance"
            } else {
                ""
            };
            let interval = format!("{low:+.3} to {high:+.3}");
            findings.push(format!(
                "The gain is {gain:+.3}, with a 95% interval of {interval}{doubt}."
            ));
        }
        if let Some(needed) = self.needed_usd.map(dollars) {
            findings.push(format!(
                "Another round and the final test would need a budget of about {needed}."
            ));
        }
        for (count, fate) in [
            (self.timeouts, "ran into --timeout"),
            (self.unanswered, "got no answer from a model"),
        ] {
            if count > 0 {
                findings.push(format!(
                    "{} {fate}, and counted as failed.",
                    counted(count, "rollout")
                ));
            }
        }
        findings
    }

    fn effort(&self) -> String {
        let [training, validation, held_out] = self.case_counts;
        format!(
            "{} took {} and {} of {}. Of the cases, {training} were for training, \
             {validation} for validation and {held_out} held out.",
            counted(self.rounds.len(), "round"),
            counted(self.rollouts, "rollout"),
            dollars(self.spent_usd),
            dollars(self.budget_usd),
        )
    }
}

fn lines_of(playbook: &Playbook) -> Vec<String> {
    let hidden = playbook
        .hide_tools
        .iter()
        .map(|tool| format!("The tool {tool} is hidden."));
    playbook
        .instructions
        .lines()
        .map(str::to_owned)
        .chain(hidden)
        .collect()
}

fn chart<'a>(
    title: &'a str,
    better: Better,
    arms: [(&str, &Scores); 2],
    figure: fn(&Scores) -> f64,
) -> BarChart<'a> {
    let bars = arms.iter().enumerate().map(|(index, (name, scores))| Bar {
        label: (*name).to_owned(),
        colour: Colour(index),
        value: Some(figure(scores)),
        text: rounded(figure(scores)),
    });
    BarChart {
        title,
        meaning: "The mean over the held-out cases, which had no say in the search.",
        better: Some(better),
        scale: Scale::Number,
        unit: "for each run",
        groups: vec![BarGroup {
            label: String::new(),
            bars: bars.collect(),
        }],
    }
}
