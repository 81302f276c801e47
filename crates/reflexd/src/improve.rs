//! `reflexd improve`: has a running server propose a playbook, and tries it on the user's cases.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::{Args, value_parser};
use reflexd_formatting::{counted, dollars_if_known, printable};
use reflexd_improve::{Cases, Options, Server};
use reflexd_wire::RunNames;
use tokio::signal::unix::{SignalKind, signal};

use crate::discovery::{Endpoint, Patience};
use crate::log::note;
use crate::report_file::{check_can_be_file, check_not_input};
use crate::settings::{DEFAULT_HOST, DEFAULT_PORT, Settings};
use crate::stored::{self, UNWRITABLE};
use crate::{confirm, runtime, secrets};

const CASES: &str = "Your own cases";
const SERVER: &str = "The server";

#[derive(Args)]
pub(crate) struct Arguments {
    /// The task that your runs name
    #[arg(value_parser = name)]
    task: String,

    /// The local model or upstream that reads the runs [default: the server's --curator]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,

    /// Change this playbook, or `plain` [default: the one in force]
    #[arg(long, value_name = "PLAYBOOK", value_parser = name)]
    from: Option<String>,

    /// Enter an earlier proposal into the live test
    #[arg(long, value_name = "PLAYBOOK", value_parser = name)]
    #[arg(conflicts_with_all = ["model", "from", "eval", "reject"])]
    accept: Option<String>,

    /// Turn down an earlier proposal, so that it is not made again
    #[arg(long, value_name = "PLAYBOOK", value_parser = name)]
    #[arg(conflicts_with_all = ["model", "from", "eval"])]
    reject: Option<String>,

    /// A shell command that runs your harness on $REFLEXD_CASE, and exits with 0 if that succeeds
    #[arg(long, value_name = "COMMAND", requires = "cases", help_heading = CASES)]
    eval: Option<String>,

    /// A text file with one case on each line
    #[arg(long, value_name = "FILE", requires = "eval", help_heading = CASES)]
    cases: Option<PathBuf>,

    /// Try at most this many proposals
    #[arg(long, value_name = "N", default_value = "5", requires = "eval", help_heading = CASES)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    rounds: u16,

    /// Spend at most this on upstreams, for the runs and the proposals together
    #[arg(long, value_name = "DOLLARS", default_value = "1", value_parser = budget)]
    #[arg(requires = "eval", help_heading = CASES)]
    budget_usd: f64,

    /// Stop a case after this long, and count it as failed
    #[arg(long, value_name = "SECONDS", default_value = "600")]
    #[arg(requires = "eval", help_heading = CASES)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    timeout: u32,

    /// Run this many cases at once
    #[arg(long, value_name = "N", default_value = "1", requires = "eval", help_heading = CASES)]
    #[arg(value_parser = value_parser!(u16).range(1..=256))]
    jobs: u16,

    /// Where to write the report [default: improve-TIME.html]
    #[arg(long, value_name = "FILE", requires = "eval", help_heading = CASES)]
    html: Option<PathBuf>,

    /// The server's URL [default: http://127.0.0.1:8080]
    #[arg(long, env = "REFLEXD_URL", help_heading = SERVER)]
    url: Option<String>,

    /// The server's port on this machine
    #[arg(long, env = "REFLEXD_PORT", help_heading = SERVER)]
    port: Option<u16>,

    /// The API key whose task it is
    #[arg(
        long,
        env = "REFLEXD_API_KEY",
        value_name = "KEY",
        hide_env_values = true
    )]
    #[arg(value_delimiter = ',', help_heading = SERVER)]
    api_key: Vec<String>,

    /// The server's TOML file, which may give its address and a key
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE", help_heading = SERVER)]
    config: Option<PathBuf>,
}

fn name(text: &str) -> Result<String, String> {
    RunNames::check(text).map(|()| text.to_owned())
}

fn budget(text: &str) -> Result<f64, &'static str> {
    let dollars = text
        .parse::<f64>()
        .ok()
        .filter(|usd| usd.is_finite() && *usd >= 0.0);
    dollars.ok_or("must be a number of dollars, such as 2.5")
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    runtime::single_threaded()?.block_on(async {
        match (&arguments.eval, &arguments.cases) {
            (Some(command), Some(cases)) => search(&arguments, command, cases).await,
            _ => review(&arguments).await,
        }
    })
}

