//! The `reflexd` command.

mod http;
mod hub;
mod local;
mod memory;
mod serve;
mod settings;

use std::io::{IsTerminal, stderr};
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::EnvFilter;

/// An inference server for agent harnesses that computes each prefix once.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve a model behind an OpenAI-compatible API.
    Serve(settings::Settings),
}

fn main() -> ExitCode {
    let Command::Serve(settings) = Command::parse();
    let filter = EnvFilter::try_from_env("REFLEXD_LOG").unwrap_or_else(|_| EnvFilter::new("reflexd=info"));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    log.with_writer(stderr).with_ansi(stderr().is_terminal()).init();

    match settings.with_config_file().and_then(serve::serve) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Causes can quote files and remote servers, whose text must not break the line or steer the terminal.
            eprintln!("error: {}", format!("{error:#}").replace(char::is_control, " "));
            ExitCode::FAILURE
        }
    }
}
