//! Loads a model, and starts the engine that runs it.

use std::num::NonZeroUsize;
use std::panic;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use reflexd_chat::Prompter;
use reflexd_checkpoint::gguf::Metadata;
use reflexd_compute::PAGE_TOKENS;
use reflexd_engine::{Engine, Store};
use reflexd_generate::{Counters, Generator, Limits};
use reflexd_model::{Checkpoint, Quantization};
use reflexd_step::{Executor, StepError};
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::device::{Loaded, Opened, Purpose};
use crate::memory::{Needs, Plan, size};
use crate::options::LoadOptions;
use crate::{fingerprint, tiers};

/// Wakes however the engine's thread ends.
pub type Stopped = oneshot::Receiver<StepError>;

/// A model whose engine is running.
pub struct Running {
    pub model: Arc<Generator>,
    pub stopped: Stopped,
    checkpoint: Checkpoint,
    template: Option<PathBuf>,
}

impl Running {
    /// The first time, this reads all its files.
    pub fn fingerprint(&self, options: &LoadOptions) -> anyhow::Result<String> {
        fingerprint::of_decoder(options, &self.checkpoint, self.template.as_deref())
    }
}

pub fn load(
    options: &LoadOptions,
    device: Opened,
    name: &str,
    path: &Path,
    purpose: Purpose,
) -> anyhow::Result<Running> {
    let mut checkpoint = Checkpoint::open(path)?;
    let template = options
        .chat_template
        .as_deref()
        .filter(|_| purpose == Purpose::Serving);
    let prompter = load_prompter(path, checkpoint.metadata.take(), template)?;
    ensure!(
        purpose == Purpose::Serving || prompter.describe_calls().is_some(),
        "{name} has no chat template, which a judge needs"
    );
    let Loaded {
        executor,
        access,
        needs,
        plan,
        place,
        tables,
        metrics,
    } = device.load(options, &checkpoint, purpose)?;

    info!(
        "loaded {name}{} on {place}",
        if purpose == Purpose::Judging {
            ", the judge,"
        } else {
            ""
        }
    );
    report_memory(&needs, &plan);
    if checkpoint.is_quantized() && options.quantization != Quantization::None {
        warn!("--quant does not change the weights that {name} has quantized already");
    }
    tables.describe().inspect(|line| info!("{line}"));
    match prompter.describe_calls() {
        Some(_) if purpose == Purpose::Judging => {}
        Some(syntax) => info!("tool calls use {syntax}"),
        None => warn!(
            "the model has no chat template, so only /v1/completions works; --chat-template supplies one"
        ),
    }
    let page_bytes = access.porters[0].slot_bytes() as u64;
    // A judge's prompts are never stored.
    let store = if purpose == Purpose::Serving {
        tiers::open(options, &checkpoint, access)?
    } else {
        None
    };
    let (engine, stopped) = spawn_engine(executor, store.clone(), options.speculates)?;
    let counters = Counters::new(&engine, store, page_bytes, metrics);
    let limits = Limits {
        vocabulary: checkpoint.config.vocab_size,
        context: plan.context,
        max_output_tokens: options
            .max_output_tokens
            .map_or(usize::MAX, NonZeroUsize::get),
    };
    let model = Arc::new(Generator::new(
        name,
        engine,
        prompter,
        checkpoint.generation.clone(),
        limits,
        counters,
    ));
    Ok(Running {
        model,
        stopped,
        checkpoint,
        template: template.map(Path::to_owned),
    })
}

/// `tokenizers` panics on some malformed files, which deserve the same one line as any other.
pub fn without_panic<T>(load: impl FnOnce() -> T) -> Option<T> {
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let loaded = panic::catch_unwind(panic::AssertUnwindSafe(load));
    panic::set_hook(report_panic);
    loaded.ok()
}

pub fn load_prompter(
    path: &Path,
    gguf: Option<Metadata>,
    template: Option<&Path>,
) -> anyhow::Result<Prompter> {
    let (loaded, file) = match gguf {
        Some(metadata) => (
            without_panic(|| Prompter::from_gguf(path, &metadata, template)),
            path.to_owned(),
        ),
        None => (
            without_panic(|| Prompter::load(path, template)),
            path.join(reflexd_chat::files::TOKENIZER),
        ),
    };
    Ok(loaded.ok_or_else(|| {
        anyhow!(
            "{}: the tokenizer that it describes does not work",
            file.display()
        )
    })??)
}

fn spawn_engine(
    mut executor: Box<dyn Executor + Send>,
    store: Option<Arc<dyn Store>>,
    speculates: bool,
) -> anyhow::Result<(Engine, Stopped)> {
    let (engine, inbox) = reflexd_engine::channel(executor.capacity(), store, speculates);
    let (stop, stopped) = oneshot::channel();
    let run = move || {
        if let Err(error) = inbox.serve(&mut *executor) {
            stop.send(error).ok();
        }
    };
    std::thread::Builder::new()
        .name("engine".into())
        .spawn(run)
        .context("could not start the engine's thread")?;
    Ok((engine, stopped))
}

fn report_memory(needs: &Needs, plan: &Plan) {
    let (context, trained) = (plan.context, needs.trained_context);
    let (weights, cache) = (
        size(needs.weight_bytes),
        size(needs.cache_bytes(plan.cache)),
    );
    let beside = match (plan.cache.side, needs.costs.window) {
        (0, _) => String::new(),
        (pages, Some(_)) => format!(", and {} in the layers with a window", pages * PAGE_TOKENS),
        (slots, None) => format!(", and {slots} recurrent states"),
    };
    let tokens = plan.cache.pages * PAGE_TOKENS;
    info!(
        "weights {weights}; KV cache up to {cache} ({tokens} tokens{beside}); context {context} tokens"
    );
    if context > trained {
        warn!(
            "--context is beyond the {trained} tokens that the model was trained for, so long prompts will get poor replies"
        );
    } else if context < trained && needs.context.is_none() {
        let cure = if needs.kv_bytes.is_some() {
            "raise --kv-memory"
        } else {
            "free memory, or try a stronger --quant"
        };
        warn!(
            "the KV cache limits the context to {context} of the model's {trained} tokens; {cure}"
        );
    }
}