fn print(text: &str) -> anyhow::Result<()> {
    stored::print(|out| out.write_all(text.as_bytes()).context(UNWRITABLE))
}

async fn connect(arguments: &Arguments) -> anyhow::Result<Server> {
    let settings = arguments
        .config
        .as_deref()
        .map(Settings::read)
        .transpose()?;
    let key = match (arguments.api_key.first(), &settings) {
        (None, Some(settings)) => secrets::harness_key(settings)?,
        (given, _) => given.cloned(),
    };
    let host = settings.as_ref().map_or(DEFAULT_HOST, Settings::host);
    let port = settings.as_ref().map_or(DEFAULT_PORT, Settings::port);
    let endpoint = match &arguments.url {
        Some(url) => Endpoint::parse(url)?,
        None => Endpoint::at(host, arguments.port.unwrap_or(port))?,
    };
    if endpoint
        .models(key.as_deref(), Patience::Long)
        .await?
        .is_none()
    {
        bail!("nothing listens at {endpoint}; start a server there, or give another --url");
    }
    Ok(Server {
        client: endpoint.client()?,
        url: endpoint.to_string(),
        key,
        task: arguments.task.clone(),
    })
}

/// Without cases, the user is the judge of a proposal.
async fn review(arguments: &Arguments) -> anyhow::Result<()> {
    let server = connect(arguments).await?;
    if let Some(playbook) = &arguments.accept {
        return accept(&server, playbook).await;
    }
    if let Some(playbook) = &arguments.reject {
        server.reject(playbook, None).await?;
        return print(&format!("{playbook} is rejected.\n"));
    }

    let proposal = server
        .propose(arguments.model.as_deref(), arguments.from.as_deref(), &[])
        .await?;
    let failed = counted(proposal.failed_runs, "failed run");
    let successful = counted(proposal.successful_runs, "successful run");
    let cost = dollars_if_known(proposal.cost_usd);
    print(&format!(
        "Read {failed} and {successful}. The cost is {cost}.\n"
    ))?;
    let Some(playbook) = proposal.playbook else {
        return print(&format!("{}\n", proposal.cause.unwrap_or_default()));
    };
    print(&format!("\n{}\n", playbook.diff()))?;

    let name = &playbook.name;
    if confirm::ask(&format!("Enter {name} into the live test?"))? == Some(true) {
        return accept(&server, name).await;
    }
    let task = printable(&shlex::try_quote(&arguments.task)?);
    print(&format!(
        "It gets no run until `reflexd improve {task} --accept {name}`.\n"
    ))
}

async fn accept(server: &Server, playbook: &str) -> anyhow::Result<()> {
    server.accept(playbook, None).await?;
    print(&format!("{playbook} is in the live test.\n"))
}

async fn search(arguments: &Arguments, command: &str, file: &Path) -> anyhow::Result<()> {
    let cases = Cases::read(file)?;
    let default_html = || {
        format!(
            "improve-{}.html",
            jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S")
        )
    };
    let html = arguments
        .html
        .clone()
        .unwrap_or_else(|| default_html().into());
    check_not_input(&html, file)?;
    check_can_be_file(&html)?;
    let server = connect(arguments).await?;
    let options = Options {
        command: command.to_owned(),
        model: arguments.model.clone(),
        from: arguments.from.clone(),
        rounds: arguments.rounds.into(),
        budget_usd: arguments.budget_usd,
        timeout: Duration::from_secs(arguments.timeout.into()),
        jobs: arguments.jobs.into(),
    };

    // No signal reaches the commands' process groups, so the search must end them.
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut hangups = signal(SignalKind::hangup())?;
    let interruption = async {
        tokio::select! {
            _ = interrupts.recv() => {}
            _ = terminations.recv() => {}
            _ = hangups.recv() => {}
        }
    };
    let report = reflexd_improve::search(&server, &cases, &options, note, interruption).await?;

    print(&report.text())?;
    std::fs::write(&html, report.page())
        .with_context(|| format!("cannot write {}", html.display()))?;
    print(&format!("The report is in {}.\n", html.display()))?;
    report.into_result()
}
