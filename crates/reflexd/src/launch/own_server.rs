//! Serves in this process for as long as a harness runs, so no server can be left behind.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use futures_util::stream::{self, StreamExt};
use tokio::signal::unix::SignalKind;
use tokio::sync::oneshot;

use super::process::Program;
use super::{Launch, note, proposal};
use crate::discovery::{Endpoint, Patience};
use crate::settings::{Settings, state_folder};
use crate::wiring::Server;
use crate::{log, runtime, serve};

pub(super) fn run(
    mut launch: Launch,
    program: &Program,
    takes_proposal: bool,
) -> anyhow::Result<ExitCode> {
    // The model that this server starts with is its first, under whichever name.
    if launch.asks_for_local_model {
        launch.model = None;
    }
    if !launch.settings.names_a_model() {
        launch.settings.model = Some(proposal::agreed(&launch.settings, takes_proposal)?);
    }
    let log_path = start_log(&launch.settings)?;
    let log_path = log_path.display();
    note(&format!("Starting a server, whose log is {log_path}."));

    let runtime = runtime::for_serving()?;
    let mut status = Ok(ExitCode::FAILURE);
    let stopped = runtime.block_on(async {
        let server = Server::start(&launch.settings).await?;
        log::leave_the_screen();
        let endpoint = Endpoint::at(launch.settings.host(), server.address.port())?;

        let (end, ended) = oneshot::channel();
        let session = async {
            status = run_harness(&launch, program, &endpoint).await;
            end.send(()).ok();
        };
        // Once the harness has ended, Ctrl-C cuts short the requests of other clients.
        let later_interrupts = stream::once(async { serve::signals(SignalKind::interrupt()) })
            .flat_map(|interrupts| stream::iter(interrupts).flatten());
        let stops = stream::once(ended).map(drop).chain(later_interrupts);
        let (stopped, ()) = tokio::join!(server.serve_until(stops), session);
        Ok(stopped)
    });
    serve::finish(runtime, stopped)?;
    status
}

async fn run_harness(
    launch: &Launch,
    program: &Program,
    endpoint: &Endpoint,
) -> anyhow::Result<ExitCode> {
    let models = endpoint
        .models(launch.key.as_deref(), Patience::Long)
        .await?;
    let models = models.with_context(|| format!("the server at {endpoint} has stopped"))?;
    let connection = launch.connect(endpoint, &models)?;
    program.run(&connection, &launch.passed_on).await
}

/// Each port has a file, so that servers side by side keep theirs apart.
fn start_log(settings: &Settings) -> anyhow::Result<PathBuf> {
    let folder = state_folder(settings.state_dir.clone())?;
    let path = folder.join(format!("launch-{}.log", settings.port()));
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let file = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&folder)
        .and_then(|()| options.open(&path))
        .with_context(|| format!("cannot write {}; check --state-dir", path.display()))?;
    log::start_with_file(file)?;
    Ok(path)
}
