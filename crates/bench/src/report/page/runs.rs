//! Sorts the runs on a page by their mode, and answers simple questions about each.

use reflexd_formatting::Colour;

use crate::report::Report;
use crate::report::comparison::{differing_options, run_names};
use crate::report::figures::Figure;
use crate::report::row::{Row, UPSTREAM_ONLY};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Raw,
    Replay,
    Decisions,
    /// A later release may save another mode in the same format.
    Unknown,
}

/// All the runs of one mode.
pub(super) struct Benchmark<'a> {
    pub(super) mode: Mode,
    pub(super) runs: Vec<Run<'a>>,
}

pub(super) struct Run<'a> {
    pub(super) name: String,
    pub(super) colour: Colour,
    pub(super) report: &'a Report,
}

pub(super) fn benchmarks(reports: &[Report]) -> Vec<Benchmark<'_>> {
    let names = run_names(reports);
    let mut benchmarks: Vec<Benchmark<'_>> = Vec::new();
    for (report, name) in reports.iter().zip(&names) {
        // Colours go by name, so that a server keeps its colour from one mode to the next.
        let first_alike = names.iter().take_while(|other| *other != name).count();
        let run = Run {
            name: name.clone(),
            colour: Colour(first_alike),
            report,
        };
        let mode = Mode::named(&report.findings.mode);
        match benchmarks.iter_mut().find(|other| other.mode == mode) {
            Some(benchmark) => benchmark.runs.push(run),
            None => benchmarks.push(Benchmark {
                mode,
                runs: vec![run],
            }),
        }
    }
    benchmarks
}

impl Mode {
    fn named(name: &str) -> Self {
        match name {
            "raw" => Self::Raw,
            "replay" => Self::Replay,
            "decisions" => Self::Decisions,
            _ => Self::Unknown,
        }
    }

    /// What succeeds or fails as a whole.
    pub(super) fn task(self) -> &'static str {
        match self {
            Self::Raw => "case",
            Self::Replay => "conversation",
            Self::Decisions => "decision",
            Self::Unknown => "task",
        }
    }

    /// The options that may differ between runs whose figures can still be compared.
    fn free_options(self) -> &'static [&'static str] {
        match self {
            Self::Raw => &["depth", "batch", "runs"],
            Self::Replay => &["natural_ends"],
            Self::Decisions => &["route", "model", "against"],
            Self::Unknown => &[],
        }
    }

    /// The flags in which these runs were given different work.
    pub(super) fn differing_flags(self, runs: &[&Run<'_>]) -> Vec<String> {
        let mut flags = Vec::new();
        for run in runs {
            for option in differing_options(runs[0].report, run.report) {
                let flag = format!("--{}", option.replace('_', "-"));
                if !self.free_options().contains(&option) && !flags.contains(&flag) {
                    flags.push(flag);
                }
            }
        }
        flags
    }
}

impl Run<'_> {
    pub(super) fn rows(&self) -> &[Row] {
        &self.report.findings.rows
    }

    pub(super) fn row(&self, name: &str) -> Option<&Row> {
        self.rows().iter().find(|row| row.name == name)
    }

    pub(super) fn has_machine_price(&self) -> bool {
        self.report.prices.machine_usd_per_hour.is_some()
    }

    pub(super) fn upstream_row(&self) -> Option<&Row> {
        self.row(UPSTREAM_ONLY)
    }

    /// A figure of the first row, which is the server's own in a replay and in decisions.
    pub(super) fn get(&self, figure: Figure) -> Option<f64> {
        self.rows().first()?.get(figure)
    }

    pub(super) fn count(&self, figure: Figure) -> usize {
        self.get(figure).unwrap_or(0.0) as usize
    }

    pub(super) fn done(&self, mode: Mode) -> usize {
        match mode {
            Mode::Raw => self.rows().len(),
            _ => self.count(Figure::Tasks),
        }
    }

    pub(super) fn failed(&self, mode: Mode) -> usize {
        match mode {
            // A case that fails leaves one error, and no row.
            Mode::Raw => {
                let counts = self.report.findings.errors.values().copied();
                counts.fold(0, usize::saturating_add)
            }
            _ => self.count(Figure::Failures),
        }
    }

    pub(super) fn tried(&self, mode: Mode) -> usize {
        self.done(mode).saturating_add(self.failed(mode))
    }

    /// The number of requests that its times rest on. A raw run does not save that.
    pub(super) fn timed_requests(&self, mode: Mode) -> Option<usize> {
        match mode {
            Mode::Replay => Some(self.count(Figure::Requests)),
            Mode::Decisions => Some(self.count(Figure::Tasks)),
            Mode::Raw | Mode::Unknown => None,
        }
    }
}
