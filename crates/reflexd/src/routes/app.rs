//! The state that all routes share.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::FromRef;
use reflexd_cascade::Cascade;
use reflexd_chat::{ApiError, ErrorKind, LocalModel};
use reflexd_experience::Runs;
use reflexd_generate::Generator;
use reflexd_http::{Access, Halt, Queue};
use reflexd_wire::{Caller, DecodeContext, DecodedRequest, Protocol, RoutingOptions};
use tokio::sync::Mutex;

use super::response_store::MemoryStore;
use super::served_models::ServedModels;
use super::stats::{RequestStats, unix_time};
use crate::embedder::EmbedderSource;
use crate::experience::Experience;

/// The responses that a later request may continue take at most this much memory.
const STORE_BYTES: usize = 128 << 20;

/// What the routes are built on.
pub(crate) struct Services {
    pub(crate) models: ServedModels,
    pub(crate) separate_judge: Option<Arc<Generator>>,
    pub(crate) cascade: Cascade,
    pub(crate) embedder: EmbedderSource,
    /// The store of runs, if requests and replies are to be kept in it.
    pub(crate) runs: Option<Runs>,
    /// It is there if the store is.
    pub(crate) experience: Option<Experience>,
    pub(crate) ledger_folder: Option<PathBuf>,
    pub(crate) access: Access,
    pub(crate) max_queue: usize,
    pub(crate) halt: Halt,
}

/// This is cloned for every request, so it holds only handles.
#[derive(Clone)]
pub(super) struct App {
    pub(super) models: Arc<ServedModels>,
    pub(super) separate_judge: Option<Arc<Generator>>,
    pub(super) cascade: Arc<Cascade>,
    pub(super) embedder: Arc<EmbedderSource>,
    /// The model names that go to the cascade. Any other name means a served model.
    pub(super) routed_models: Arc<[String]>,
    pub(super) runs: Option<Runs>,
    pub(super) experience: Option<Arc<Experience>>,
    /// Whoever reads the runs for advice holds this.
    pub(super) advising: Arc<Mutex<()>>,
    pub(super) ledger_folder: Option<Arc<Path>>,
    pub(super) store: Arc<MemoryStore>,
    pub(super) access: Arc<Access>,
    pub(super) queue: Arc<Queue>,
    pub(super) stats: Arc<RequestStats>,
    pub(super) halt: Halt,
    /// When the server started, in seconds since 1970.
    pub(super) started: u64,
}

impl App {
    pub(super) fn new(services: Services) -> Self {
        Self {
            models: Arc::new(services.models),
            separate_judge: services.separate_judge,
            routed_models: services.cascade.chat_models().into(),
            cascade: Arc::new(services.cascade),
            embedder: Arc::new(services.embedder),
            runs: services.runs,
            experience: services.experience.map(Arc::new),
            advising: Arc::default(),
            ledger_folder: services.ledger_folder.map(Into::into),
            store: Arc::new(MemoryStore::new(STORE_BYTES)),
            access: Arc::new(services.access),
            queue: Arc::new(Queue::new(services.max_queue)),
            stats: Arc::new(RequestStats::new()),
            halt: services.halt,
            started: unix_time(),
        }
    }

    /// Refuses a `model` that is likely to be a slip. An adapter's own name is none.
    pub(super) fn check_name(
        &self,
        chosen: &Generator,
        routing: &RoutingOptions,
    ) -> Result<(), ApiError> {
        if chosen.has_adapter() {
            return Ok(());
        }
        self.cascade.check_model(routing)
    }

    /// The store of runs, for a request that makes no sense without one.
    pub(super) fn require_runs(&self) -> Result<&Runs, ApiError> {
        self.runs.as_ref().ok_or_else(runs_not_stored)
    }

    pub(super) fn require_experience(&self) -> Result<&Experience, ApiError> {
        self.experience.as_deref().ok_or_else(runs_not_stored)
    }

    /// Playbooks change others' prompts and advice quotes them, so neither is for strangers.
    pub(super) fn require_known_caller(&self, caller: &Caller) -> Result<(), ApiError> {
        if self.access.may_quote(caller, &caller.name) {
            return Ok(());
        }
        let message = "Without API keys, playbooks and advice are served only on loopback. \
                       Start the server with --api-key.";
        Err(ApiError::new(ErrorKind::Forbidden, message))
    }

    pub(super) fn decode(
        &self,
        model: &Generator,
        protocol: Protocol,
        caller: &Arc<Caller>,
        body: &[u8],
    ) -> Result<DecodedRequest, ApiError> {
        let context = DecodeContext {
            model: model.name(),
            routed_models: &self.routed_models,
            now: unix_time(),
            sampling: &model.default_sampling,
            store: self.store.clone(),
            caller,
        };
        protocol.decode(body, &context)
    }
}

fn runs_not_stored() -> ApiError {
    let message = "This server keeps no runs. Start it with --store-trajectories.";
    ApiError {
        code: Some("runs_not_stored"),
        is_permanent: true,
        ..ApiError::new(ErrorKind::Conflict, message)
    }
}

/// A request's body counts against the queue while it is received.
impl FromRef<App> for Arc<Queue> {
    fn from_ref(app: &App) -> Self {
        Arc::clone(&app.queue)
    }
}
