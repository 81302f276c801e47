//! The encoder as `/v1/embeddings` uses it: shared among requests in turn, and loaded on demand
//! unless the settings name one.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use futures_util::FutureExt;
use futures_util::future::Shared;
use reflexd_cascade::run_blocking;
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_encoder::{SentenceEncoder, Workspace};
use reflexd_hub::Wanted;
use reflexd_loader::{LoadOptions, LoadedEncoder};
use reflexd_wire::openai::embeddings::{Content, Output};
use tokio::sync::{Mutex as FairMutex, oneshot};
use tracing::error;

use crate::models::{self, DEFAULT_FOR_EMBEDDINGS};
use crate::runtime;
use crate::settings::Settings;

pub(crate) struct Embedder {
    pub(crate) name: String,
    loaded: Arc<LoadedEncoder>,
    /// The learner has another, so a decision never waits for an embedding.
    workspace: Arc<FairMutex<Workspace>>,
}

impl Embedder {
    fn new(name: &str, loaded: Arc<LoadedEncoder>) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            name: name.to_owned(),
            workspace: Arc::new(FairMutex::new(loaded.workspace()?)),
            loaded,
        }))
    }

    pub(crate) fn encoder(&self) -> &SentenceEncoder {
        &self.loaded.encoder
    }

    /// Each input waits for its turn, so a small request does not wait for the whole of a large
    /// one, and a request that is dropped computes no further input.
    pub(crate) async fn embed(
        &self,
        content: Content,
        dimensions: Option<usize>,
    ) -> Result<Output, ApiError> {
        let loaded = Arc::clone(&self.loaded);
        let mut workspace = Arc::clone(&self.workspace).lock_owned().await;
        run_blocking(move || {
            let encoder = &loaded.encoder;
            let embedding = match &content {
                Content::Text(text) => encoder.encode(&mut workspace, text),
                Content::Tokens(ids) => encoder.encode_tokens(&mut workspace, ids),
            };
            let mut embedding = embedding.map_err(|cause| {
                error!("the encoder failed: {cause}");
                ApiError::new(ErrorKind::Internal, format!("The encoder failed: {cause}."))
            })?;
            if let Some(dimensions) = dimensions {
                encoder.shorten(&mut embedding.vector, dimensions);
            }
            Ok(Output {
                vector: embedding.vector,
                tokens: embedding.tokens,
                is_truncated: embedding.is_truncated,
            })
        })
        .await
    }
}

/// One try at loading the default encoder. If that fails, nothing is sent.
type Attempt = Shared<oneshot::Receiver<Arc<Embedder>>>;

pub(crate) enum EmbedderSource {
    Off,
    Ready(Arc<Embedder>),
    /// The default encoder is downloaded only once somebody has a use for it.
    OnDemand {
        options: Box<LoadOptions>,
        latest: Mutex<Option<Attempt>>,
    },
}

impl EmbedderSource {
    /// `loaded` is the encoder that the server starts with.
    pub(crate) fn new(
        settings: &Settings,
        loaded: Option<Arc<LoadedEncoder>>,
    ) -> anyhow::Result<Self> {
        Ok(match (settings.encoder_model.as_deref(), loaded) {
            (Some(name), Some(loaded)) => Self::Ready(Embedder::new(name, loaded)?),
            (Some(_), None) => Self::Off,
            (None, _) => Self::OnDemand {
                options: Box::new(settings.load_options()),
                latest: Mutex::default(),
            },
        })
    }

    pub(crate) async fn get(&self) -> Result<Arc<Embedder>, ApiError> {
        match self {
            Self::Off => Err(no_encoder()),
            Self::Ready(embedder) => Ok(Arc::clone(embedder)),
            Self::OnDemand { options, latest } => {
                let attempt = join_or_start(latest, options);
                attempt.await.map_err(|_| not_loaded())
            }
        }
    }
}

/// Requests that come during an attempt share its outcome, and the first after a failure tries
/// again.
fn join_or_start(latest: &Mutex<Option<Attempt>>, options: &LoadOptions) -> Attempt {
    let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
    let has_failed = |attempt: &mut Attempt| matches!(attempt.clone().now_or_never(), Some(Err(_)));
    latest.take_if(has_failed);
    latest.get_or_insert_with(|| start(options.clone())).clone()
}

/// A thread of its own lets the download outlast a client that gives up.
fn start(options: LoadOptions) -> Attempt {
    let (sender, receiver) = oneshot::channel();
    let work = move || match load_default(&options) {
        Ok(embedder) => {
            sender.send(embedder).ok();
        }
        Err(cause) => {
            let cause = format!("{cause:#}");
            error!("cannot load the encoder: {}", cause.escape_debug());
        }
    };
    if let Err(cause) = thread::Builder::new().name("encoder".into()).spawn(work) {
        error!("cannot load the encoder: {cause}");
    }
    receiver.shared()
}

fn load_default(options: &LoadOptions) -> anyhow::Result<Arc<Embedder>> {
    let loading = models::load_encoder(options, DEFAULT_FOR_EMBEDDINGS, Wanted::Encoder);
    let loaded = runtime::single_threaded()?.block_on(loading)?;
    Embedder::new(DEFAULT_FOR_EMBEDDINGS, loaded)
}

fn no_encoder() -> ApiError {
    let message = "This server makes no embeddings, since its --encoder-model is `none`.";
    ApiError {
        code: Some("model_not_found"),
        ..ApiError::new(ErrorKind::NotFound, message)
    }
}

/// The cause can name the server's folders and hosts, so only the log has it.
fn not_loaded() -> ApiError {
    let message = format!(
        "The encoder, {DEFAULT_FOR_EMBEDDINGS}, could not be downloaded or loaded; see the server's \
         log. Without a network, give --encoder-model a folder."
    );
    ApiError::new(ErrorKind::Unavailable, message)
}
