//! `reflexd serve`: runs a server until a signal comes, and then waits for its files to be written.

use std::io;
use std::time::Duration;

use anyhow::ensure;
use futures_util::stream::{self, Stream};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::runtime;
use crate::settings::Settings;
use crate::wiring::{HALT_GRACE, Server, Stopped};

/// The disk cache, the ledger and the heads have this long to write what is left.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);

pub(crate) fn run(settings: Settings) -> anyhow::Result<()> {
    let settings = settings.with_config_file()?;
    let runtime = runtime::for_serving()?;
    let stopped = runtime.block_on(serve(&settings));
    finish(runtime, stopped)
}

/// Ends a server's tasks, and waits until its files are written.
pub(crate) fn finish(runtime: Runtime, stopped: anyhow::Result<Stopped>) -> anyhow::Result<()> {
    // Dropping the runtime would wait for blocking work, such as a name look-up that never returns.
    runtime.shutdown_timeout(HALT_GRACE);
    let stopped = stopped?;

    let flush = async { timeout(FLUSH_LIMIT, stopped.flushed).await };
    let flushed = runtime::single_threaded()?.block_on(flush);
    if let Some(failure) = stopped.failure {
        return Err(failure);
    }
    ensure!(
        flushed.is_ok(),
        "stopped before all was written, since the disk took over {FLUSH_LIMIT:?}"
    );
    tracing::info!("stopped");
    Ok(())
}

async fn serve(settings: &Settings) -> anyhow::Result<Stopped> {
    let server = Server::start(settings).await?;
    let terminations = signals(SignalKind::terminate())?;
    let interrupts = signals(SignalKind::interrupt())?;
    let stops = stream::select(terminations, interrupts);
    Ok(server.serve_until(stops).await)
}

pub(crate) fn signals(kind: SignalKind) -> io::Result<impl Stream<Item = ()>> {
    let mut signal = signal(kind)?;
    Ok(stream::poll_fn(move |context| signal.poll_recv(context)))
}
