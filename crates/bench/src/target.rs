//! Runs a workload against a server, and writes down what it found.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use reqwest::Url;
use serde_json::Value;

use crate::client::{self, Client};
use crate::costs::Prices;
use crate::output;
use crate::report::findings::Findings;
use crate::report::machine::Processor;
use crate::report::{self, Report, ServerInfo};
use crate::workload::Workload;

#[derive(Args)]
pub struct Target {
    /// A running server, as in http://127.0.0.1:8080/v1; its key is in REFLEXD_BENCH_API_KEY
    /// [default: start one]
    #[arg(long, value_parser = client::base_url)]
    pub url: Option<Url>,

    /// The `model` of each request [default: the first that the server lists; for decisions, auto]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,

    /// The longest that one request may take
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 900,
        value_parser = clap::value_parser!(u32).range(1..)
    )]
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
    server: ServerInfo,
    prices: Prices,
    findings: Findings,
}

impl Measurement {
    /// Records that the server was a reflexd that was started for this run, with these settings.
    pub fn with_own_server(mut self, settings: Value) -> Self {
        self.server.url = None;
        self.server.software = report::VERSION.into();
        self.server.settings = Some(settings);
        self
    }
}

impl Target {
    /// Refuses output files that cannot be written, or that would overwrite one of `inputs`.
    pub fn check_outputs(&self, inputs: &[PathBuf]) -> anyhow::Result<()> {
        let mut taken = inputs.to_vec();
        if let Some(json) = &self.json {
            output::check_path("--json", json, &taken)?;
            taken.push(json.clone());
        }
        if let Some(html) = &self.html {
            output::check_html_path(html, &taken)?;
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
            server: client.server_info(),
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

        // The figures are shown even if they cannot be saved, so that the run is not lost.
        let saved = match &self.json {
            Some(path) => report.write(path),
            None => Ok(()),
        };
        output::show(std::slice::from_ref(&report), self.html.as_deref())?;
        saved?;

        ensure!(
            report.findings.errors.is_empty(),
            "some requests failed, so the figures leave them out"
        );
        Ok(())
    }
}
