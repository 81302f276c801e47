//! Finds the arguments of a `reflexd serve` that makes a printed setup true.

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, CommandFactory};

use super::{ASSUMED_CONTEXT, Launch, proposal};
use crate::discovery::Endpoint;
use crate::settings::Settings;

pub(super) fn arguments(launch: &Launch, endpoint: &Endpoint) -> Vec<String> {
    let settings = &launch.settings;
    let mut arguments = Vec::from_iter(model(launch));

    // Behind a proxy, the URL says nothing of where the server listens.
    let address = endpoint.direct_address();
    let (mut host, port) = address.unwrap_or((settings.host(), settings.port()));
    if !launch.has_url {
        host = settings.host();
    }
    if host != "127.0.0.1" || host != settings.host() {
        arguments.extend(["--host".to_owned(), host.to_owned()]);
    }
    arguments.extend(["--port".to_owned(), port.to_string()]);

    if settings.context.is_none() {
        arguments.extend(["--context".to_owned(), ASSUMED_CONTEXT.to_string()]);
    }
    arguments.extend(given_flags());
    arguments
}

fn model(launch: &Launch) -> Option<String> {
    if launch.asks_for_local_model {
        return launch.model.clone();
    }
    if launch.settings.names_a_model() {
        return None;
    }
    let proposal = proposal::best(&launch.settings).ok()?;
    Some(proposal.name)
}

/// The command line is parsed again, since the settings do not keep how they were spelt.
fn given_flags() -> Vec<String> {
    let matches = crate::Command::command().get_matches();
    let Some((_, matches)) = matches.subcommand() else {
        return Vec::new();
    };
    let mut words = Vec::new();
    for flag in Settings::command().get_arguments() {
        let name = flag.get_long();
        let Some(name) = name.filter(|name| !matches!(*name, "host" | "port")) else {
            continue;
        };
        for value in shown_values(flag, matches) {
            if flag.is_require_equals_set() {
                words.push(format!("--{name}={value}"));
            } else {
                words.extend([format!("--{name}"), value]);
            }
        }
    }
    words
}

/// A secret stays in its variable, and one from the command line becomes a placeholder.
fn shown_values(flag: &Arg, matches: &ArgMatches) -> Vec<String> {
    let id = flag.get_id().as_str();
    let is_typed = matches.value_source(id) == Some(ValueSource::CommandLine);
    let show = |value: String| match id {
        "upstream" if !value.contains("://") => Some(value),
        "upstream" => is_typed.then(|| "URL".to_owned()),
        _ if flag.is_hide_env_values_set() => is_typed.then(|| "KEY".to_owned()),
        _ => Some(value),
    };
    let values = matches.get_raw(id).into_iter().flatten();
    values
        .filter_map(|value| show(value.to_string_lossy().into_owned()))
        .collect()
}
