//! `reflexd launch`: runs a harness against the running server, or against one that it starts.

mod discovery;
mod harness;
mod own_server;
mod process;
mod proposal;
mod script;

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{bail, ensure};
use clap::{Arg, Args};
use reflexd_chat::{AUTO, LOCAL};

use self::discovery::{Endpoint, Patience, ServedModels};
use self::harness::{Connection, Harness};
use self::process::Program;
use crate::settings::Settings;
use crate::{log, runtime};

const MODEL_HELP: &str = "A model that the running server lists, or the one to start \
    a server with [default: the server's first, or the best preset that fits this machine]";

/// The harnesses want some key, even for a server that checks none.
const NO_KEY: &str = "unused";

/// `--print` takes this context if there is no server to ask. Every harness can work in it.
const ASSUMED_CONTEXT: usize = 32_768;

#[derive(Args)]
pub(crate) struct Arguments {
    /// The harness to run
    harness: Harness,

    /// Use the server at this URL, and start none
    #[arg(long, env = "REFLEXD_URL")]
    url: Option<String>,

    /// Print the setup as a shell script, and run nothing
    #[arg(long)]
    print: bool,

    /// Take the proposed preset without asking
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    settings: Settings,

    /// Arguments for the harness
    #[arg(last = true, value_name = "ARGUMENT", help_heading = None)]
    passed_on: Vec<OsString>,
}

/// What the user has asked for, with the config file read.
struct Launch {
    harness: Harness,
    /// The name to ask the server for. Without one, its first model is meant.
    model: Option<String>,
    settings: Settings,
    key: Option<String>,
    passed_on: Vec<OsString>,
}

/// `MODEL` comes with the settings of `serve`, but has another default here.
pub(crate) fn reword_help(argument: Arg) -> Arg {
    if argument.get_id() == "model" {
        argument.help(MODEL_HELP)
    } else {
        argument
    }
}

pub(crate) fn run(mut arguments: Arguments) -> anyhow::Result<ExitCode> {
    let model = arguments.settings.model.take();
    let has_server_flags = has_server_flags(&arguments.settings);
    arguments.settings.model = model.clone().filter(|name| !is_route(name));
    let settings = arguments.settings.with_config_file()?;
    let endpoint = match &arguments.url {
        Some(url) => Endpoint::parse(url)?,
        None => Endpoint::at(settings.host(), settings.port())?,
    };
    let launch = Launch {
        harness: arguments.harness,
        model,
        key: first_key(&settings)?,
        settings,
        passed_on: arguments.passed_on,
    };
    ensure!(
        !launch.passed_on.iter().any(is_model_flag),
        "name the model before `--`, as in `reflexd launch {} MODEL`, so that it is checked and \
         the harness learns its context",
        launch.harness.program()
    );
    if arguments.print {
        launch.print(&endpoint)?;
        return Ok(ExitCode::SUCCESS);
    }

    // A missing harness is reported before a long download.
    let program = Program::find(launch.harness)?;
    let runtime = runtime::single_threaded()?;
    let search = endpoint.models(launch.key.as_deref(), Patience::Long);
    let Some(models) = runtime.block_on(search)? else {
        if arguments.url.is_some() {
            bail!("nothing listens at {endpoint}; start a server there, or leave out --url");
        }
        return own_server::run(launch, &program, arguments.yes);
    };
    if has_server_flags {
        note(&format!(
            "warning: the server at {endpoint} runs already, and keeps its own settings; \
             give another --port to start one with yours"
        ));
    }
    let connection = launch.connect(&endpoint, &models)?;
    runtime.block_on(program.run(&connection, &launch.passed_on))
}

impl Launch {
    fn connect(&self, endpoint: &Endpoint, models: &ServedModels) -> anyhow::Result<Connection> {
        let (model, context) = models.choose(self.model.as_deref(), endpoint)?;
        let connection = self.connection(endpoint, model, context);
        let harness = self.harness.title();
        note(&format!(
            "{harness} uses {} at {endpoint}, with a context of {context} tokens.",
            connection.model
        ));
        if let Some(warning) = self.harness.context_warning(&connection) {
            note(&warning);
        }
        Ok(connection)
    }

    fn connection(&self, endpoint: &Endpoint, model: String, context: usize) -> Connection {
        Connection {
            endpoint: endpoint.clone(),
            key: self.key.clone().unwrap_or_else(|| NO_KEY.to_owned()),
            model,
            context,
        }
    }

    fn print(&self, endpoint: &Endpoint) -> anyhow::Result<()> {
        let search = endpoint.models(self.key.as_deref(), Patience::Short);
        let found = runtime::single_threaded()?.block_on(search);
        if let Err(error) = &found {
            note(&format!("warning: {error:#}"));
        }

        let mut text = String::new();
        let connection = if let Ok(Some(models)) = found {
            self.connect(endpoint, &models)?
        } else {
            let context = self.settings.context;
            let context = context.map_or(ASSUMED_CONTEXT, NonZeroUsize::get);
            text += &script::server_comment(&self.serve_arguments(context))?;
            let model = self.model.as_deref().unwrap_or(LOCAL);
            self.connection(endpoint, model.to_owned(), context)
        };
        let setup = self.harness.setup(&connection, &self.passed_on)?;
        text += &script::render(self.harness, &setup, self.key.is_some())?;
        Ok(stdout().write_all(text.as_bytes())?)
    }

    /// The arguments of a `reflexd serve` that makes a printed setup true.
    fn serve_arguments(&self, context: usize) -> [String; 5] {
        let mut model = self.settings.model().to_owned();
        if !self.settings.names_a_model()
            && let Ok(proposal) = proposal::best(&self.settings)
        {
            model = proposal.name;
        }
        let port = self.settings.port().to_string();
        let context = context.to_string();
        [&model, "--port", &port, "--context", &context].map(str::to_owned)
    }
}

/// These names say who may answer, and are no models to load.
fn is_route(name: &str) -> bool {
    name == AUTO || name == LOCAL
}

fn has_server_flags(settings: &Settings) -> bool {
    settings.shapes_the_model() || settings.policy.is_some() || settings.upstream.is_some()
}

/// An operator's key comes last, since a harness has no use for its rights.
fn first_key(settings: &Settings) -> anyhow::Result<Option<String>> {
    if let Some(key) = settings.api_key.first() {
        return Ok(Some(key.clone()));
    }
    if let Some(named) = settings.keys.first() {
        let secret = named.secret();
        return secret
            .map(Some)
            .map_err(|error| error.context("table 1 of [[keys]]"));
    }
    Ok(settings.operator_key.first().cloned())
}

/// The server answers to any name, so one that went straight to the harness would not be checked.
fn is_model_flag(argument: &OsString) -> bool {
    let argument = argument.to_string_lossy();
    argument == "-m" || argument == "--model" || argument.starts_with("--model=")
}

/// Standard output belongs to the harness. A server's names must not steer the terminal.
fn note(line: &str) {
    log::write_unfiltered(&format!("{}\n", line.replace(char::is_control, " ")));
}
