//! `reflexd serve`: wires the model, the engine and the routes together.

use std::io::ErrorKind;
use std::num::NonZeroUsize;
use std::panic;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use axum::serve::ListenerExt;
use reflexd_chat::Prompter;
use reflexd_compute::{Backend, Cpu, InstructionSet, PAGE_TOKENS};
use reflexd_engine::Engine;
use reflexd_model::{Checkpoint, Model, ModelOptions};
use reflexd_step::Executor;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::local::{Limits, LocalModel};
use crate::memory::{self, Needs, Plan, size};
use crate::settings::{Device, Settings};
use crate::{http, hub};

/// Enough for the matrix kernels to reach full speed. More would only delay cancellations and newcomers.
const CPU_STEP_TOKENS: usize = 192;

/// HTTP is light work, and every further thread competes with the kernels for cores.
const HTTP_THREADS: usize = 2;

const MAX_THREADS: usize = 1024;

pub(crate) fn serve(settings: Settings) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(HTTP_THREADS).enable_all().build()?;
    let outcome = runtime.block_on(async {
        // Bind first, so that a taken port is reported before a long download. Early clients wait in the backlog.
        let listener = bind(settings.address()).await?;
        let folder = hub::locate(settings.model()).await?;
        let (model, engine_stopped) = match settings.device() {
            Device::Auto | Device::Cpu => load(&settings, &folder)?,
        };
        info!("listening on http://{}", listener.local_addr()?);
        // Without this, small stream chunks would wait for acknowledgements.
        let listener = listener.tap_io(|connection| connection.set_nodelay(true).unwrap_or_default());
        tokio::select! {
            served = axum::serve(listener, http::router(Arc::new(model))) => Ok(served?),
            _ = engine_stopped => bail!("the engine stopped unexpectedly"),
        }
    });
    // Dropping the runtime would wait for blocking work, such as a name look-up that never returns.
    runtime.shutdown_background();
    outcome
}

async fn bind((host, port): (&str, u16)) -> anyhow::Result<TcpListener> {
    TcpListener::bind((host, port)).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!("port {port} on {host} is already in use; choose another with --port"),
        _ => anyhow!("cannot listen on {host}:{port}: {error}; check --host and --port"),
    })
}

/// Also returns a receiver that wakes if the engine's thread ends.
fn load(settings: &Settings, folder: &Path) -> anyhow::Result<(LocalModel, oneshot::Receiver<()>)> {
    let checkpoint = Checkpoint::open(folder)?;
    let prompter = load_prompter(folder, settings.chat_template.as_deref())?;
    let (threads, isa) = (threads(settings)?, InstructionSet::best());
    let backend = Cpu::new(threads, isa)?;

    let quantization = settings.quantization();
    let needs = Needs {
        weight_bytes: checkpoint.weight_bytes(quantization),
        page_bytes: backend.page_bytes(&checkpoint.config.layers),
        trained_context: checkpoint.config.trained_context,
        context: settings.context.map(NonZeroUsize::get),
        kv_bytes: settings.kv_memory.map(|size| size.as_u64().try_into().unwrap_or(usize::MAX)),
    };
    let plan = memory::plan(&needs, memory::available()?)?;
    let options = ModelOptions { quantization, kv_pages: plan.kv_pages, step_tokens: CPU_STEP_TOKENS };
    let (engine, stopped) = spawn_engine(Model::load(backend, &checkpoint, options)?)?;

    info!("loaded {} on the CPU ({isa}, {threads} threads)", settings.model());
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

/// Two threads on one core would only share its vector units.
fn threads(settings: &Settings) -> anyhow::Result<NonZeroUsize> {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let cores = sysinfo::System::physical_core_count().ok().and_then(NonZeroUsize::new).unwrap_or(allowed);
    let threads = settings.threads.unwrap_or(allowed.min(cores));
    ensure!(threads.get() <= MAX_THREADS, "--threads may be at most {MAX_THREADS}");
    Ok(threads)
}

fn spawn_engine(mut model: impl Executor + Send + 'static) -> anyhow::Result<(Engine, oneshot::Receiver<()>)> {
    let (engine, inbox) = reflexd_engine::channel();
    let (alive, stopped) = oneshot::channel();
    let run = move || {
        let _dropped_however_this_ends = alive;
        inbox.serve(&mut model);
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
        warn!("the KV cache limits the context to {context} of the model's {trained} tokens; --kv-memory raises it");
    }
    if !prompter.has_template() {
        warn!("the model has no chat template, so only /v1/completions works; --chat-template supplies one");
    }
}
