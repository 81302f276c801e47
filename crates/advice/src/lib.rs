//! Finds what a harness wastes, and what that costs.
//!
//! Each task's runs are read once, a `step` at a time, by detectors of five kinds: faults of the
//! `cache`, unused `tools`, wasted `calls`, turns that are `decisions`, and `routes` that pay for
//! nothing. The `ledger` adds what no run shows. Each gives a `finding`.
//!
//! This crate asks no model. It is internal to reflexd, and its interface may change in any
//! release.

mod cache;
mod calls;
mod decisions;
mod divergence;
mod finding;
mod ledger;
mod routes;
mod step;
mod text;
mod tools;

use reflexd_cascade::LedgerReader;
use reflexd_experience::{RunFilter, RunReader, RunSummary, StoreError};
use serde::Serialize;

use crate::cache::CacheFaults;
use crate::calls::Calls;
use crate::decisions::Decisions;
use crate::finding::Finding;
use crate::routes::Routes;
use crate::step::Step;
use crate::tools::UnusedTools;

/// Clients depend on the names of these fields.
#[derive(Default, Serialize)]
pub struct Advice {
    runs: usize,
    steps: usize,
    damaged_runs: Vec<String>,
    /// The most dollars come first, and then the most tokens.
    findings: Vec<Finding>,
}

/// It is shown the runs of one task, oldest first.
trait Detector {
    fn observe(&mut self, step: &Step<'_>);

    fn end_run(&mut self, _run: &RunSummary) {}

    fn findings(&self) -> Vec<Finding>;
}

impl Advice {
    /// Reads the latest runs, up to `limit`.
    pub fn on_runs(reader: &RunReader, filter: &RunFilter, limit: u32) -> Result<Self, StoreError> {
        let mut runs = reader.list(filter, limit)?;
        runs.sort_by(|a, b| (&a.key, &a.task, a.number).cmp(&(&b.key, &b.task, b.number)));

        let mut advice = Self::default();
        for task in runs.chunk_by(|a, b| a.key == b.key && a.task == b.task) {
            advice.study_task(reader, task);
        }
        Ok(advice.sorted())
    }

    pub fn with_ledger(mut self, reader: &LedgerReader) -> Result<Self, StoreError> {
        self.findings.extend(ledger::findings(reader)?);
        Ok(self.sorted())
    }

    pub fn has_runs(&self) -> bool {
        self.runs > 0
    }

    fn study_task(&mut self, reader: &RunReader, runs: &[RunSummary]) {
        let mut detectors: [Box<dyn Detector>; 5] = [
            Box::new(CacheFaults::default()),
            Box::new(UnusedTools::default()),
            Box::new(Calls::default()),
            Box::new(Decisions::default()),
            Box::new(Routes::default()),
        ];
        for run in runs {
            self.runs += 1;
            if self.study_run(reader, run, &mut detectors).is_err() {
                self.damaged_runs.push(run.run.clone());
            }
            for detector in &mut detectors {
                detector.end_run(run);
            }
        }
        for mut finding in detectors.iter().flat_map(|detector| detector.findings()) {
            finding.key.clone_from(&runs[0].key);
            finding.task.clone_from(&runs[0].task);
            self.findings.push(finding);
        }
    }

    fn study_run(
        &mut self,
        reader: &RunReader,
        run: &RunSummary,
        detectors: &mut [Box<dyn Detector>],
    ) -> Result<(), StoreError> {
        for summary in reader.steps(run)? {
            if summary.outcome != "answered" {
                continue;
            }
            let Some(turn) = reader.turn(&summary)? else {
                continue;
            };
            self.steps += 1;
            let step = Step::new(run, summary, turn);
            for detector in &mut *detectors {
                detector.observe(&step);
            }
        }
        Ok(())
    }

    fn sorted(mut self) -> Self {
        let dollars = |finding: &Finding| finding.usd.unwrap_or_default();
        self.findings.sort_by(|a, b| {
            dollars(b)
                .total_cmp(&dollars(a))
                .then(b.tokens.cmp(&a.tokens))
        });
        self
    }
}
