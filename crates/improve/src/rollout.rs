//! A rollout is one run of the user's command on one case, under one playbook.

use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::stream::{FuturesUnordered, StreamExt};

use crate::budget::Budget;
use crate::command::{self, Ending};
use crate::scores::{Score, Scores};
use crate::server::{Server, StoredRun};

/// A shell exits with these if it cannot run a command, or cannot find it.
const NOT_RUN: [i32; 2] = [126, 127];

/// Harnesses want some key, and a provider's own must not be sent here.
const NO_KEY: &str = "unused";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The run is stored with its reward, for a model to read.
    Training,
    /// The run is deleted, so that neither a later proposal nor recall can learn its answer.
    Testing,
}

pub(crate) struct Runner<'a> {
    pub(crate) server: &'a Server,
    pub(crate) command: &'a str,
    pub(crate) timeout: Duration,
    pub(crate) jobs: usize,
}

impl Runner<'_> {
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
                && under_way.len() < self.jobs
                && budget.allows_another_beside(under_way.len())
                && let Some((position, case)) = waiting.next()
            {
                under_way.push(async move { (position, self.run(case, playbook, purpose).await) });
            }
            let Some((position, score)) = under_way.next().await else {
                break;
            };
            match score.and_then(|score| budget.pay_for_rollout(score.cost_usd).map(|()| score)) {
                Ok(score) => finished.push((position, score)),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
        if let Some(error) = failure {
            return Err(error);
        }
        finished.sort_by_key(|&(position, _)| position);
        let scores = Scores(finished.into_iter().map(|(_, score)| score).collect());
        Ok((scores.0.len() == cases.len()).then_some(scores))
    }

    async fn run(&self, case: &str, playbook: &str, purpose: Purpose) -> anyhow::Result<Score> {
        let run = format!("improve-{:016x}", fastrand::u64(..));
        let score = self.run_as(&run, case, playbook, purpose).await;
        if purpose == Purpose::Testing || score.is_err() {
            self.server.delete_run(&run).await?;
        }
        score.with_context(|| format!("the case {:?}", &case[..case.floor_char_boundary(80)]))
    }

    async fn run_as(
        &self,
        run: &str,
        case: &str,
        playbook: &str,
        purpose: Purpose,
    ) -> anyhow::Result<Score> {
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
        let ending = command::run(self.command, &variables, self.timeout).await;
        let ending = ending.context("cannot run --eval")?;
        let stored = self.stored_run(run, &ending).await?;

        let succeeded = ending.status.is_some_and(|status| status.success());
        let reward = stored.reward.unwrap_or(f64::from(succeeded));
        if stored.reward.is_none() && purpose == Purpose::Training {
            let note = match ending.status {
                Some(_) => &ending.output,
                None => "The run took too long, and was stopped.",
            };
            self.server.score(run, reward, note).await?;
        }
        Ok(Score {
            run: run.to_owned(),
            reward,
            tokens: stored.input_tokens + stored.output_tokens,
            cost_usd: stored.cost_usd,
        })
    }

    /// A command that has never reached a model is broken, which says nothing of the playbook.
    async fn stored_run(&self, run: &str, ending: &Ending) -> anyhow::Result<StoredRun> {
        let output = &ending.output;
        let code = ending.status.and_then(|status| status.code());
        if code.is_some_and(|code| NOT_RUN.contains(&code)) {
            bail!("the shell could not run --eval: {output}");
        }
        match self.server.run(run).await? {
            Some(stored) if stored.input_tokens > 0 || ending.status.is_none() => Ok(stored),
            Some(_) => bail!(
                "the server has answered none of the requests of --eval, which wrote {output:?}"
            ),
            None => bail!(
                "--eval has sent no request to $OPENAI_BASE_URL, $ANTHROPIC_BASE_URL or \
                 $REFLEXD_URL, and wrote {output:?}"
            ),
        }
    }
}
