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

use super::response_store::MemoryStore;
use super::served_models::ServedModels;
use super::stats::{RequestStats, unix_time};
use crate::embedder::EmbedderSource;
use crate::recall::RecallService;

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
    pub(crate) recall: Option<RecallService>,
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
    pub(super) recall: Option<Arc<RecallService>>,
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
            recall: services.recall.map(Arc::new),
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
        let message = "This server keeps no runs. Start it with --store-trajectories.";
        self.runs.as_ref().ok_or_else(|| ApiError {
            code: Some("runs_not_stored"),
            is_permanent: true,
            ..ApiError::new(ErrorKind::Conflict, message)
        })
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

/// A request's body counts against the queue while it is received.
impl FromRef<App> for Arc<Queue> {
    fn from_ref(app: &App) -> Self {
        Arc::clone(&app.queue)
    }
}
