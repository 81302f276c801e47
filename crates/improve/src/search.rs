//! Proposes and tries playbooks round after round, and tests the best on cases that had no say.

use std::time::Duration;

use anyhow::Context;
use reflexd_formatting::{counted, dollars, rounded};

use crate::budget::Budget;
use crate::cases::Cases;
use crate::playbook::Playbook;
use crate::report::{Outcome, Report, Round};
use crate::rollout::{Purpose, Runner};
use crate::scores::Scores;
use crate::server::Server;

/// These give about as many failures as a model reads for one proposal.
const TRAINING_RUNS_PER_ROUND: usize = 24;

pub struct Options {
    pub command: String,
    pub model: Option<String>,
    /// Without one, the search starts from the playbook in force.
    pub from: Option<String>,
    pub rounds: usize,
    pub budget_usd: f64,
    pub timeout: Duration,
    pub jobs: usize,
}

struct Search<'a> {
    runner: Runner<'a>,
    cases: &'a Cases,
    options: &'a Options,
    budget: Budget,
    start: String,
    /// Each builds on the one before it.
    kept: Vec<Playbook>,
    rounds: Vec<Round>,
}

/// `progress` gets a line for each stage.
pub async fn search(
    server: &Server,
    cases: &Cases,
    options: &Options,
    progress: impl Fn(&str),
) -> anyhow::Result<Report> {
    let mut search = Search {
        runner: Runner {
            server,
            command: &options.command,
            timeout: options.timeout,
            jobs: options.jobs,
        },
        cases,
        options,
        budget: Budget::new(options.budget_usd),
        start: server.resolve(options.from.as_deref()).await?,
        kept: Vec::new(),
        rounds: Vec::new(),
    };
    let validation = counted(cases.validation.len(), "validation case");
    progress(&format!("Trying {} on {validation}.", search.start));
    let mut best = search.baseline().await?;
    progress(&format!("Its reward is {}.", rounded(best.reward())));

    while search.rounds.len() < options.rounds {
        let Some(round) = search.round(&mut best).await? else {
            break;
        };
        progress(&format!(
            "Round {}: {}",
            search.rounds.len() + 1,
            round.summary()
        ));
        search.rounds.push(round);
    }
    let outcome = search.conclude().await?;
    Ok(Report {
        task: server.task.clone(),
        start: search.start,
        case_counts: [&cases.training, &cases.validation, &cases.held_out].map(Vec::len),
        ran_out_of_budget: search.rounds.len() < options.rounds,
        rounds: search.rounds,
        outcome,
        rollouts: search.budget.rollouts,
        spent_usd: search.budget.spent_usd,
        budget_usd: options.budget_usd,
    })
}

impl Search<'_> {
    async fn test(&mut self, cases: &[String], playbook: &str) -> anyhow::Result<Option<Scores>> {
        self.runner
            .run_all(cases, playbook, Purpose::Testing, &mut self.budget)
            .await
    }

    async fn baseline(&mut self) -> anyhow::Result<Scores> {
        let scores = self
            .test(&self.cases.validation, &self.start.clone())
            .await?;
        scores.with_context(|| {
            format!(
                "--budget-usd does not cover the {} validation cases, of which {} have cost {}",
                self.cases.validation.len(),
                self.budget.rollouts,
                dollars(self.budget.spent_usd),
            )
        })
    }

    /// Returns `None` if the budget does not cover the round and the final test.
    async fn round(&mut self, best: &mut Scores) -> anyhow::Result<Option<Round>> {
        let cases = self.cases;
        let size = TRAINING_RUNS_PER_ROUND.min(cases.training.len());
        if !self
            .budget
            .covers(size + cases.validation.len() + 2 * cases.held_out.len())
        {
            return Ok(None);
        }
        let base = self
            .kept
            .last()
            .map_or(self.start.clone(), Playbook::full_name);
        let next_cases = cases.training.iter().cycle().skip(size * self.rounds.len());
        let batch: Vec<String> = next_cases.take(size).cloned().collect();
        let training = self
            .runner
            .run_all(&batch, &base, Purpose::Training, &mut self.budget);
        let Some(training) = training.await? else {
            return Ok(None);
        };

        let server = self.runner.server;
        let runs: Vec<String> = training.0.into_iter().map(|score| score.run).collect();
        let proposal = server
            .propose(self.options.model.as_deref(), Some(&base), &runs)
            .await?;
        self.budget.pay_for_proposal(proposal.cost_usd)?;
        let Some(playbook) = proposal.playbook else {
            return Ok(Some(Round::NothingNew));
        };
        let Some(scores) = self.test(&cases.validation, &playbook.full_name()).await? else {
            return Ok(None);
        };

        let comparison = scores.beside(best);
        let is_kept = scores.beats(best);
        if is_kept {
            *best = scores;
            self.kept.push(playbook.clone());
        } else {
            let reason = format!("In validation it had {comparison}.");
            server.reject(&playbook.full_name(), Some(&reason)).await?;
        }
        Ok(Some(Round::Tried {
            playbook: Box::new(playbook),
            comparison,
            is_kept,
        }))
    }

    async fn conclude(&mut self) -> anyhow::Result<Outcome> {
        let Some(playbook) = self.kept.last().cloned() else {
            return Ok(Outcome::NothingBetter);
        };
        let held_out = &self.cases.held_out;
        let Some(before) = self.test(held_out, &self.start.clone()).await? else {
            return Ok(Outcome::Untested(playbook));
        };
        let Some(after) = self.test(held_out, &playbook.full_name()).await? else {
            return Ok(Outcome::Untested(playbook));
        };

        let server = self.runner.server;
        let reason = format!("Held out, {} had {}.", playbook.name, after.beside(&before));
        if after.beats(&before) {
            server.accept(&playbook.full_name(), Some(&reason)).await?;
        } else {
            for each in &self.kept {
                server.reject(&each.full_name(), Some(&reason)).await?;
            }
        }
        Ok(Outcome::Tested {
            playbook,
            before,
            after,
        })
    }
}
