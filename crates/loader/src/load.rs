//! Loads a model, and starts the engine that runs it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use reflexd_chat::ChatProcessor;
use reflexd_chat::judge::{JudgeFormat, Prompting};
use reflexd_checkpoint::FileError;
use reflexd_compute::KvFormat;
use reflexd_engine::Engine;
use reflexd_generate::{Counters, Generator, Limits};
use reflexd_kv_block::Store;
use reflexd_model::{Checkpoint, Quantization, Stages};
use reflexd_step::{Executor, StepError};
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::device::OpenDevice;
use crate::executor::LoadedExecutor;
use crate::options::{LoadOptions, ModelRole};
use crate::plan::Plan;
use crate::planning::Planning;
use crate::tokenizer::load_processor;
use crate::{fingerprint, sampling, tiers};

/// This wakes however the engine's thread ends. It has a value only if a step failed.
pub type EngineStopped = oneshot::Receiver<StepError>;

/// A model whose engine is running.
pub struct RunningModel {
    pub model: Arc<Generator>,
    pub stopped: EngineStopped,
    checkpoint: Checkpoint,
    template: Option<PathBuf>,
}

impl RunningModel {
    pub fn is_trained_judge(&self) -> bool {
        self.checkpoint.judge.is_some()
    }

    /// This reads all of the model's files, unless their digests are already stored.
    pub fn fingerprint(&self, options: &LoadOptions) -> anyhow::Result<String> {
        fingerprint::of_decoder(options, &self.checkpoint, self.template.as_deref())
    }
}

/// `name` is what the user calls the model, and `path` is its folder or GGUF file.
pub fn load(
    options: &LoadOptions,
    mut device: OpenDevice,
    name: &str,
    path: &Path,
    role: ModelRole,
) -> anyhow::Result<RunningModel> {
    let mut checkpoint = Checkpoint::open(path)?;
    let sampling = sampling::defaults(&checkpoint);
    let processor = load_processor_for(options, name, &mut checkpoint, role)?;
    let planning = Planning {
        options,
        checkpoint: &checkpoint,
        role,
    };
    planning.check_fit(&mut device)?;

    let device_name = device.name();
    let gpu_names = device.short_names();
    let loaded = LoadedExecutor::load(planning, device)?;

    match role {
        ModelRole::Served => info!("loaded {name} on {device_name}"),
        ModelRole::Judge => info!("loaded {name}, the judge, on {device_name}"),
    }
    for line in loaded.plan.describe(&gpu_names) {
        info!("{line}");
    }
    warn_of_limits(options, &loaded.plan);
    log_oddities(options, name, &checkpoint);
    if let Some(judge) = &checkpoint.judge {
        let kind = &judge.kind;
        info!("{name} is a trained judge of the kind {kind}, and writes no text");
    } else if role == ModelRole::Served {
        log_call_syntax(&processor);
        info!("{sampling}");
    }

    let cache = loaded.device_cache()?;
    let page_bytes = cache.page_bytes();
    let store = match role {
        ModelRole::Served => tiers::open(options, &checkpoint, cache)?,
        // A judge's prompts are never stored.
        ModelRole::Judge => None,
    };
    let (engine, stopped) = spawn_engine(loaded.stages, store.clone(), options.speculates)?;

    let counters = Counters::new(
        &engine,
        store,
        page_bytes,
        loaded.table_metrics,
        loaded.expert_metrics,
    );
    let limits = Limits {
        vocabulary: checkpoint.config.vocab_size,
        context: loaded.plan.memory.context,
        max_output_tokens: options
            .max_output_tokens
            .map_or(usize::MAX, NonZeroUsize::get),
    };
    let mut defaults = checkpoint.generation.clone();
    defaults.sampling = sampling.params;
    let judge = checkpoint.judge.as_ref();
    let pointer_head = judge.and_then(|judge| judge.pointer_head.clone());
    let generator = Generator::new(
        name,
        engine,
        processor,
        pointer_head,
        defaults,
        limits,
        counters,
    );
    Ok(RunningModel {
        model: Arc::new(generator),
        stopped,
        checkpoint,
        template: template(options, role).map(Path::to_owned),
    })
}

