//! A rollout is one run of the user's command on one case, under one playbook.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;

use crate::budget::Budget;
use crate::command::{self, Ending};
use crate::scores::{Score, Scores};
use crate::search::Options;
use crate::server::{Server, StoredRun, new_run_name};

/// A shell exits with these if it cannot run a command, or cannot find it.
const NOT_RUN: [i32; 2] = [126, 127];

/// Harnesses want some key, and a provider's own must not be sent here.
const NO_KEY: &str = "unused";

/// A request whose client was killed gets its cost once the server has noticed that.
const SETTLING_PAUSE: Duration = Duration::from_millis(100);
const SETTLING_TRIES: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The run is stored with its reward, for a model to read.
    Training,
    /// The run is deleted, so that neither a later proposal nor recall can learn its answer.
    Testing,
}

pub(crate) struct Runner<'a> {
    server: &'a Server,
    options: &'a Options,
    /// The runs that have begun, and are neither scored for training nor deleted yet.
    open_runs: RefCell<BTreeSet<String>>,
    pub(crate) timeouts: Cell<usize>,
    pub(crate) unanswered: Cell<usize>,
}

struct Rollout {
    position: usize,
    score: Score,
    /// Why no model has answered it, if none has.
    fault: Option<anyhow::Error>,
}

impl<'a> Runner<'a> {
    pub(crate) fn new(server: &'a Server, options: &'a Options) -> Self {
        Self {
            server,
            options,
            open_runs: RefCell::default(),
            timeouts: Cell::default(),
            unanswered: Cell::default(),
        }
    }

    /// Returns `None` if the budget has run out first. What is under way is always waited for.
    pub(crate) async fn run_all(
        &self,
        cases: &[String],
        playbook: &str,
        purpose: Purpose,
        budget: &mut Budget,
    ) -> anyhow::Result<Option<Scores>> {
        let mut waiting = cases.iter().enumerate();
        let mut under_way = FuturesUnordered::new();
        let mut finished = Vec::new();
        let mut failure = None;
        loop {
            while failure.is_none()
                && under_way.len() < self.options.jobs
                && budget.allows_another_beside(under_way.len())
                && let Some((position, case)) = waiting.next()
            {
                under_way.push(self.run(position, case, playbook, purpose));
            }
            let Some(rollout) = under_way.next().await else {
                break;
            };
            let taken = rollout.and_then(|it| take(it, &mut finished, cases.len(), budget));
            failure = failure.or(taken.err());
        }
        if let Some(error) = failure {
            return Err(error);
        }
        finished.sort_by_key(|rollout| rollout.position);
        let scores = Scores(finished.into_iter().map(|rollout| rollout.score).collect());
        Ok((scores.0.len() == cases.len()).then_some(scores))
    }

    /// Deletes the runs that an error or an interruption has cut short, and pays for them.
    pub(crate) async fn clean_up(&self, budget: &mut Budget) -> anyhow::Result<()> {
        for run in self.open_runs.take() {
            if let Some(stored) = self.settled(&run).await? {
                self.server.delete_run(&run).await?;
                budget.pay_for_rollout(stored.cost_usd.or(Some(0.0)))?;
            }
        }
        Ok(())
    }

    async fn run(
        &self,
        position: usize,
        case: &str,
        playbook: &str,
        purpose: Purpose,
    ) -> anyhow::Result<Rollout> {
        let run = new_run_name();
        self.open_runs.borrow_mut().insert(run.clone());
        let ending = self.run_command(&run, case, playbook).await?;
        let stored = self.settled(&run).await?;
        let fault = fault_of(stored.as_ref(), &ending);
        if ending.status.is_none() {
            self.timeouts.update(|count| count + 1);
        } else if fault.is_some() {
            self.unanswered.update(|count| count + 1);
        }

        let stored = stored.unwrap_or_else(StoredRun::empty);
        let succeeded = fault.is_none() && ending.status.is_some_and(|status| status.success());
        let reward = stored.reward.unwrap_or(f64::from(succeeded));
        if purpose == Purpose::Testing || fault.is_some() {
            self.server.delete_run(&run).await?;
        } else if stored.reward.is_none() {
            let note = match ending.status {
                Some(_) => &ending.output,
                None => "The run took too long, and was stopped.",
            };
            self.server.score(&run, reward, note).await?;
        }
        self.open_runs.borrow_mut().remove(&run);

        let case = &case[..case.floor_char_boundary(80)];
        Ok(Rollout {
            position,
            score: Score {
                run,
                reward,
                tokens: stored.input_tokens + stored.output_tokens,
                cost_usd: stored.cost_usd,
            },
            fault: fault.map(|fault| {
                anyhow!(
                    "for the case {case:?}, {fault}, and wrote {:?}",
                    ending.output
                )
            }),
        })
    }

    async fn run_command(&self, run: &str, case: &str, playbook: &str) -> anyhow::Result<Ending> {
        let url = self.server.url_of_run(run, playbook);
        let key = self.server.key.as_deref().unwrap_or(NO_KEY);
        let variables = [
            ("REFLEXD_CASE", case),
            ("REFLEXD_RUN", run),
            ("REFLEXD_URL", &url),
            ("REFLEXD_API_KEY", key),
            ("OPENAI_BASE_URL", &format!("{url}/v1")),
            ("OPENAI_API_KEY", key),
            ("ANTHROPIC_BASE_URL", &url),
            ("ANTHROPIC_API_KEY", key),
        ];
        let ending = command::run(&self.options.command, &variables, self.options.timeout).await;
        let ending = ending.context("cannot run --eval")?;
        let code = ending.status.and_then(|status| status.code());
        let has_run = code.is_none_or(|code| !NOT_RUN.contains(&code));
        ensure!(has_run, "the shell could not run --eval: {}", ending.output);
        Ok(ending)
    }

    async fn settled(&self, run: &str) -> anyhow::Result<Option<StoredRun>> {
        for _ in 0..SETTLING_TRIES {
            match self.server.run(run).await? {
                Some(stored) if stored.has_step_that_is("unfinished") => {
                    sleep(SETTLING_PAUSE).await
                }
                stored => return Ok(stored),
            }
        }
        Err(anyhow!(
            "a request of the run {run} goes on, although --eval has ended"
        ))
    }
}

/// A rollout without an answer counts as failed. If it is the first, or most are so, something is
/// broken that says nothing of the playbook.
fn take(
    rollout: Rollout,
    finished: &mut Vec<Rollout>,
    cases: usize,
    budget: &mut Budget,
) -> anyhow::Result<()> {
    budget.pay_for_rollout(rollout.score.cost_usd)?;
    let faults = finished.iter().filter(|each| each.fault.is_some()).count();
    match rollout.fault {
        Some(fault) if budget.rollouts == 1 || 2 * faults >= cases => Err(fault),
        _ => {
            finished.push(rollout);
            Ok(())
        }
    }
}

fn fault_of(stored: Option<&StoredRun>, ending: &Ending) -> Option<&'static str> {
    match (stored, ending.status) {
        (Some(stored), _) if stored.has_step_that_is("answered") => None,
        (_, None) => Some("--eval ran into --timeout before any answer"),
        (Some(_), _) => Some("--eval got no answer to its requests"),
        (None, _) => Some(
            "--eval has sent no request to $OPENAI_BASE_URL, $ANTHROPIC_BASE_URL or $REFLEXD_URL",
        ),
    }
}
