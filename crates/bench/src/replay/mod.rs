//! `reflexd bench replay`: runs agents that each hold one conversation with the server.

mod agent;
mod blocks;
mod built_in;
mod chats;
mod files;
mod records;
mod summary;
pub(crate) mod task;
mod traces;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use self::agent::Agent;
use self::task::Task;
use crate::client::Client;
use crate::costs::Prices;
use crate::pace::Pace;
use crate::progress::progress_bar;
use crate::report::findings::Findings;

const DEFAULT_AGENTS: usize = 8;
const DEFAULT_TURNS: usize = 4;

/// The built-in workload is made in memory, so its size has a limit.
const MAX_BUILT_IN_REQUESTS: usize = 1 << 20;

/// Every salt has six digits, so that the prompts of all runs are equally long.
const SALTS: Range<u64> = 100_000..1_000_000;

#[derive(Args, Serialize)]
#[group(id = "workload")]
pub struct Options {
    /// Chats, block-hash traces, recorded requests or `journal --trajectories`, as JSON or lines of
    /// it [default: built in]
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

    /// Send the prompts as they are, so that an earlier run's cache counts
    /// [default: they start with a random mark]
    #[arg(long)]
    warm: bool,
}

impl Options {
    /// The files that it reads, which no output may overwrite.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.file.iter().chain(&self.tools).cloned().collect()
    }

    pub(crate) fn load_tasks(&self) -> anyhow::Result<Vec<Task>> {
        if self.file.is_empty() {
            return self.built_in_tasks();
        }

        let tools = match &self.tools {
            Some(path) => files::read_tools(path).with_context(|| path.display().to_string())?,
            None => Value::Null,
        };
        let mut tasks = Vec::new();
        for (file_index, path) in self.file.iter().enumerate() {
            let in_file = files::read_tasks(path, file_index, &tools)
                .with_context(|| path.display().to_string())?;
            tasks.extend(in_file);
        }

        if let Some(max_tasks) = self.tasks {
            tasks.truncate(max_tasks.get());
        }
        if let Some(max_turns) = self.turns {
            for task in &mut tasks {
                task.truncate(max_turns.get());
            }
        }
        Ok(tasks)
    }

    fn built_in_tasks(&self) -> anyhow::Result<Vec<Task>> {
        let tasks = self.tasks.map_or(DEFAULT_AGENTS, NonZeroUsize::get);
        let turns = self.turns.map_or(DEFAULT_TURNS, NonZeroUsize::get);
        ensure!(
            tasks.saturating_mul(turns) <= MAX_BUILT_IN_REQUESTS,
            "--tasks times --turns may be at most {MAX_BUILT_IN_REQUESTS}"
        );
        Ok(built_in::tasks(tasks, turns))
    }

    pub(crate) async fn run(&self, client: &Client, prices: Prices, tasks: &[Task]) -> Findings {
        let salt = if self.warm {
            None
        } else {
            Some(fastrand::u64(SALTS))
        };
        let agent = Agent {
            client,
            progress: progress_bar(tasks.iter().map(Vec::len).sum()),
            salt,
            shrink: self.shrink.get(),
            output_tokens: self.output_tokens,
            natural_ends: self.natural_ends,
        };
        let pace = self.pace.with_default_concurrency(DEFAULT_AGENTS);
        let (outcomes, wall) = pace.run(tasks.iter().map(|task| agent.run(task))).await;

        let mut findings = Findings::new("replay", self);
        findings.workload["concurrency"] = json!(pace.concurrency);
        findings.rows.push(summary::row(&outcomes, wall, prices));
        findings.add_errors(outcomes.into_iter().filter_map(|outcome| outcome.error));
        findings
    }
}
