//! `reflexd bench`: measures any OpenAI-compatible server over HTTP, or one that it starts itself.

mod client;
mod costs;
mod decisions;
mod pace;
mod raw;
mod replay;
mod report;
mod weights;

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::{Args, Subcommand};
use futures_util::stream;
use reqwest::Url;
use serde_json::Value;

use self::client::Client;
use self::costs::Prices;
use self::report::{Findings, Report, ServerFacts};
use crate::serve::{self, Ended};
use crate::settings::{Settings, Switch};

#[derive(Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    mode: Mode,
}

#[derive(Subcommand)]
enum Mode {
    /// Prefill and decode by depth and batch, against this machine's ceilings.
    Raw(Measure<raw::Options>),
    /// Agents that hold conversations: built in, or from chats, traces or the journal.
    Replay(Measure<replay::Options>),
    /// Labelled decisions: latency, share kept, accuracy and fee.
    Decisions(Measure<decisions::Options>),
    /// Compare saved runs, in a table and on one page.
    Compare {
        /// Files that --json wrote
        #[arg(required = true)]
        runs: Vec<PathBuf>,

        /// Write a page with charts
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Write a checkpoint of random weights, for any server to load.
    Weights(weights::Options),
}

#[derive(Args)]
struct Measure<Workload: Args> {
    #[command(flatten)]
    workload: Workload,

    #[command(flatten, next_help_heading = "The target and the results")]
    target: Target,

    #[command(flatten, next_help_heading = "Prices")]
    prices: Prices,

    #[command(
        flatten,
        next_help_heading = "The server that is started without --url"
    )]
    settings: Box<Settings>,
}

#[derive(Args)]
struct Target {
    /// A running server, as in http://127.0.0.1:8080/v1; its key is in REFLEXD_BENCH_API_KEY [default: start one]
    #[arg(long, value_parser = client::base_url)]
    url: Option<Url>,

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

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    match arguments.mode {
        Mode::Raw(Measure {
            workload,
            target,
            prices,
            settings,
        }) => {
            let mut settings = settings.with_config_file()?;
            // Replies to random tokens repeat themselves, so guessing would flatter the figures.
            settings.speculate.get_or_insert(Switch::Off);
            target.check_outputs(&[])?;
            let describes_the_server = target.url.is_none() || settings.names_a_model();
            let yardstick = describes_the_server
                .then(|| until_interrupted(raw::Yardstick::measure(&settings)))
                .transpose()?;
            target.measure(settings, prices, async |client| {
                Ok(workload.run(client, prices, yardstick.as_ref()).await)
            })
        }
        Mode::Replay(Measure {
            workload,
            target,
            prices,
            settings,
        }) => {
            target.check_outputs(&workload.inputs())?;
            let (settings, tasks) = (target.server_settings(*settings)?, workload.tasks()?);
            target.measure(settings, prices, async |client| {
                Ok(workload.run(client, prices, &tasks).await)
            })
        }
        Mode::Decisions(Measure {
            workload,
            target,
            prices,
            settings,
        }) => {
            target.check_outputs(&workload.inputs())?;
            let (settings, rows) = (target.server_settings(*settings)?, workload.rows()?);
            let model = target.model_name.as_deref();
            target.measure(settings, prices, async |client| {
                workload.run(client, prices, model, &rows).await
            })
        }
        Mode::Compare { runs, html } => {
            html.as_deref()
                .map(|html| check_output("--html", html, &runs))
                .transpose()?;
            let reports = runs
                .iter()
                .map(|path| Report::read(path))
                .collect::<anyhow::Result<Vec<_>>>()?;
            report::mismatches(&reports)
                .for_each(|mismatch| tracing::warn!("{}", mismatch.escape_debug()));
            show(&reports, html.as_deref())
        }
        Mode::Weights(options) => options.write(),
    }
}

/// An interrupt returns an error, so that temporary files are removed.
fn until_interrupted<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = serve::runtime()?;
    let outcome = runtime.block_on(async {
        tokio::select! {
            biased;
            Ok(()) = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
            outcome = work => outcome,
        }
    });
    runtime.shutdown_background();
    outcome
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
    fn check_outputs(&self, inputs: &[PathBuf]) -> anyhow::Result<()> {
        let mut taken = inputs.to_vec();
        for (flag, path) in [("--json", &self.json), ("--html", &self.html)] {
            path.as_deref()
                .map(|path| check_output(flag, path, &taken))
                .transpose()?;
            taken.extend(path.clone());
        }
        Ok(())
    }

    fn server_settings(&self, settings: Settings) -> anyhow::Result<Settings> {
        if self.url.is_some() && settings.shapes_the_model() {
            tracing::warn!(
                "with --url, MODEL and its settings have no effect; --model-name sets a request's `model`"
            );
        }
        settings.with_config_file()
    }

    fn measure(
        &self,
        settings: Settings,
        prices: Prices,
        workload: impl AsyncFnOnce(&Client) -> anyhow::Result<Findings>,
    ) -> anyhow::Result<()> {
        // A benchmark belongs neither in its user's ledger nor in their cache.
        let state = tempfile::Builder::new().prefix("reflexd-bench").tempdir();
        let state = state.context("cannot make a temporary folder; check TMPDIR")?;
        let (server, findings) = until_interrupted(async {
            let connect = async |url| {
                Client::connect(
                    url,
                    self.model_name.as_deref(),
                    Duration::from_secs(self.timeout.into()),
                )
                .await
            };
            if let Some(url) = &self.url {
                let client = connect(url.clone()).await?;
                let findings = workload(&client).await?;
                return Ok((client.facts(), findings));
            }
            let settings = settings.for_a_benchmark(state.path());
            let started = serve::start(&settings).await?;
            let url = format!("http://{}/v1/", started.address).parse()?;
            let place = started.place.clone();
            let measured = async {
                let client = connect(url).await?;
                let findings = workload(&client).await?;
                let (software, settings) =
                    (report::VERSION.into(), Some(describe(&settings, &place)));
                Ok((
                    ServerFacts {
                        url: None,
                        software,
                        settings,
                        ..client.facts()
                    },
                    findings,
                ))
            };
            tokio::select! {
                measured = measured => measured,
                Ok(Ended { failure: Some(error), .. }) = tokio::spawn(started.serve_until(stream::pending())) => Err(error),
            }
        })?;

        let report = Report::new(self.name.clone(), server, prices, findings);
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

fn describe(settings: &Settings, place: &str) -> Value {
    serde_json::json!({"device": place, "quant": settings.quantization_name(), "speculate": settings.speculates()})
}
