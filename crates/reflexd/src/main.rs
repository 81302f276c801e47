//! The `reflexd` command.

mod bench;
mod cache;
mod calibrate;
mod cascade;
mod convert;
mod device;
mod doctor;
mod html;
mod http;
mod hub;
mod journal;
mod labelled_rows;
mod learning;
mod load;
mod local;
mod memory;
mod presets;
mod saved_requests;
mod serve;
mod settings;
mod table;
mod tables;
mod text_file;
mod tiers;

use std::io::{IsTerminal, Write, stderr, stdout};
use std::process::ExitCode;

use anyhow::anyhow;
use clap::Parser;
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// An inference server for agent harnesses that computes each prefix once.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve a model behind an OpenAI-compatible API.
    Serve(Box<settings::Settings>),
    /// List the short names of recommended models, with the memory that they need.
    Presets,
    /// Report what this machine can serve on, and the cure for each problem.
    Doctor,
    /// Measure speed and cost, of reflexd or any OpenAI-compatible server.
    Bench(Box<bench::Arguments>),
    /// Show, warm or clear the KV cache on disk.
    Cache(cache::Arguments),
    /// Summarize what the cascade decided and spent, or export it.
    Journal(journal::Arguments),
    /// Learn a question from a labelled file, so that a server starts warm.
    Calibrate(Box<calibrate::Arguments>),
    /// Make a Memory Attention checkpoint from one of the Llama family, as a demonstration.
    Convert(convert::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Serve(settings) => start_log().and_then(|()| settings.with_config_file()).and_then(serve::serve),
        Command::Presets => stdout().write_all(presets::listing().as_bytes()).map_err(Into::into),
        Command::Doctor => doctor::report(),
        Command::Bench(arguments) => start_log().and_then(|()| bench::run(*arguments)),
        Command::Cache(arguments) => start_log().and_then(|()| cache::run(arguments)),
        Command::Journal(arguments) => journal::run(arguments),
        Command::Calibrate(arguments) => start_log().and_then(|()| calibrate::run(*arguments)),
        Command::Convert(arguments) => start_log().and_then(|()| convert::run(arguments)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Causes can quote files and remote servers, whose text must not break the line or steer the terminal.
            eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}

fn start_log() -> anyhow::Result<()> {
    let level = match std::env::var("REFLEXD_LOG").unwrap_or_default().as_str() {
        "" => LevelFilter::from(Level::INFO),
        name => {
            name.parse().map_err(|_| anyhow!("REFLEXD_LOG must be off, error, warn, info or debug, not {name:?}"))?
        }
    };
    // Libraries are heard only when debugging.
    let filter = Targets::new().with_target(if level >= Level::DEBUG { "" } else { "reflexd" }, level);
    let log = tracing_subscriber::fmt::layer().with_target(false).with_writer(stderr).with_ansi(stderr().is_terminal());
    tracing_subscriber::registry().with(log).with(filter).init();
    Ok(())
}
