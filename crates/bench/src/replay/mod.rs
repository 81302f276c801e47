//! Agents that each hold one conversation with the server.

mod built_in;
mod chats;
mod files;
mod traces;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use indicatif::ProgressBar;
use reflexd_user_files::text_file;
use serde::Serialize;
use serde_json::{Value, json};

use self::traces::Blocks;
use super::client::{CHAT, COMPLETIONS, Client, Exchange, Fault};
use super::costs::{MILLION, Prices, Tokens};
use super::pace::{Pace, progress};
use super::report::{Figure, Findings, Row};

const USUAL_AGENTS: usize = 8;
const USUAL_TURNS: usize = 4;
const USUAL_OUTPUT_TOKENS: usize = 48;

/// Of the built-in workload, which is made in memory.
const MAX_BUILT_IN_REQUESTS: usize = 1 << 20;

#[derive(Args, Serialize)]
#[group(id = "workload")]
pub struct Options {
    /// Chats, block-hash traces, recorded requests or `journal --trajectories`, as JSON or lines of it [default: built in]
    #[arg(long, value_name = "FILE", num_args = 1..)]
    file: Vec<PathBuf>,

    /// A JSON file of tools, for the chats that list none
    #[arg(long, value_name = "FILE", requires = "file")]
    tools: Option<PathBuf>,

    /// The number of conversations [default: all in the files, or 8]
    #[arg(long, value_name = "N")]
    tasks: Option<NonZeroUsize>,

    /// The most requests of each [default: all in the files, or 4]
    #[arg(long, value_name = "N")]
    turns: Option<NonZeroUsize>,

    #[command(flatten)]
    #[serde(flatten)]
    pace: Pace,

    /// The tokens of each reply [default: as recorded, or 48]
    #[arg(long, value_name = "N")]
    output_tokens: Option<NonZeroUsize>,

    /// Let a reply end before that, for a server that refuses `ignore_eos`
    #[arg(long)]
    natural_ends: bool,

    /// Divide a trace's token counts by this, for a short context
    #[arg(long, value_name = "N", default_value = "1")]
    shrink: NonZeroUsize,

    /// Send the prompts as they are, so that an earlier run's cache counts [default: they start with a random mark]
    #[arg(long)]
    warm: bool,
}

enum Prompt {
    /// Further messages, after the task's earlier ones and the server's own replies to them.
    Next(Vec<Value>),
    /// A whole chat request.
    Recorded(Value),
    Blocks(Blocks),
}

pub(super) struct Turn {
    prompt: Prompt,
    /// The recorded reply's.
    output_tokens: Option<usize>,
}

pub(super) type Task = Vec<Turn>;

/// A task ends at its first fault.
#[derive(Default)]
struct Outcome {
    exchanges: Vec<Exchange>,
    fault: Option<Fault>,
}

fn mark_first_message(messages: &mut Value, mark: u64) {
    let Some(content) = messages.pointer_mut("/0/content") else {
        return;
    };
    let text = if content.is_array() {
        content.pointer_mut("/0/text")
    } else {
        Some(content)
    };
    if let Some(Value::String(text)) = text {
        text.insert_str(0, &format!("Run {mark}.\n"));
    }
}

impl Options {
    /// The files that it reads, which no output may overwrite.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.file.iter().chain(&self.tools).cloned().collect()
    }

    pub(super) fn tasks(&self) -> anyhow::Result<Vec<Task>> {
        let [tasks, turns] = [self.tasks, self.turns].map(|count| count.map(NonZeroUsize::get));
        if self.file.is_empty() {
            let (tasks, turns) = (tasks.unwrap_or(USUAL_AGENTS), turns.unwrap_or(USUAL_TURNS));
            anyhow::ensure!(
                tasks.saturating_mul(turns) <= MAX_BUILT_IN_REQUESTS,
                "--tasks times --turns may be at most {MAX_BUILT_IN_REQUESTS}"
            );
            return Ok(built_in::tasks(tasks, turns));
        }
        let read_tools = |path: &PathBuf| {
            let read = || anyhow::Ok(serde_json::from_str::<Value>(&text_file::read(path)?)?);
            read().with_context(|| path.display().to_string())
        };
        let tools = self
            .tools
            .as_ref()
            .map(read_tools)
            .transpose()?
            .unwrap_or_default();
        let mut all = Vec::new();
        for (number, path) in (0..).zip(&self.file) {
            all.extend(
                files::read(path, number, &tools).with_context(|| path.display().to_string())?,
            );
        }
        all.truncate(tasks.unwrap_or(usize::MAX));
        all.iter_mut()
            .for_each(|task| task.truncate(turns.unwrap_or(usize::MAX)));
        Ok(all)
    }

    pub(super) async fn run(&self, client: &Client, prices: Prices, tasks: &[Task]) -> Findings {
        let progress = progress(tasks.iter().map(Vec::len).sum());
        // Of one length, so that every run has as many tokens.
        let mark = (!self.warm).then(|| fastrand::u64(100_000..1_000_000));
        let pace = self.pace.or_concurrency(USUAL_AGENTS);
        let (outcomes, wall) = pace
            .run(
                tasks
                    .iter()
                    .map(|task| self.converse(client, task, mark, &progress)),
            )
            .await;
        let mut findings = Findings::new("replay", self);
        findings.workload["concurrency"] = json!(pace)["concurrency"].take();
        findings.rows.push(row(&outcomes, wall, prices));
        outcomes
            .into_iter()
            .filter_map(|outcome| outcome.fault)
            .for_each(|fault| findings.fail(fault));
        findings
    }

    async fn converse(
        &self,
        client: &Client,
        task: &Task,
        mark: Option<u64>,
        progress: &ProgressBar,
    ) -> Outcome {
        let (mut history, mut outcome) = (Vec::new(), Outcome::default());
        for turn in task {
            let (path, mut body) = match &turn.prompt {
                Prompt::Next(messages) => {
                    history.extend(messages.iter().cloned());
                    (CHAT, json!({"messages": history}))
                }
                Prompt::Recorded(body) => (CHAT, body.clone()),
                Prompt::Blocks(blocks) => (
                    COMPLETIONS,
                    json!({"prompt": blocks.tokens(self.shrink.get(), mark.unwrap_or(0))}),
                ),
            };
            if let Some((messages, mark)) = body.get_mut("messages").zip(mark) {
                mark_first_message(messages, mark);
            }
            let shrink = if path == COMPLETIONS {
                self.shrink.get()
            } else {
                1
            };
            let recorded = turn
                .output_tokens
                .map(|tokens| tokens.div_ceil(shrink).max(1));
            let length = self
                .output_tokens
                .map(NonZeroUsize::get)
                .or(recorded)
                .unwrap_or(USUAL_OUTPUT_TOKENS);
            match client.stream(path, body, length, self.natural_ends).await {
                Ok(exchange) => {
                    history.push(json!({"role": "assistant", "content": exchange.text}));
                    outcome.exchanges.push(exchange);
                    progress.inc(1);
                }
                Err(fault) => {
                    progress.inc((task.len() - outcome.exchanges.len()) as u64);
                    return Outcome {
                        fault: Some(fault),
                        ..outcome
                    };
                }
            }
        }
        outcome
    }
}

