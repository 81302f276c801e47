//! Proposes and tries playbooks round after round, and tests the best on cases that had no say.

use std::time::Duration;

use anyhow::{Context, anyhow};
use reflexd_formatting::{counted, dollars, rounded};

use crate::budget::Budget;
use crate::cases::Cases;
use crate::playbook::Playbook;
use crate::report::{Outcome, Report, Round};
use crate::rollout::{Purpose, Runner};
use crate::scores::Scores;
use crate::server::{PLAIN, Server};

/// These give about as many failures as a model reads for one proposal.
const TRAINING_RUNS_PER_ROUND: usize = 24;

/// The search ends after this many rounds in a row without a proposal.
const MAX_EMPTY_ROUNDS: usize = 2;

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
    server: &'a Server,
    cases: &'a Cases,
    options: &'a Options,
    runner: Runner<'a>,
    budget: Budget,
    /// The full names of the playbook that the result must beat, and of the first to be changed.
    in_force: String,
    start: String,
    /// Each proposal builds on the one before it.
    kept: Vec<Playbook>,
    rounds: Vec<Round>,
    /// The budget that one more round would have needed, if that has ended the rounds.
    needed_usd: Option<f64>,
}

/// `progress` gets a line for each stage. Once anything has been run, an error or an `interruption`
/// still gives a report.
pub async fn search(
    server: &Server,
    cases: &Cases,
    options: &Options,
    progress: impl Fn(&str),
    interruption: impl Future<Output = ()>,
) -> anyhow::Result<Report> {
    let mut search = Search::new(server, cases, options).await?;
    let ending = tokio::select! {
        ending = search.run(progress) => ending,
        () = interruption => Err(anyhow!("it was interrupted")),
    };
    // If the server is gone, the first error says so too.
    let cleaning = search.runner.clean_up(&mut search.budget).await;
    let outcome = match ending.and_then(|outcome| cleaning.map(|()| outcome)) {
        Ok(outcome) => outcome,
        Err(cause) if search.budget.rollouts <= 1 => return Err(cause),
        Err(cause) => Outcome::Stopped(cause),
    };
    Ok(Report {
        task: server.task.clone(),
        in_force: search.in_force,
        best: search.kept.pop(),
        outcome,
        case_counts: [&cases.training, &cases.validation, &cases.held_out].map(Vec::len),
        rounds: search.rounds,
        needed_usd: search.needed_usd,
        rollouts: search.budget.rollouts,
        timeouts: search.runner.timeouts.get(),
        unanswered: search.runner.unanswered.get(),
        spent_usd: search.budget.spent_usd,
        budget_usd: options.budget_usd,
    })
}

impl<'a> Search<'a> {
    async fn new(
        server: &'a Server,
        cases: &'a Cases,
        options: &'a Options,
    ) -> anyhow::Result<Self> {
        server.check_model(options.model.as_deref()).await?;
        let playbooks = server.playbooks().await?;
        let in_force = playbooks.iter().find(|each| each.is_promoted());
        let start = match options.from.as_deref() {
            None => in_force,
            Some(PLAIN) => None,
            Some(name) => {
                let found = playbooks.iter().rfind(|each| each.answers_to(name));
                Some(found.with_context(|| format!("the task has no playbook {name:?}"))?)
            }
        };
        let full_name =
            |playbook: Option<&Playbook>| playbook.map_or(PLAIN.into(), Playbook::full_name);
        Ok(Self {
            server,
            cases,
            options,
            runner: Runner::new(server, options),
            budget: Budget::new(options.budget_usd),
            in_force: full_name(in_force),
            start: full_name(start),
            // A proposal that an earlier search has left still needs its test.
            kept: start
                .filter(|it| it.is_proposed())
                .cloned()
                .into_iter()
                .collect(),
            rounds: Vec::new(),
            needed_usd: None,
        })
    }

