//! `reflexd serve`: wires the model, the engine and the routes together.

use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::panic;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use axum::serve::ListenerExt;
use reflexd_chat::Prompter;
use reflexd_compute::PAGE_TOKENS;
use reflexd_engine::Engine;
use reflexd_model::Checkpoint;
use reflexd_step::{Executor, StepError};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::device::{Loaded, Opened};
use crate::local::{Limits, LocalModel};
use crate::memory::{Needs, Plan, size};
use crate::settings::Settings;
use crate::{http, hub};

/// HTTP is light work, and every further thread competes with the kernels for cores.
const HTTP_THREADS: usize = 2;

/// After the engine has stopped, the time for its requests to get their errors.
const FAREWELL: Duration = Duration::from_secs(1);

/// Wakes however the engine's thread ends.
type Stopped = oneshot::Receiver<StepError>;

pub(crate) fn serve(settings: Settings) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(HTTP_THREADS).enable_all().build()?;
    let outcome = runtime.block_on(async {
        // Bind first, so that a taken port is reported before a long download. Early clients wait in the backlog.
        let listener = bind(settings.address()).await?;
        let device = Opened::new(&settings)?;
        let folder = hub::locate(settings.model()).await?;
        let (model, engine_stopped) = load(&settings, device, &folder)?;
        info!("listening on http://{}", listener.local_addr()?);
        // Without this, small stream chunks would wait for acknowledgements.
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap_or_default());
        tokio::select! {
            served = axum::serve(listener, http::router(Arc::new(model))) => Ok(served?),
            cause = last_words(engine_stopped) => bail!("the engine stopped: {cause}"),
        }
    });
    // Dropping the runtime would wait for blocking work, such as a name look-up that never returns.
    runtime.shutdown_background();
    outcome
}

async fn last_words(stopped: Stopped) -> String {
    let cause = stopped.await.map_or_else(|_| "it crashed".to_owned(), |error| error.to_string());
    tokio::time::sleep(FAREWELL).await;
    cause
}

async fn bind((host, port): (&str, u16)) -> anyhow::Result<TcpListener> {
    TcpListener::bind((host, port)).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!("port {port} on {host} is already in use; choose another with --port"),
        _ => anyhow!("cannot listen on {host}:{port}: {error}; check --host and --port"),
    })
}

fn load(settings: &Settings, device: Opened, folder: &Path) -> anyhow::Result<(LocalModel, Stopped)> {
    let checkpoint = Checkpoint::open(folder)?;
    let prompter = load_prompter(folder, settings.chat_template.as_deref())?;
    let Loaded { executor, needs, plan, place } = device.load(settings, &checkpoint)?;
    let (engine, stopped) = spawn_engine(executor)?;

    info!("loaded {} on {place}", settings.model());
    report(&needs, &plan, &prompter);
    let limits = Limits {
        vocabulary: checkpoint.config.vocabulary,
        context: plan.context,
        max_output_tokens: settings.max_output_tokens.map_or(usize::MAX, NonZeroUsize::get),
    };
    Ok((LocalModel::new(settings.model(), engine, prompter, checkpoint.generation, limits), stopped))
}

/// `tokenizers` panics on some malformed files, which deserve the same one line as any other.
fn load_prompter(folder: &Path, template: Option<&Path>) -> anyhow::Result<Prompter> {
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let loaded = panic::catch_unwind(|| Prompter::load(folder, template));
    panic::set_hook(report_panic);
    let path = folder.join(reflexd_chat::files::TOKENIZER);
    Ok(loaded.map_err(|_| anyhow!("{}: the tokenizer that it describes does not work", path.display()))??)
}

fn spawn_engine(mut executor: Box<dyn Executor + Send>) -> anyhow::Result<(Engine, Stopped)> {
    let (engine, inbox) = reflexd_engine::channel();
    let (stop, stopped) = oneshot::channel();
    let run = move || {
        if let Err(error) = inbox.serve(&mut *executor) {
            stop.send(error).ok();
        }
    };
    std::thread::Builder::new().name("engine".into()).spawn(run).context("could not start the engine's thread")?;
    Ok((engine, stopped))
}

fn report(needs: &Needs, plan: &Plan, prompter: &Prompter) {
    let (context, trained) = (plan.context, needs.trained_context);
    let (weights, cache) = (size(needs.weight_bytes), size(plan.kv_pages * needs.page_bytes));
    info!(
        "weights {weights}; KV cache up to {cache} ({} tokens); context {context} tokens",
        plan.kv_pages * PAGE_TOKENS
    );
    if context > trained {
        warn!(
            "--context is beyond the {trained} tokens that the model was trained for, so long prompts will get poor replies"
        );
    } else if context < trained && needs.context.is_none() {
        let cure =
            if needs.kv_bytes.is_some() { "raise --kv-memory" } else { "free memory, or try a stronger --quant" };
        warn!("the KV cache limits the context to {context} of the model's {trained} tokens; {cure}");
    }
    match prompter.describe_calls() {
        Some(syntax) => info!("tool calls use {syntax}"),
        None => warn!("the model has no chat template, so only /v1/completions works; --chat-template supplies one"),
    }
}
