//! `reflexd bench decisions`: puts labelled decisions to a cascade, to its upstream alone, or to
//! any chat server.

mod ask;
mod built_in;
mod summary;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{anyhow, ensure};
use clap::Args;
use indicatif::ProgressBar;
use reflexd_chat::AUTO;
use reflexd_user_files::labelled_rows::{self, Columns};
use reflexd_wire::decisions::LabelledRow;
use serde::Serialize;

use self::ask::Route;
use self::summary::Pass;
use crate::client::Client;
use crate::costs::Prices;
use crate::pace::Pace;
use crate::progress::progress_bar;
use crate::report::figures::Figure;
use crate::report::findings::Findings;

const DEFAULT_TASKS: usize = 40;

/// The built-in workload is made in memory, so its size has a limit.
const MAX_BUILT_IN_TASKS: usize = 1 << 20;

#[derive(Args, Serialize)]
#[group(id = "workload")]
pub struct Options {
    /// JSON lines or CSV, with a state and its label in each row [default: built in]
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,

    #[command(flatten)]
    #[serde(flatten)]
    columns: Columns,

    /// The number of decisions, drawn from the file in a fixed shuffle
    /// [default: all in the file, or 40]
    #[arg(long, value_name = "N")]
    tasks: Option<NonZeroUsize>,

    #[command(flatten)]
    #[serde(flatten)]
    pace: Pace,

    /// Then put them all to this upstream of the server alone, which is paid for
    #[arg(long, value_name = "NAME")]
    against: Option<String>,
}

impl Options {
    /// The files that it reads, which no output may overwrite.
    pub fn inputs(&self) -> Vec<PathBuf> {
        self.file
            .iter()
            .chain(&self.columns.question)
            .cloned()
            .collect()
    }

    pub(crate) fn load_rows(&self) -> anyhow::Result<Vec<LabelledRow>> {
        let Some(file) = &self.file else {
            return self.built_in_rows();
        };
        let mut rows = labelled_rows::read(file, &self.columns)?;
        // Files are often sorted by label, which a judge that learns would see as drift.
        fastrand::Rng::with_seed(0).shuffle(&mut rows);
        if let Some(tasks) = self.tasks {
            rows.truncate(tasks.get());
        }
        Ok(rows)
    }

    fn built_in_rows(&self) -> anyhow::Result<Vec<LabelledRow>> {
        ensure!(
            self.columns.question.is_none(),
            "--question needs a --file of states and labels"
        );
        let count = self.tasks.map_or(DEFAULT_TASKS, NonZeroUsize::get);
        ensure!(
            count <= MAX_BUILT_IN_TASKS,
            "--tasks may be at most {MAX_BUILT_IN_TASKS}"
        );
        built_in::rows(count)
    }

    /// `model` is the name that the user gave, if any.
    pub(crate) async fn run(
        &self,
        client: &Client,
        prices: Prices,
        model: Option<&str>,
        rows: &[LabelledRow],
    ) -> anyhow::Result<Findings> {
        let route = Route::detect(client)
            .await
            .map_err(|cause| anyhow!("cannot reach the server: {cause}"))?;
        if let Some(upstream) = &self.against {
            ensure!(
                route == Route::SystemOne && client.has_upstream(upstream),
                "--against: the server has no upstream named {upstream:?}"
            );
        }
        let default_model = match route {
            Route::SystemOne => AUTO,
            Route::Chat => &client.model,
        };
        let model = model.unwrap_or(default_model);

        let mut findings = Findings::new("decisions", self);
        findings.workload["route"] = route.path().into();
        findings.workload["model"] = model.into();

        let passes = if self.against.is_some() { 2 } else { 1 };
        let session = Session {
            client,
            route,
            pace: self.pace,
            progress: progress_bar(passes * rows.len()),
        };

        let pass = session.ask_all(model, rows).await;
        findings.rows.push(summary::main_row(&pass, rows, prices));
        findings.add_errors(pass.errors);

        if let Some(upstream) = &self.against {
            let pass = session.ask_all(upstream, rows).await;
            let upstream_row = summary::upstream_row(&pass, prices);
            let main_row = &mut findings.rows[0];
            let fee_share = summary::fee_share(main_row, &upstream_row);
            main_row.set(Figure::FeeShare, fee_share);
            findings.rows.push(upstream_row);
            findings.add_errors(pass.errors);
        }
        Ok(findings)
    }
}

struct Session<'a> {
    client: &'a Client,
    route: Route,
    pace: Pace,
    progress: ProgressBar,
}

impl Session<'_> {
    async fn ask_all(&self, model: &str, rows: &[LabelledRow]) -> Pass {
        let ask = async |row| {
            let outcome = self.route.ask(self.client, model, row).await;
            self.progress.inc(1);
            outcome
        };
        let (outcomes, wall) = self.pace.run(rows.iter().map(ask)).await;

        let mut pass = Pass {
            answers: Vec::new(),
            errors: Vec::new(),
            wall,
        };
        for outcome in outcomes {
            match outcome {
                Ok(answer) => pass.answers.push(answer),
                Err(error) => pass.errors.push(error),
            }
        }
        pass
    }
}