    async fn run(&mut self, progress: impl Fn(&str)) -> anyhow::Result<Outcome> {
        let cases = self.cases;
        let validation = counted(cases.validation.len(), "validation case");
        progress(&format!("Trying {} on {validation}.", self.start));
        let mut best = self.test(&cases.validation, &self.start.clone()).await?;
        progress(&format!("Its reward is {}.", rounded(best.reward())));

        let batch_size = TRAINING_RUNS_PER_ROUND.min(cases.training.len());
        while self.rounds.len() < self.options.rounds && !self.has_run_dry() {
            let rollouts = batch_size + cases.validation.len() + 2 * cases.held_out.len();
            let forecast = self.budget.forecast(rollouts);
            if forecast > self.options.budget_usd {
                self.needed_usd = Some(forecast);
                break;
            }
            let round = self.round(batch_size, &mut best).await?;
            progress(&format!(
                "Round {}: {}",
                self.rounds.len() + 1,
                round.summary()
            ));
            self.rounds.push(round);
        }
        self.conclude().await
    }

    fn has_run_dry(&self) -> bool {
        let latest = self.rounds.iter().rev();
        latest
            .take_while(|round| matches!(round, Round::Empty(_)))
            .count()
            >= MAX_EMPTY_ROUNDS
    }

    async fn test(&mut self, cases: &[String], playbook: &str) -> anyhow::Result<Scores> {
        self.run_all(cases, playbook, Purpose::Testing).await
    }

    async fn run_all(
        &mut self,
        cases: &[String],
        playbook: &str,
        purpose: Purpose,
    ) -> anyhow::Result<Scores> {
        let scores = self
            .runner
            .run_all(cases, playbook, purpose, &mut self.budget)
            .await?;
        let spent = dollars(self.budget.spent_usd);
        scores
            .with_context(|| format!("--budget-usd does not cover another rollout, after {spent}"))
    }

    async fn round(&mut self, batch_size: usize, best: &mut Scores) -> anyhow::Result<Round> {
        let cases = self.cases;
        let base = self
            .kept
            .last()
            .map_or(self.start.clone(), Playbook::full_name);
        let next_cases = cases
            .training
            .iter()
            .cycle()
            .skip(batch_size * self.rounds.len());
        let batch: Vec<String> = next_cases.take(batch_size).cloned().collect();
        let training = self.run_all(&batch, &base, Purpose::Training).await?;

        let runs: Vec<String> = training.0.into_iter().map(|score| score.run).collect();
        let model = self.options.model.as_deref();
        let proposal = self.server.propose(model, Some(&base), &runs).await?;
        self.budget.pay_for_proposal(proposal.cost_usd)?;
        let Some(playbook) = proposal.playbook else {
            return Ok(Round::Empty(proposal.cause.unwrap_or_default()));
        };

        let scores = self.test(&cases.validation, &playbook.full_name()).await?;
        let comparison = scores.beside(best);
        let is_kept = scores.beats(best);
        if is_kept {
            *best = scores;
            self.kept.push(playbook.clone());
        } else {
            let reason = format!("In validation it had {comparison}.");
            self.server
                .reject(&playbook.full_name(), Some(&reason))
                .await?;
        }
        Ok(Round::Tried {
            playbook: Box::new(playbook),
            comparison,
            is_kept,
        })
    }

    async fn conclude(&mut self) -> anyhow::Result<Outcome> {
        let Some(playbook) = self.kept.last().cloned() else {
            return Ok(Outcome::NothingBetter);
        };
        let held_out = &self.cases.held_out;
        let before = self.test(held_out, &self.in_force.clone()).await?;
        let after = self.test(held_out, &playbook.full_name()).await?;

        let reason = format!("Held out, {} had {}.", playbook.name, after.beside(&before));
        if after.beats(&before) {
            self.server
                .accept(&playbook.full_name(), Some(&reason))
                .await?;
        } else {
            for each in &self.kept {
                self.server.reject(&each.full_name(), Some(&reason)).await?;
            }
        }
        Ok(Outcome::Tested { before, after })
    }
}
