//! `reflexd serve`: wires the models, the cascade and the routes together.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use axum::serve::ListenerExt;
use futures_util::future::{BoxFuture, select_all};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tracing::info;

use crate::cascade::Prepared;
use crate::device::{Opened, Purpose};
use crate::http::Metrics;
use crate::hub::{self, Wanted};
use crate::load::{Stopped, load};
use crate::local::LocalModel;
use crate::settings::Settings;
use crate::{http, learning};

/// HTTP is light work, and every further thread competes with the kernels for cores.
const HTTP_THREADS: usize = 2;

/// After the engine has stopped, the time for its requests to get their errors.
const FAREWELL: Duration = Duration::from_secs(1);

struct Models {
    served: Arc<LocalModel>,
    judge: Arc<LocalModel>,
    engines_stopped: Vec<Stopped>,
}

/// A server that answers once `serving` is polled.
pub(crate) struct Started {
    pub(crate) address: SocketAddr,
    /// What the log calls its device.
    pub(crate) place: String,
    pub(crate) serving: BoxFuture<'static, anyhow::Result<()>>,
}

pub(crate) fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(HTTP_THREADS).enable_all().build()
}

pub(crate) fn serve(settings: Settings) -> anyhow::Result<()> {
    let runtime = runtime()?;
    let outcome = runtime.block_on(async { start(&settings).await?.serving.await });
    // Dropping the runtime would wait for blocking work, such as a name look-up that never returns.
    runtime.shutdown_background();
    outcome
}

pub(crate) async fn start(settings: &Settings) -> anyhow::Result<Started> {
    // Bind first, so that a taken port is reported before a long download. Early clients wait in the backlog.
    let listener = bind(settings.address()).await?;
    let prepared = Prepared::new(settings)?;
    let device = Opened::new(settings)?;
    let (Opened::Cpu(_, place) | Opened::Cuda(_, place)) = &device;
    let place = place.clone();
    let Models { served, judge, engines_stopped } = load_models(settings, device).await?;
    let encoder = match prepared.learns() {
        true => learning::encoder(settings, prepared.has_teacher()).await?,
        false => None,
    };
    let trajectories = prepared.trajectories();
    let models = [("served", &served), ("judge", &judge)].into_iter().take(engines_stopped.len());
    let metrics = Metrics(models.map(|(role, model)| (role, model.counters.clone())).collect());
    let cascade = prepared.into_cascade(served.clone(), judge, encoder);
    let (router, address) = (http::router(served, cascade, trajectories, metrics), listener.local_addr()?);
    info!("listening on http://{address}");
    // Without this, small stream chunks would wait for acknowledgements.
    let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap_or_default());
    let serving = Box::pin(async {
        tokio::select! {
            served = axum::serve(listener, router) => Ok(served?),
            cause = last_words(engines_stopped) => bail!("the engine stopped: {cause}"),
        }
    });
    Ok(Started { address, place, serving })
}

async fn load_models(settings: &Settings, device: Opened) -> anyhow::Result<Models> {
    let folder = hub::locate(settings.model(), Wanted::Decoder).await?;
    // The judge goes first, since the served model takes most of the memory that is left.
    let judge = match settings.judge_model.as_deref().filter(|name| *name != settings.model()) {
        Some(name) => {
            let judge = async {
                load(
                    settings,
                    device.twin(settings)?,
                    name,
                    &hub::locate(name, Wanted::Decoder).await?,
                    Purpose::Judging,
                )
            };
            Some(judge.await.context("--judge-model")?)
        }
        None => None,
    };
    let (served, stopped) = load(settings, device, settings.model(), &folder, Purpose::Serving)?;
    let (judge, judge_stopped) = judge.unzip();
    let engines_stopped = judge_stopped.into_iter().chain([stopped]).collect();
    Ok(Models { judge: judge.unwrap_or_else(|| Arc::clone(&served)), served, engines_stopped })
}

async fn last_words(engines: Vec<Stopped>) -> String {
    let cause = select_all(engines).await.0.map_or_else(|_| "it crashed".to_owned(), |error| error.to_string());
    tokio::time::sleep(FAREWELL).await;
    cause
}

async fn bind((host, port): (&str, u16)) -> anyhow::Result<TcpListener> {
    TcpListener::bind((host, port)).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!("port {port} on {host} is already in use; choose another with --port"),
        _ => anyhow!("cannot listen on {host}:{port}: {error}; check --host and --port"),
    })
}
