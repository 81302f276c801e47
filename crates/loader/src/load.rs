//! Puts a model together from its checkpoint, its tokenizer and an engine.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::ensure;
use reflexd_chat::ChatProcessor;
use reflexd_chat::judge::{JudgeFormat, Prompting};
use reflexd_checkpoint::FileError;
use reflexd_generate::{Generator, Limits, Runner};
use reflexd_model::{Checkpoint, Quantization};
use tracing::{info, warn};

use crate::device::OpenDevice;
use crate::engine::{self, EngineStopped};
use crate::fingerprint;
use crate::options::{LoadOptions, ModelRole};
use crate::planning::Planning;
use crate::sampling::{self, Defaults};
use crate::tokenizer::load_processor;

/// A model that takes requests.
pub struct RunningModel {
    pub model: Arc<Generator>,
    pub stopped: EngineStopped,
    pub checkpoint: Arc<Checkpoint>,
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
    device: OpenDevice,
    name: &str,
    path: &Path,
    role: ModelRole,
) -> anyhow::Result<RunningModel> {
    let opened = OpenedModel::open(options, name, path, role)?;
    let planning = Planning {
        options,
        checkpoint: &opened.checkpoint,
        role,
    };
    let started = engine::start(planning, device, name)?;
    let runner = Box::new(started.running);
    Ok(opened.run_on(options, runner, started.stopped, started.context))
}

/// All of a model but its weights and its cache.
pub(crate) struct OpenedModel {
    pub(crate) checkpoint: Arc<Checkpoint>,
    name: String,
    role: ModelRole,
    sampling: Defaults,
    processor: ChatProcessor,
}

impl OpenedModel {
    pub(crate) fn open(
        options: &LoadOptions,
        name: &str,
        path: &Path,
        role: ModelRole,
    ) -> anyhow::Result<Self> {
        let mut checkpoint = Checkpoint::open(path)?;
        Ok(Self {
            name: name.to_owned(),
            role,
            sampling: sampling::defaults(&checkpoint),
            processor: load_processor_for(options, name, &mut checkpoint, role)?,
            checkpoint: Arc::new(checkpoint),
        })
    }

    pub(crate) fn run_on(
        self,
        options: &LoadOptions,
        runner: Box<dyn Runner>,
        stopped: EngineStopped,
        context: usize,
    ) -> RunningModel {
        self.log(options);
        let checkpoint = self.checkpoint;
        let limits = Limits {
            vocabulary: checkpoint.config.vocab_size,
            context,
            max_output_tokens: options
                .max_output_tokens
                .map_or(usize::MAX, NonZeroUsize::get),
        };
        let mut defaults = checkpoint.generation.clone();
        defaults.sampling = self.sampling.params;
        let judge = checkpoint.judge.as_ref();
        let pointer_head = judge.and_then(|judge| judge.pointer_head.clone());
        let generator = Generator::new(
            &self.name,
            runner,
            self.processor,
            pointer_head,
            defaults,
            limits,
        );
        RunningModel {
            model: Arc::new(generator),
            stopped,
            checkpoint,
            template: template(options, self.role).map(Path::to_owned),
        }
    }

    fn log(&self, options: &LoadOptions) {
        let name = &self.name;
        log_oddities(options, name, &self.checkpoint);
        if let Some(judge) = &self.checkpoint.judge {
            let kind = &judge.kind;
            info!("{name} is a trained judge of the kind {kind}, and writes no text");
        } else if self.role == ModelRole::Served {
            log_call_syntax(&self.processor);
            info!("{}", self.sampling);
        }
    }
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
