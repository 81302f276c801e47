//! The `reflexd` command.

mod adapters;
mod advise;
mod bench;
mod cache;
mod calibrate;
mod cascade;
mod confirm;
mod convert;
mod discovery;
mod doctor;
mod downloads;
mod embedder;
mod experience;
mod improve;
mod journal;
mod launch;
mod log;
mod models;
mod report_file;
mod routes;
mod run_store;
mod runs;
mod runtime;
mod secrets;
mod serve;
mod settings;
mod stored;
mod wiring;

use std::io::{Write, stdout};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

/// An inference server for agent harnesses that computes each prefix once.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve a model behind the OpenAI and Anthropic APIs.
    Serve(Box<settings::Settings>),
    /// Run a coding agent on a local model, with no change to its settings.
    ///
    /// It uses the server at --host and --port. If there is none, it starts one with the settings
    /// of `serve`, which ends with the harness.
    #[command(mut_args(launch::reword_help))]
    Launch(Box<launch::Arguments>),
    /// Download models into the Hugging Face cache.
    Pull(downloads::PullArguments),
    /// List the models in the Hugging Face cache, with their sizes.
    List,
    /// Delete models from the Hugging Face cache, which other tools share.
    Rm(downloads::RmArguments),
    /// List the short names of recommended models, with the memory that they need.
    Presets,
    /// Check this machine and the upstreams, and give the cure for each problem.
    ///
    /// It takes the settings of `serve`. If they name a model, it says where each part of that
    /// would go, and downloads only headers. Each upstream gets one tiny turn with a tool call and
    /// one decision, which are paid for.
    Doctor(Box<settings::Settings>),
    /// Measure speed and cost, of reflexd or any OpenAI-compatible server.
    Bench(Box<bench::Arguments>),
    /// Show, warm or clear the KV cache on disk.
    Cache(cache::Arguments),
    /// Summarize what the cascade decided and spent, or export it.
    Journal(journal::Arguments),
    /// List, show, delete or export the runs that --store-trajectories has kept.
    Runs(Box<runs::Arguments>),
    /// List what a harness wastes, by the tokens and dollars at stake.
    Advise(advise::Arguments),
    /// Have a model read a task's runs, and propose a better playbook.
    ///
    /// It needs a running server with --store-trajectories. With --eval it also tries each
    /// proposal on your own cases, round after round.
    Improve(Box<improve::Arguments>),
    /// Learn a question from a labelled file, so that a server starts warm.
    Calibrate(Box<calibrate::Arguments>),
    /// Make a Memory Attention checkpoint from one of the Llama family, as a demonstration.
    Convert(convert::Arguments),
    /// Print the script that completes these commands and flags in a shell.
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    let error = match run(Command::parse()) {
        Ok(code) => return code,
        Err(error) => error,
    };
    log::note(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let only_prints = matches!(
        command,
        Command::Presets | Command::Doctor(_) | Command::Journal(_) | Command::Completions { .. }
    );
    let has_its_own_log = matches!(command, Command::Launch(_));
    if !only_prints && !has_its_own_log {
        log::start()?;
    }

    match command {
        Command::Serve(settings) => serve::run(*settings)?,
        Command::Launch(arguments) => return launch::run(*arguments),
        Command::Pull(arguments) => downloads::pull(&arguments)?,
        Command::List => downloads::list()?,
        Command::Rm(arguments) => downloads::rm(&arguments)?,
        Command::Presets => list_presets()?,
        Command::Doctor(settings) => doctor::run(*settings)?,
        Command::Bench(arguments) => bench::run(*arguments)?,
        Command::Cache(arguments) => cache::run(arguments)?,
        Command::Journal(arguments) => journal::run(arguments)?,
        Command::Runs(arguments) => runs::run(*arguments)?,
        Command::Advise(arguments) => advise::run(arguments)?,
        Command::Improve(arguments) => improve::run(*arguments)?,
        Command::Calibrate(arguments) => calibrate::run(*arguments)?,
        Command::Convert(arguments) => convert::run(arguments)?,
        Command::Completions { shell } => print_completions(shell)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list_presets() -> anyhow::Result<()> {
    let rows = reflexd_hub::presets::all()
        .into_iter()
        .map(|preset| [preset.name, preset.role, preset.model, preset.memory]);
    let presets = reflexd_formatting::table(["preset", "role", "model", "memory"], 3, rows);
    let rows = reflexd_hub::presets::for_cards()
        .into_iter()
        .map(|advice| [advice.card, advice.serve, advice.download, advice.context]);
    let header = [
        "card",
        "reflexd serve",
        "download",
        "context with --mtp off",
    ];
    let cards = reflexd_formatting::table(header, 2, rows);
    Ok(write!(stdout(), "{presets}{cards}")?)
}

fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // The script goes to a buffer first, because `generate` panics where it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "reflexd", &mut script);
    Ok(stdout().write_all(&script)?)
}