fn row(outcomes: &[Outcome], wall: Duration, prices: Prices) -> Row {
    let exchanges = || outcomes.iter().flat_map(|outcome| &outcome.exchanges);
    let (tokens, seconds) = (
        exchanges().map(|exchange| exchange.tokens).sum::<Tokens>(),
        wall.as_secs_f64(),
    );
    let done = outcomes
        .iter()
        .filter(|outcome| outcome.fault.is_none())
        .count() as f64;
    let mut row = Row::new("agents");
    row.set(Figure::Wall, seconds);
    row.set(Figure::Tasks, done);
    row.set(Figure::Requests, exchanges().count() as f64);
    row.set(Figure::Failures, outcomes.len() as f64 - done);
    row.set_percentiles(Figure::FIRST_TOKEN, exchanges().map(Exchange::first_token));
    row.set_median(
        Figure::OpeningFirstToken,
        outcomes
            .iter()
            .filter_map(|outcome| outcome.exchanges.first())
            .map(Exchange::first_token),
    );
    row.set_median(
        Figure::FollowUpFirstToken,
        outcomes
            .iter()
            .flat_map(|outcome| outcome.exchanges.iter().skip(1))
            .map(Exchange::first_token),
    );
    row.set_percentiles(Figure::BETWEEN_TOKENS, exchanges().flat_map(Exchange::gaps));
    row.set_median(
        Figure::TimePerToken,
        exchanges().filter_map(Exchange::time_per_token),
    );
    row.set(
        Figure::ShortReplies,
        exchanges().filter(|exchange| exchange.is_short).count() as f64,
    );
    row.set(Figure::PromptTokens, tokens.prompt as f64);
    row.set(Figure::OutputTokens, tokens.output as f64);
    row.set(Figure::HitRate, tokens.hit_rate());
    row.set(Figure::RequestRate, exchanges().count() as f64 / seconds);
    row.set(Figure::PromptRate, tokens.prompt as f64 / seconds);
    row.set(Figure::OutputRate, tokens.output as f64 / seconds);

    let fee = exchanges()
        .filter_map(|exchange| exchange.fee_usd)
        .reduce(|a, b| a + b);
    let (total, upstream) = (prices.total(wall, fee), prices.upstream(tokens));
    let millions = (tokens.prompt + tokens.output) as f64 / MILLION;
    row.set(Figure::Fee, fee);
    row.set(Figure::UsdPerMillion, total.map(|usd| usd / millions));
    row.set(
        Figure::UsdPerMillionOutput,
        total.map(|usd| usd / tokens.output as f64 * MILLION),
    );
    row.set(Figure::UsdPerTask, total.map(|usd| usd / done));
    row.set(
        Figure::UpstreamUsdPerMillion,
        upstream.map(|usd| usd / millions),
    );
    row.set(Figure::UpstreamUsdPerTask, upstream.map(|usd| usd / done));
    row
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are those worked out in `docs/bench.md`.
    #[test]
    fn costs_match_the_example_in_the_manual() {
        let task = |_| {
            let mut exchange = Exchange::default();
            exchange.tokens = Tokens {
                prompt: 95_000,
                cached: Some(90_000),
                output: 5_000,
            };
            exchange.fee_usd = Some(0.005);
            Outcome {
                exchanges: vec![exchange],
                fault: None,
            }
        };
        let prices = Prices {
            machine_usd_per_hour: Some(2.0),
            upstream_prices: "3,0.3,15".parse().ok(),
        };
        let row = row(
            &(0..10).map(task).collect::<Vec<_>>(),
            Duration::from_secs(90),
            prices,
        );
        for (figure, by_hand) in [
            (Figure::UsdPerMillion, 0.10),
            (Figure::UsdPerMillionOutput, 2.00),
            (Figure::UsdPerTask, 0.01),
            (Figure::UpstreamUsdPerMillion, 1.17),
            (Figure::UpstreamUsdPerTask, 0.117),
        ] {
            assert!(
                (row.get(figure).unwrap() - by_hand).abs() < 1e-12,
                "{figure:?}: {:?}",
                row.get(figure)
            );
        }
    }
}
