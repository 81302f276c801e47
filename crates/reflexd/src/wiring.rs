//! Wires the models, the cascade and the routes into a server, and runs it until it is stopped.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use axum::Router;
use futures_util::future::{BoxFuture, join_all, select_all};
use futures_util::stream::{Stream, StreamExt};
use reflexd_cascade::Cascade;
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_http::{Access, Connections, Halt};
use reflexd_loader::{EngineStopped, ModelRole, OpenDevice, RunningModel};
use reflexd_wire::adapters::Load;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::adapters::Adapters;
use crate::cascade::CascadeBuilder;
use crate::embedder::EmbedderSource;
use crate::experience::ExperienceBuilder;
use crate::models::{self, Learning, LocalModels};
use crate::routes::{self, ServedModels, Services};
use crate::run_store::RunStore;
use crate::settings::Settings;

/// After a halt, requests have this long to get their errors.
pub(crate) const HALT_GRACE: Duration = Duration::from_secs(1);

/// A server that has all it needs, and does not answer yet.
pub(crate) struct Server {
    pub(crate) address: SocketAddr,
    pub(crate) device_name: String,
    listener: TcpListener,
    router: Router,
    halt: Halt,
    drain: Duration,
    engines: Vec<EngineStopped>,
    cascade_flushed: BoxFuture<'static, ()>,
    run_store: RunStore,
}

/// A server that answers no more.
pub(crate) struct Stopped {
    pub(crate) failure: Option<anyhow::Error>,
    /// This is ready once every task has been dropped and everything is written.
    pub(crate) flushed: BoxFuture<'static, ()>,
}

impl Server {
    pub(crate) async fn start(settings: &Settings) -> anyhow::Result<Self> {
        // Whatever can be refused quickly, such as a taken port, comes before the long download.
        // Clients that connect early wait in the backlog.
        let access = access(settings)?;
        let listener = bind(settings.host(), settings.port()).await?;
        let wanted_adapters = settings.adapters()?;
        let builder = CascadeBuilder::new(settings)?;
        let experience_builder = ExperienceBuilder::new(settings, builder.upstreams())?;
        let run_store = RunStore::open(settings).await?;
        let device = OpenDevice::new(&settings.load_options(), ModelRole::Served)?;
        let device_name = device.name();

        let local = LocalModels::load(settings, device).await?;
        let served = &local.served;
        let judge = local.judge();
        let learning = learning(&builder);
        let encoder = models::encoder(settings, learning).await?;
        let mut learner_models = None;
        if builder.learns() {
            learner_models = Some(models::for_learner(
                settings,
                served,
                judge,
                encoder.clone(),
                learning,
            )?);
        }
        let embedder = EmbedderSource::new(settings, encoder.clone())?;

        let runs = run_store.for_recording();
        let mut experience = None;
        if let Some(runs) = &runs {
            local.set_fingerprints(settings)?;
            experience = Some(experience_builder.build(settings, runs.clone(), encoder)?);
        }
        let ledger_folder = builder.ledger_folder();
        let cascade = builder.build(served.model.clone(), judge.model.clone(), learner_models);
        let adapters = load_adapters(settings, served, &cascade, wanted_adapters).await?;
        let cascade_flushed = Box::pin(cascade.shutdown());

        let judge = local.separate_judge.as_ref();
        let separate_judge = judge.map(|judge| judge.model.clone());
        let mut served = Vec::new();
        let mut engines = Vec::from_iter(local.separate_judge.map(|judge| judge.stopped));
        for running in [local.served].into_iter().chain(local.others) {
            served.push(running.model);
            engines.push(running.stopped);
        }

        access.announce();
        let halt = Halt::default();
        let router = routes::router(Services {
            models: ServedModels::new(served, settings.model_choices(), adapters),
            separate_judge,
            cascade,
            embedder,
            runs,
            experience,
            ledger_folder,
            access,
            max_queue: settings.max_queue(),
            halt: halt.clone(),
        });
        Ok(Self {
            address: listener.local_addr()?,
            device_name,
            listener,
            router,
            halt,
            drain: settings.drain(),
            engines,
            cascade_flushed,
            run_store,
        })
    }

