//! `reflexd runs`: lists, shows, deletes and exports the stored runs.

use std::fmt::Display;
use std::io::{Write, stderr};
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Args, Subcommand};
use jiff::civil::Date;
use reflexd_experience::{ExportFormat, RunFilter, RunReader, RunSummary, Runs, Tiers};
use reflexd_formatting::counted;
use reflexd_reports::{export_summary, run_body, run_report, run_table};
use serde_json::json;

use crate::runtime;
use crate::stored::{self, Location, UNWRITABLE};

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    location: Location,

    /// Take only the runs of the API key with this name
    #[arg(long, value_name = "NAME", global = true)]
    key: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// List the runs, newest first, with their steps, calls, tokens, cost and reward.
    List {
        #[command(flatten)]
        conditions: Conditions,

        /// List only this many
        #[arg(long, value_name = "N")]
        limit: Option<u32>,

        /// Write a line of JSON for each run
        #[arg(long)]
        json: bool,
    },
    /// Show a run's steps and its transcript.
    Show {
        run: String,

        /// Write them as JSON
        #[arg(long)]
        json: bool,

        /// Write all that is stored of this step as JSON, with its tokens and drafts
        #[arg(long, value_name = "N")]
        step: Option<usize>,
    },
    /// Delete runs, and erase their text.
    Delete {
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
    },
    /// Write runs as JSON lines for a trainer.
    Export {
        /// `sft` and `dpo` are for TRL, and `rl` has each run's reward and exact tokens
        #[arg(long, value_name = "sft|dpo|rl")]
        format: ExportFormat,

        #[command(flatten)]
        conditions: Conditions,

        /// Train only on the replies of `local`, or of the upstream with this name; it can be
        /// repeated
        #[arg(long, value_name = "NAME")]
        tier: Vec<String>,
    },
}

#[derive(Args)]
struct Conditions {
    /// Take only the runs of this task
    #[arg(long, value_name = "NAME")]
    task: Option<String>,

    /// Take only the runs with at least this reward
    #[arg(long, value_name = "NUMBER", value_parser = reward, allow_negative_numbers = true)]
    min_reward: Option<f64>,

    /// Take only the runs with at most this reward
    #[arg(long, value_name = "NUMBER", value_parser = reward, allow_negative_numbers = true)]
    max_reward: Option<f64>,

    /// Leave out the runs that have had no step or reward since this UTC day
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,
}

/// SQLite would take a NaN for no condition at all.
fn reward(text: &str) -> Result<f64, &'static str> {
    let number = text.parse::<f64>().ok().filter(|number| !number.is_nan());
    number.ok_or("must be a number")
}

impl Conditions {
    fn into_filter(self, key: Option<String>) -> RunFilter {
        RunFilter {
            key,
            task: self.task,
            min_reward: self.min_reward,
            max_reward: self.max_reward,
            since: self.since,
            ..RunFilter::default()
        }
    }
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let folder = arguments.location.folder()?;
    let Some(reader) = RunReader::open(&folder)? else {
        bail!(
            "{} has no runs; serve with --store-trajectories, \
             or name the server's folder with --state-dir",
            folder.display()
        );
    };
    let key = arguments.key;
    match arguments.action {
        Action::List {
            conditions,
            limit,
            json,
        } => {
            let runs = reader.list(&conditions.into_filter(key), limit.unwrap_or(u32::MAX))?;
            if json {
                print_lines(runs.iter().map(|run| json!(run)))
            } else {
                print_lines(run_table(&runs).trim_end().lines())
            }
        }
        Action::Show { run, json, step } => {
            let run = find(&reader, &run, key)?;
            match step {
                Some(number) => show_step(&reader, &run, number),
                None => show(&reader, &run, json),
            }
        }
        Action::Delete { runs } => {
            // All are looked up first, so that a slip in one name deletes nothing.
            let found = runs.iter().map(|run| find(&reader, run, key.clone()));
            delete(&folder, found.collect::<Result<_, _>>()?)
        }
        Action::Export {
            format,
            conditions,
            tier,
        } => {
            check_names(&reader, conditions.task.as_deref(), &tier)?;
            let tiers = Tiers {
                chosen: tier,
                barred: barred_upstreams(&arguments.location)?,
            };
            export(&reader, format, &conditions.into_filter(key), &tiers)
        }
    }
}

fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> anyhow::Result<()> {
    stored::print(|out| {
        for line in lines {
            writeln!(out, "{line}").context(UNWRITABLE)?;
        }
        Ok(())
    })
}

fn find(reader: &RunReader, name: &str, key: Option<String>) -> anyhow::Result<RunSummary> {
    let filter = RunFilter {
        key,
        run: Some(name.to_owned()),
        ..RunFilter::default()
    };
    let mut found = reader.list(&filter, u32::MAX)?;
    if found.len() > 1 {
        let keys: Vec<&str> = found.iter().map(|run| run.key.as_str()).collect();
        bail!("each of the keys {keys:?} has a run {name:?}; choose one with --key");
    }
    found
        .pop()
        .ok_or_else(|| anyhow!("there is no run {name:?}; `reflexd runs list` names them"))
}

fn show(reader: &RunReader, run: &RunSummary, as_json: bool) -> anyhow::Result<()> {
    let steps = reader.steps(run)?;
    let text = reader.text(run, &steps)?;
    if as_json {
        print_lines([run_body(run, &steps, Some(&text))])
    } else {
        print_lines([run_report(run, &steps, &text).trim_end()])
    }
}

fn show_step(reader: &RunReader, run: &RunSummary, number: usize) -> anyhow::Result<()> {
    let steps = reader.steps(run)?;
    let Some(step) = number.checked_sub(1).and_then(|index| steps.get(index)) else {
        bail!("--step must be from 1 to {}", steps.len());
    };
    let in_full = reader.step_in_full(step)?;
    print_lines([in_full.context("that step has not finished")?])
}

fn delete(folder: &Path, runs: Vec<RunSummary>) -> anyhow::Result<()> {
    let store = Runs::open(folder)?;
    let mut count = 0;
    runtime::single_threaded()?.block_on(async {
        for run in runs {
            let deleted = store.delete(run.key, run.run).await;
            count += usize::from(deleted.map_err(|error| anyhow!(error.message))?);
        }
        store.close().await;
        anyhow::Ok(())
    })?;
    print_lines([format!("Deleted {}.", counted(count, "run"))])
}

/// A slip in a name would otherwise give an empty file, which a script would go on to train on.
fn check_names(reader: &RunReader, task: Option<&str>, tiers: &[String]) -> anyhow::Result<()> {
    if let Some(task) = task {
        let of_the_task = RunFilter {
            task: Some(task.to_owned()),
            ..RunFilter::default()
        };
        ensure!(
            !reader.list(&of_the_task, 1)?.is_empty(),
            "no run has the task {task:?}; `reflexd runs list` names them"
        );
    }
    for tier in tiers {
        ensure!(
            reader.knows_tier(tier)?,
            "no step was answered by the tier {tier:?}; \
             a tier is an upstream, or `local` for all local models and adapters"
        );
    }
    Ok(())
}

/// The upstreams that the config file keeps from being learned from.
fn barred_upstreams(location: &Location) -> anyhow::Result<Vec<String>> {
    let upstreams = location.settings()?.map(|settings| settings.upstreams);
    let mut names = Vec::new();
    for mut config in upstreams.unwrap_or_default() {
        if config.learn == Some(false) {
            let resolved = config.resolve();
            resolved.map_err(|problem| anyhow!("an upstream with learn = false: {problem}"))?;
            names.push(config.name);
        }
    }
    Ok(names)
}

fn export(
    reader: &RunReader,
    format: ExportFormat,
    filter: &RunFilter,
    tiers: &Tiers,
) -> anyhow::Result<()> {
    stored::print(|out| {
        let totals = reader.export(format, filter, tiers, &mut *out)?;
        out.flush().context(UNWRITABLE)?;

        writeln!(stderr(), "{}", export_summary(&totals))?;
        ensure!(
            totals.damaged_runs.is_empty(),
            "the runs {:?} cannot be read, so they are missing or cut short; \
             if they are damaged, `reflexd runs delete` removes them",
            totals.damaged_runs
        );
        Ok(())
    })
}
