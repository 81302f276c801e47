//! `reflexd launch`: runs a harness against the running server, or against one that it starts.

mod harness;
mod own_server;
mod process;
mod proposal;
mod script;
mod serve_command;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::{bail, ensure};
use clap::{Arg, Args};
use reflexd_chat::{AUTO, LOCAL};

use self::harness::{Connection, Harness};
use self::process::Program;
use crate::cascade::upstream_configs;
use crate::discovery::{Endpoint, Patience, ServedModels};
use crate::log::note;
use crate::settings::Settings;
use crate::{runtime, secrets};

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
    /// Whether `model` is one to load. `auto`, `local` and an upstream's name only say who answers.
    asks_for_local_model: bool,
    has_url: bool,
    settings: Settings,
    key: Option<String>,
    secret_variables: BTreeSet<String>,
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

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let launch = Launch::new(&arguments)?;
    let endpoint = match &arguments.url {
        Some(url) => Endpoint::parse(url)?,
        None => Endpoint::at(launch.settings.host(), launch.settings.port())?,
    };
    ensure!(
        !launch.passed_on.iter().any(is_model_flag),
        "name the model before `--`, as in `reflexd launch {} MODEL`, so that it is checked and \
         the harness learns its context",
        launch.harness.program()
    );
    if let Some(warning) = launch.harness.override_warning(&launch.passed_on) {
        note(warning);
    }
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
    if has_server_flags(&arguments.settings) {
        note(&format!(
            "warning: the server at {endpoint} runs already, and keeps its own settings; \
             give another --port to start one with yours"
        ));
    }
    let connection = launch.connect(&endpoint, &models)?;
    runtime.block_on(program.run(&connection, &launch.passed_on))
}

impl Launch {
    fn new(arguments: &Arguments) -> anyhow::Result<Self> {
        let mut given = arguments.settings.clone();
        let model = given.model.take();
        let mut settings = given.merged_with_file()?;
        let upstreams = upstream_configs(&settings)?;
        let asks_for_local_model = model.as_deref().is_some_and(|name| {
            let is_upstream = upstreams.iter().any(|upstream| upstream.name == name);
            name != AUTO && name != LOCAL && !is_upstream
        });
        if asks_for_local_model {
            settings.model.clone_from(&model);
        }

        let key = secrets::harness_key(&settings)?;
        if !arguments.settings.api_key.is_empty() {
            secrets::drop_selecting_keys(&mut settings);
        }
        Ok(Self {
            harness: arguments.harness,
            model,
            asks_for_local_model,
            has_url: arguments.url.is_some(),
            key,
            secret_variables: secrets::variables(&settings, &upstreams),
            settings: settings.with_named_models()?,
            passed_on: arguments.passed_on.clone(),
        })
    }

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
            secret_variables: self.secret_variables.clone(),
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
            text += &script::server_comment(&serve_command::arguments(self, endpoint))?;
            let model = self.model.as_deref().unwrap_or(LOCAL);
            self.connection(endpoint, model.to_owned(), context)
        };
        let setup = self.harness.setup(&connection, &self.passed_on)?;
        text += &script::render(self.harness, &setup, self.key.is_some())?;
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

/// `MODEL` does not count, since it is checked against the server's list.
fn has_server_flags(given: &Settings) -> bool {
    let mut settings = given.clone();
    settings.model = None;
    settings.shapes_the_model() || settings.policy.is_some() || settings.upstream.is_some()
}

/// The server answers to any name, so one that went straight to the harness would not be checked.
fn is_model_flag(argument: &OsString) -> bool {
    let argument = argument.to_string_lossy();
    argument == "-m" || argument == "--model" || argument.starts_with("--model=")
}
