//! Runs a workload against a server, and writes down what it found.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use reqwest::Url;
use serde_json::Value;

use crate::client::{self, Client};
use crate::costs::Prices;
use crate::report::{self, Findings, Processor, Report, ServerFacts};
use crate::workload::Workload;

#[derive(Args)]
pub struct Target {
    /// A running server, as in http://127.0.0.1:8080/v1; its key is in REFLEXD_BENCH_API_KEY [default: start one]
    #[arg(long, value_parser = client::base_url)]
    pub url: Option<Url>,

    /// The `model` of each request [default: the first that the server lists; for decisions, auto]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,

    /// The longest that one request may take
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,

    /// What to call this run in a comparison [default: the server's software]
    #[arg(long)]
    name: Option<String>,

    /// Save the figures, with the hardware and the versions
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Write a page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// What a run has found, before it is reported.
pub struct Measurement {
    server: ServerFacts,
    prices: Prices,
    findings: Findings,
}

impl Measurement {
    /// Records that the server was a reflexd that was started for this run, with these settings.
    pub fn of_own_server(mut self, settings: Value) -> Self {
        self.server.url = None;
        self.server.software = report::VERSION.into();
        self.server.settings = Some(settings);
        self
    }
}

/// Shows saved runs side by side.
pub fn compare(runs: &[PathBuf], html: Option<&Path>) -> anyhow::Result<()> {
    if let Some(html) = html {
        check_output("--html", html, runs)?;
    }
    let reports = runs
        .iter()
        .map(|path| Report::read(path))
        .collect::<anyhow::Result<Vec<_>>>()?;
    for mismatch in report::mismatches(&reports) {
        tracing::warn!("{}", mismatch.escape_debug());
    }
    show(&reports, html)
}

/// Before a long run, not after it.
fn check_output(flag: &str, path: &Path, inputs: &[PathBuf]) -> anyhow::Result<()> {
    let has_folder =
        std::path::absolute(path).is_ok_and(|path| path.parent().is_some_and(Path::is_dir));
    ensure!(
        has_folder && !path.is_dir(),
        "{flag} must name a file in a folder that exists: {}",
        path.display()
    );
    let place = |path: &Path| {
        path.canonicalize()
            .or_else(|_| std::path::absolute(path))
            .ok()
    };
    ensure!(
        inputs.iter().all(|input| place(input) != place(path)),
        "{flag} would overwrite {}",
        path.display()
    );
    let is_a_run = flag == "--html" && path.is_file() && Report::read(path).is_ok();
    ensure!(
        !is_a_run,
        "--html would overwrite the saved run {}",
        path.display()
    );
    Ok(())
}

fn show(reports: &[Report], html: Option<&Path>) -> anyhow::Result<()> {
    if let Some(path) = html {
        std::fs::write(path, report::page(reports)).with_context(|| path.display().to_string())?;
    }
    Ok(stdout().write_all(report::text(reports).as_bytes())?)
}

impl Target {
    /// Refuses output files that cannot be written, or that would overwrite one of `inputs`.
    pub fn check_outputs(&self, inputs: &[PathBuf]) -> anyhow::Result<()> {
        let mut taken = inputs.to_vec();
        for (flag, path) in [("--json", &self.json), ("--html", &self.html)] {
            path.as_deref()
                .map(|path| check_output(flag, path, &taken))
                .transpose()?;
            taken.extend(path.clone());
        }
        Ok(())
    }

    pub async fn measure(
        &self,
        url: Url,
        workload: &Workload,
        prices: Prices,
    ) -> anyhow::Result<Measurement> {
        let model = self.model_name.as_deref();
        let timeout = Duration::from_secs(self.timeout.into());
        let client = Client::connect(url, model, timeout).await?;
        let findings = workload.run(&client, prices, model).await?;
        Ok(Measurement {
            server: client.facts(),
            prices,
            findings,
        })
    }

    /// Prints the figures and writes the files that were asked for. It fails if any request did.
    pub fn report(&self, measurement: Measurement, processor: Processor) -> anyhow::Result<()> {
        let Measurement {
            server,
            prices,
            findings,
        } = measurement;
        let report = Report::new(self.name.clone(), server, prices, findings, processor);
        let saved = self
            .json
            .as_deref()
            .map(|path| report.write(path))
            .transpose();
        show(std::slice::from_ref(&report), self.html.as_deref())?;
        saved?;
        ensure!(
            report.findings.errors.is_empty(),
            "some requests failed, so the figures leave them out"
        );
        Ok(())
    }
}
