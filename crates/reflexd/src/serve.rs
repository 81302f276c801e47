//! `reflexd serve`: wires the models, the cascade and the routes together.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use axum::Router;
use futures_util::future::{BoxFuture, join_all, select_all};
use futures_util::stream::{self, Stream, StreamExt};
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_http::{Access, Connections, Halt};
use reflexd_hub::{self as hub, Wanted};
use reflexd_loader::{Opened, Purpose, Running, Stopped, load};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::cascade::Prepared;
use crate::learning;
use crate::routes::{self, Services};
use crate::settings::Settings;

/// HTTP is light work, and every further thread competes with the kernels for cores.
const HTTP_THREADS: usize = 2;

/// For parsing, rendering and tokenizing. It also bounds the memory that those take.
const BLOCKING_THREADS: usize = 16;

/// After a halt, the time for requests to get their errors.
const FAREWELL: Duration = Duration::from_secs(1);

/// For what the disk cache, the ledger and the heads still have to write.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);

/// A server that has all it needs, and does not answer yet.
pub(crate) struct Started {
    pub(crate) address: SocketAddr,
    /// What the log calls its device.
    pub(crate) place: String,
    listener: TcpListener,
    router: Router,
    halt: Halt,
    drain: Duration,
    engines_stopped: Vec<Stopped>,
    flushed: BoxFuture<'static, ()>,
}

/// A server that answers no more.
pub(crate) struct Ended {
    pub(crate) failure: Option<anyhow::Error>,
    /// Ready once every task has been dropped, and all is written.
    flushed: BoxFuture<'static, ()>,
}

pub(crate) fn runtime() -> io::Result<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(HTTP_THREADS)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()
}

pub(crate) fn serve(settings: Settings) -> anyhow::Result<()> {
    let runtime = runtime()?;
    let ended = runtime
        .block_on(async { anyhow::Ok(start(&settings).await?.serve_until(stop_signals()?).await) });
    // Dropping the runtime would wait for blocking work, such as a name look-up that never returns.
    runtime.shutdown_timeout(FAREWELL);
    let Ended { failure, flushed } = ended?;
    let waited = Builder::new_current_thread()
        .enable_time()
        .build()?
        .block_on(async { timeout(FLUSH_LIMIT, flushed).await });
    failure.map_or(Ok(()), Err)?;
    waited.map_err(|_| {
        anyhow!("stopped before all was written, since the disk took over {FLUSH_LIMIT:?}")
    })?;
    info!("stopped");
    Ok(())
}

fn stop_signals() -> io::Result<impl Stream<Item = ()>> {
    let arrivals = |kind| {
        signal(kind).map(|mut signal| stream::poll_fn(move |context| signal.poll_recv(context)))
    };
    Ok(stream::select(
        arrivals(SignalKind::terminate())?,
        arrivals(SignalKind::interrupt())?,
    ))
}

pub(crate) async fn start(settings: &Settings) -> anyhow::Result<Started> {
    let access = access(settings)?;
    // Bind first, so that a taken port is reported before a long download. Early clients wait in the backlog.
    let listener = bind(settings.address()).await?;
    let prepared = Prepared::new(settings)?;
    let device = Opened::new(&settings.load_options())?;
    let (Opened::Cpu(_, place) | Opened::Cuda(_, place)) = &device;
    let place = place.clone();
    let (served, second_judge) = load_models(settings, device).await?;
    let judge = second_judge.as_ref().unwrap_or(&served);
    let models = match prepared.learns() {
        true => Some(learning::models(settings, &served, judge, prepared.has_teacher()).await?),
        false => None,
    };
    let (trajectories, ledger_folder, halt) = (
        prepared.trajectories(),
        prepared.ledger_folder(),
        Halt::default(),
    );
    let cascade = prepared.into_cascade(served.model.clone(), judge.model.clone(), models);
    let mut counters = vec![("served", served.model.counters.clone())];
    let mut engines_stopped = vec![served.stopped];
    if let Some(judge) = second_judge {
        counters.push(("judge", judge.model.counters.clone()));
        engines_stopped.push(judge.stopped);
    }
    let (flushed, max_queue) = (Box::pin(cascade.closing()), settings.max_queue());
    access.announce();
    let router = routes::router(Services {
        model: served.model,
        counters,
        cascade,
        trajectories,
        ledger_folder,
        access,
        max_queue,
        halt: halt.clone(),
    });
    Ok(Started {
        address: listener.local_addr()?,
        place,
        listener,
        router,
        halt,
        drain: settings.drain(),
        engines_stopped,
        flushed,
    })
}