    /// The first of `signals` lets the requests under way finish, and the second cuts them short.
    pub(crate) async fn serve_until(mut self, signals: impl Stream<Item = ()>) -> Stopped {
        let mut signals = pin!(signals);
        let connections = Connections::new(self.router);
        info!("listening on http://{}", self.address);
        let mut failure = tokio::select! {
            never = connections.accept(self.listener) => match never {},
            _ = signals.next() => None,
            cause = engine_failure(&mut self.engines) => Some(cause),
        };

        let mut closed = pin!(connections.close());
        let mut is_closed = false;
        if failure.is_none() {
            let seconds = self.drain.as_secs();
            info!(
                "stopping; requests under way have {seconds} s to finish, \
                 or until a second signal"
            );
            tokio::select! {
                () = &mut closed => is_closed = true,
                () = sleep(self.drain) => warn!("cutting short the requests that are left"),
                _ = signals.next() => {}
                cause = engine_failure(&mut self.engines) => failure = Some(cause),
            }
        }
        if !is_closed {
            self.halt.trigger(halt_error(failure.as_deref()));
            timeout(HALT_GRACE, closed).await.ok();
        }

        // An engine ends with its last handle, once it has written its pages. After a failure the
        // engines are not waited for.
        if failure.is_some() {
            self.engines.clear();
        }
        let flushed = Box::pin(async {
            self.cascade_flushed.await;
            self.run_store.close().await;
            join_all(self.engines).await;
        });
        Stopped {
            failure: failure.map(|cause| anyhow!("the engine stopped: {cause}")),
            flushed,
        }
    }
}

async fn load_adapters(
    settings: &Settings,
    base: &RunningModel,
    cascade: &Cascade,
    wanted: Vec<Load>,
) -> anyhow::Result<Adapters> {
    let mut taken_names = vec![settings.model_name().to_owned()];
    let of_the_cascade = cascade.decision_models().into_iter();
    taken_names.extend(of_the_cascade.map(|(name, _)| name.to_owned()));
    taken_names.extend(settings.model_choices().into_iter().map(|(name, _)| name));
    let adapters = Adapters::new(base, taken_names);
    for load in wanted {
        let subject = format!("--lora {}", load.name);
        let loaded = adapters.load(load).await;
        loaded
            .map_err(|error| anyhow!(error.message))
            .context(subject)?;
    }
    Ok(adapters)
}

fn learning(builder: &CascadeBuilder) -> Learning {
    if !builder.learns() {
        Learning::Off
    } else if builder.has_teacher() {
        Learning::FromTeacher
    } else {
        Learning::FromFeedback
    }
}

/// Waits until any of the engines stops, and returns why.
async fn engine_failure(engines: &mut [EngineStopped]) -> String {
    let (outcome, ..) = select_all(engines).await;
    match outcome {
        Ok(error) => error.to_string(),
        Err(_) => "it crashed".to_owned(),
    }
}

fn halt_error(engine_failure: Option<&str>) -> ApiError {
    match engine_failure {
        Some(cause) => ApiError::new(ErrorKind::Internal, format!("The request failed: {cause}.")),
        None => ApiError {
            retry_after_s: Some(1),
            ..ApiError::new(ErrorKind::Unavailable, "The server is shutting down.")
        },
    }
}

pub(crate) fn access(settings: &Settings) -> anyhow::Result<Access> {
    let keys = settings.keys()?;
    let host = settings.host();
    ensure!(
        !keys.is_empty() || settings.is_on_loopback() || settings.allow_keyless == Some(true),
        "--host {host} lets other machines in, and no key is set; \
         give --api-key, or --allow-keyless to let in anyone"
    );
    let allowed_hosts = settings.allowed_host.iter().map(String::as_str);
    Access::new(keys, allowed_hosts.chain([host]), settings.is_on_loopback())
}

async fn bind(host: &str, port: u16) -> anyhow::Result<TcpListener> {
    let bound = TcpListener::bind((host, port)).await;
    bound.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            anyhow!("port {port} on {host} is already in use; choose another with --port")
        }
        _ => anyhow!("cannot listen on {host}:{port}: {error}; check --host and --port"),
    })
}
