//! Writes runs as JSON lines, for a trainer or for a replay.

mod rl;
mod trajectories;
mod trl;

use std::io::{self, Write};
use std::str::FromStr;

use reflexd_database::StoreError;
use serde::Serialize;

use self::rl::Rollout;
use crate::reader::{RunFilter, RunReader, RunSummary, StepSummary};
use crate::selection::Selection;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExportFormat {
    Sft,
    Dpo,
    Rl,
}

impl FromStr for ExportFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "sft" => Ok(Self::Sft),
            "dpo" => Ok(Self::Dpo),
            "rl" => Ok(Self::Rl),
            _ => Err("must be sft, dpo or rl"),
        }
    }
}

/// Whose replies may be trained on.
#[derive(Default)]
pub struct Tiers {
    /// If there are any, only these count.
    pub chosen: Vec<String>,
    /// The upstreams that have `learn = false` now. A step knows what held when it was answered.
    pub barred: Vec<String>,
}

impl Tiers {
    fn admits(&self, step: &StepSummary) -> bool {
        let Some(tier) = &step.tier else {
            return false;
        };
        let is_chosen = self.chosen.contains(tier);
        // Where it is unknown what an upstream allowed, the user must ask for it by name.
        let may_learn = step.links.may_learn.unwrap_or(is_chosen);
        may_learn && !self.barred.contains(tier) && (is_chosen || self.chosen.is_empty())
    }
}

#[derive(Default)]
pub struct ExportTotals {
    /// The runs that the filter let through.
    pub runs: usize,
    pub lines: usize,
    /// The answered steps that were left out for their tier.
    pub steps_left_out: usize,
    /// The steps that came after their run's reward.
    pub unscored_steps: usize,
    /// The replies that their client did not go by.
    pub replies_not_taken: usize,
    /// The names of the runs that could not be read to their end.
    pub damaged_runs: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("cannot write the output")]
    Output(#[from] io::Error),
}

struct Export<'a, W> {
    reader: &'a RunReader,
    format: ExportFormat,
    tiers: &'a Tiers,
    /// Whether a reward says something of the lines, so that it must be for their steps.
    uses_rewards: bool,
    out: W,
    totals: ExportTotals,
}

impl RunReader {
    /// The oldest run comes first.
    pub fn export(
        &self,
        format: ExportFormat,
        filter: &RunFilter,
        tiers: &Tiers,
        out: impl Write,
    ) -> Result<ExportTotals, ExportError> {
        let mut export = Export {
            reader: self,
            format,
            tiers,
            uses_rewards: format == ExportFormat::Rl
                || filter.min_reward.is_some()
                || filter.max_reward.is_some(),
            out,
            totals: ExportTotals::default(),
        };
        for run in self.list(filter, u32::MAX)?.iter().rev() {
            export.write_run(run)?;
        }
        Ok(export.totals)
    }
}

impl<W: Write> Export<'_, W> {
    fn write_run(&mut self, run: &RunSummary) -> Result<(), ExportError> {
        self.totals.runs += 1;
        let mut steps = self.reader.steps(run)?;
        if let Some(scored) = run.scored_steps.filter(|_| self.uses_rewards) {
            self.totals.unscored_steps += steps.len().saturating_sub(scored as usize);
            steps.truncate(scored as usize);
        }
        let selection = Selection::new(&steps);
        let mut rollout = Rollout::new(run);
        for step in &steps {
            if !self.tiers.admits(step) {
                self.totals.steps_left_out += usize::from(step.tier.is_some());
                continue;
            }
            let record = match self.reader.record(step) {
                Ok(Some(record)) => record,
                Ok(None) => continue,
                Err(_) => {
                    self.totals.damaged_runs.push(run.run.clone());
                    return Ok(());
                }
            };
            let replies = selection.taken(step, &record);
            self.totals.replies_not_taken += record.outputs.choices.len() - replies.len();
            for reply in replies {
                let line = match self.format {
                    ExportFormat::Sft => trl::sft_line(run, step, &record, reply),
                    ExportFormat::Dpo => trl::dpo_line(run, step, &record, reply),
                    ExportFormat::Rl => {
                        let added = rollout.add(&record, reply);
                        added.map_err(|error| self.reader.error(error))?;
                        None
                    }
                };
                if let Some(mut line) = line {
                    if self.totals.lines == 0 {
                        trl::mark_as_free_form(&mut line);
                    }
                    self.write_line(&line)?;
                }
            }
        }
        if !rollout.is_empty() {
            self.write_line(&rollout)?;
        }
        Ok(())
    }

    fn write_line(&mut self, line: &impl Serialize) -> io::Result<()> {
        self.totals.lines += 1;
        serde_json::to_writer(&mut self.out, line)?;
        writeln!(self.out)
    }
}