fn access(settings: &Settings) -> anyhow::Result<Access> {
    let (keys, (host, _)) = (settings.keys()?, settings.address());
    ensure!(
        !keys.is_empty() || settings.is_on_loopback() || settings.allow_keyless == Some(true),
        "--host {host} lets other machines in, and no key is set; give --api-key, or --allow-keyless to let in anyone"
    );
    let hosts = settings
        .allowed_host
        .iter()
        .map(String::as_str)
        .chain([host]);
    Access::new(keys, hosts, settings.is_on_loopback())
}

impl Started {
    /// The first of `stops` lets the requests under way finish, and the second cuts them short.
    pub(crate) async fn serve_until(self, stops: impl Stream<Item = ()>) -> Ended {
        let Self {
            address,
            listener,
            router,
            halt,
            drain,
            mut engines_stopped,
            flushed,
            ..
        } = self;
        let (mut stops, connections) = (pin!(stops), Connections::new(router));
        let mut death = Box::pin(async {
            select_all(&mut engines_stopped)
                .await
                .0
                .map_or_else(|_| "it crashed".to_owned(), |error| error.to_string())
        });
        info!("listening on http://{address}");
        let mut cause = tokio::select! {
            never = connections.accept(listener) => match never {},
            _ = stops.next() => None,
            cause = &mut death => Some(cause),
        };
        let mut closed = pin!(connections.close());
        let mut is_closed = false;
        if cause.is_none() {
            info!(
                "stopping; requests under way have {} s to finish, or until a second signal",
                drain.as_secs()
            );
            tokio::select! {
                () = &mut closed => is_closed = true,
                () = sleep(drain) => warn!("cutting short the requests that are left"),
                _ = stops.next() => {}
                died_of = &mut death => cause = Some(died_of),
            }
        }
        if !is_closed {
            halt.call(match &cause {
                Some(cause) => {
                    ApiError::new(ErrorKind::Internal, format!("The request failed: {cause}."))
                }
                None => ApiError {
                    retry_after_s: Some(1),
                    ..ApiError::new(ErrorKind::Unavailable, "The server is shutting down.")
                },
            });
            timeout(FAREWELL, closed).await.ok();
        }
        drop(death);
        // An engine ends with its last handle, once it has written its pages.
        let engines = join_all(engines_stopped.into_iter().filter(|_| cause.is_none()));
        let flushed = Box::pin(async {
            flushed.await;
            engines.await;
        });
        Ended {
            failure: cause.map(|cause| anyhow!("the engine stopped: {cause}")),
            flushed,
        }
    }
}

/// The served model, and the judge if that is another.
async fn load_models(
    settings: &Settings,
    device: Opened,
) -> anyhow::Result<(Running, Option<Running>)> {
    let folder = hub::locate(settings.model(), Wanted::Decoder).await?;
    // The judge goes first, since the served model takes most of the memory that is left.
    let judge = match settings
        .judge_model
        .as_deref()
        .filter(|name| *name != settings.model())
    {
        Some(name) => {
            let judge = async {
                load(
                    &settings.load_options(),
                    device.twin(&settings.load_options())?,
                    name,
                    &hub::locate(name, Wanted::Decoder).await?,
                    Purpose::Judging,
                )
            };
            Some(judge.await.context("--judge-model")?)
        }
        None => None,
    };
    Ok((
        load(
            &settings.load_options(),
            device,
            settings.model(),
            &folder,
            Purpose::Serving,
        )?,
        judge,
    ))
}

async fn bind((host, port): (&str, u16)) -> anyhow::Result<TcpListener> {
    TcpListener::bind((host, port))
        .await
        .map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => {
                anyhow!("port {port} on {host} is already in use; choose another with --port")
            }
            _ => anyhow!("cannot listen on {host}:{port}: {error}; check --host and --port"),
        })
}