/// Refuses what `load` would refuse for its tokenizer or its chat template. No weight's value
/// matters, so this can be asked before a download.
pub fn check_tokenizer(
    options: &LoadOptions,
    name: &str,
    path: &Path,
    role: ModelRole,
) -> anyhow::Result<()> {
    load_processor_for(options, name, &mut Checkpoint::open(path)?, role).map(drop)
}

fn load_processor_for(
    options: &LoadOptions,
    name: &str,
    checkpoint: &mut Checkpoint,
    role: ModelRole,
) -> anyhow::Result<ChatProcessor> {
    let metadata = checkpoint.metadata.take();
    let processor = load_processor(&checkpoint.path, metadata, template(options, role))?;
    if let Some(judge) = &checkpoint.judge {
        let prompting = Prompting::new(
            &judge.kind,
            judge.template.as_deref(),
            processor.tokenizer(),
        )
        .map_err(|problem| FileError::new(&checkpoint.path, problem))?;
        return Ok(processor.for_judge(JudgeFormat {
            prompting,
            temperatures: judge.temperatures.clone(),
        }));
    }
    ensure!(
        role == ModelRole::Served || processor.describe_calls().is_some(),
        "{name} has no chat template, which a judge needs"
    );
    Ok(processor)
}

/// The file that replaces the model's own chat template.
fn template(options: &LoadOptions, role: ModelRole) -> Option<&Path> {
    match role {
        ModelRole::Served => options.chat_template.as_deref(),
        ModelRole::Judge => None,
    }
}

fn spawn_engine(
    mut executor: Stages,
    store: Option<Arc<dyn Store>>,
    speculates: bool,
) -> anyhow::Result<(Engine, EngineStopped)> {
    let (engine, inbox) = reflexd_engine::channel(executor.capacity(), store, speculates);
    let (stop, stopped) = oneshot::channel();
    let run = move || {
        if let Err(error) = inbox.serve(&mut executor) {
            stop.send(error).ok();
        }
    };
    std::thread::Builder::new()
        .name("engine".into())
        .spawn(run)
        .context("could not start the engine's thread")?;
    Ok((engine, stopped))
}

fn log_oddities(options: &LoadOptions, name: &str, checkpoint: &Checkpoint) {
    let is_rounded = options.quantization != Quantization::None;
    if checkpoint.is_quantized() && is_rounded {
        warn!("--quant does not change the weights that {name} has quantized already");
    }
    let widened = checkpoint.widened();
    if widened > 0 && !is_rounded {
        warn!(
            "{widened} quantized matrices of {name} cannot stay packed, and take 16 bits a \
             weight; --quant q8_0 halves that"
        );
    }
    if let [first, rest @ ..] = checkpoint.unused_tensors() {
        let more = rest.len();
        warn!("the tensor {first:?} of {name} is not used, nor are {more} others");
    }
}

fn log_call_syntax(processor: &ChatProcessor) {
    match processor.describe_calls() {
        Some(syntax) => info!("tool calls use {syntax}"),
        None => warn!(
            "the model has no chat template, so only /v1/completions works; \
             --chat-template supplies one"
        ),
    }
}

fn warn_of_limits(options: &LoadOptions, plan: &Plan) {
    if plan.is_on_a_gpu() && plan.cpu_layers() > 0 {
        warn!(
            "the model is too big for the GPU, so the CPU runs {} of its layers, which is slower; \
             a smaller file, --quant, --kv-bits 8 or a shorter --context leaves it fewer",
            plan.cpu_layers()
        );
    }

    let needs = &plan.needs;
    let context = plan.memory.context;
    let trained = needs.trained_context;
    if context > trained {
        warn!(
            "--context is beyond the {trained} tokens that the model was trained for, \
             so long prompts will get poor replies"
        );
    } else if context < trained && needs.context.is_none() {
        let cure = match needs.kv_bytes {
            Some(_) => "raise --kv-memory",
            None if plan.can_give_way => "--context raises it, at some cost in speed",
            None if needs.role == ModelRole::Served && options.kv_format == KvFormat::Bits16 => {
                "free memory, or use --kv-bits 8 or smaller weights"
            }
            None => "free memory, or use smaller weights",
        };
        warn!(
            "the KV cache limits the context to {context} of the model's {trained} tokens; {cure}"
        );
    }
}
