//! Opens the device that the settings ask for, and puts a model on it.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use reflexd_compute::{Backend, ComputeError, Cpu, InstructionSet, KvFormat};
use reflexd_cuda::{Cuda, Driver, Gpu, Unusable};
use reflexd_model::{CacheSize, Checkpoint, LoadError, Model, ModelOptions, TableMetrics};
use reflexd_step::Executor;

use crate::memory::{self, Free, Needs, Plan};
use crate::options::{Device, LoadOptions};
use crate::tables::{Choice, Sizes};
use crate::tiers::Access;

/// Enough for the matrix kernels to reach full speed. More would only delay cancellations and newcomers.
const CPU_STEP_TOKENS: usize = 192;
const GPU_STEP_TOKENS: usize = 2048;

/// Room for the tokenizer, activations and requests.
const CPU_WORKING_BYTES: usize = 200 << 20;

/// Room for graphs, and for the kernels that cuBLAS loads as it needs them.
const GPU_RESERVE_BYTES: usize = 384 << 20;

const MAX_THREADS: usize = 1024;

/// A back end, and what the log calls it.
pub enum Opened {
    Cpu(Box<Cpu>, String),
    Cuda(Box<Cuda>, String),
}

/// What a model is loaded for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// `--context`, `--chat-template` and the settings of the cache are about this one.
    Serving,
    Judging,
}

pub(crate) struct Loaded {
    pub executor: Box<dyn Executor + Send>,
    pub access: Access,
    pub needs: Needs,
    pub plan: Plan,
    pub place: String,
    pub tables: Choice,
    pub metrics: Arc<TableMetrics>,
}

impl Opened {
    pub fn new(options: &LoadOptions) -> anyhow::Result<Self> {
        match options.device {
            Device::Cpu => Self::cpu(options),
            Device::Cuda(ordinal) => {
                Self::cuda(ordinal).with_context(|| format!("cannot use cuda:{ordinal}"))
            }
            Device::Auto => Self::cuda(0).or_else(|reason| {
                tracing::info!("not using a GPU: {reason}");
                Self::cpu(options)
            }),
        }
    }

    fn cpu(options: &LoadOptions) -> anyhow::Result<Self> {
        let (threads, isa) = (
            options.threads.unwrap_or_else(default_threads),
            InstructionSet::best(),
        );
        Ok(Self::Cpu(
            open_cpu(threads)?.into(),
            format!("the CPU ({isa}, {threads} threads)"),
        ))
    }

    fn cuda(ordinal: usize) -> Result<Self, Unusable> {
        let gpu = Driver::load()?.gpu(ordinal)?;
        Ok(Self::Cuda(
            open_gpu(&gpu)?.into(),
            format!("cuda:{ordinal} ({gpu})"),
        ))
    }

    /// Another back end on the same device, for a second model.
    pub fn twin(&self, options: &LoadOptions) -> anyhow::Result<Self> {
        match (self, options.device) {
            (Self::Cpu(..), _) => Self::cpu(options),
            (Self::Cuda(..), Device::Cuda(ordinal)) => Ok(Self::cuda(ordinal)?),
            (Self::Cuda(..), _) => Ok(Self::cuda(0)?),
        }
    }

    pub(crate) fn load(
        self,
        options: &LoadOptions,
        checkpoint: &Checkpoint,
        purpose: Purpose,
    ) -> anyhow::Result<Loaded> {
        let quantization = options.quantization;
        let model_options = |tables: &Choice, cache, step_tokens| {
            tables.options().map(|tables| ModelOptions {
                quantization,
                tables,
                cache,
                step_tokens,
            })
        };
        let kv_format = if purpose == Purpose::Serving {
            options.kv_format
        } else {
            KvFormat::default()
        };
        match self {
            Self::Cpu(mut cpu, place) => {
                cpu.set_kv_format(kv_format);
                let free = Free::Host(memory::available()?);
                let (needs, tables) = needs(
                    &*cpu,
                    free,
                    [CPU_WORKING_BYTES, CPU_STEP_TOKENS],
                    options,
                    checkpoint,
                    purpose,
                )?;
                let plan = announced_plan(&needs, free)?;
                let model = Model::load(
                    *cpu,
                    checkpoint,
                    model_options(&tables, plan.cache, CPU_STEP_TOKENS)?,
                )?;
                let (metrics, access) = (model.table_metrics(), access(&model, false)?);
                Ok(Loaded {
                    metrics,
                    access,
                    executor: Box::new(model),
                    needs,
                    plan,
                    place,
                    tables,
                })
            }
            Self::Cuda(mut cuda, place) => {
                cuda.set_kv_format(kv_format);
                let activation_bytes = Model::<Cuda>::activation_bytes(checkpoint, GPU_STEP_TOKENS);
                let (free, working_bytes) = (
                    Free::Gpu(cuda.memory()?.free),
                    activation_bytes + GPU_RESERVE_BYTES,
                );
                let (needs, tables) = needs(
                    &*cuda,
                    free,
                    [working_bytes, GPU_STEP_TOKENS],
                    options,
                    checkpoint,
                    purpose,
                )?;
                // A first plan refuses what cannot fit before the long upload. The second knows what is really left.
                announced_plan(&needs, free)?;
                let least = CacheSize { pages: 1, side: 1 };
                let model = Model::load(
                    *cuda,
                    checkpoint,
                    model_options(&tables, least, GPU_STEP_TOKENS)?,
                )
                .map_err(with_cure)?;
                let free = model.backend().memory()?.free + needs.weight_bytes + activation_bytes;
                let plan = memory::plan(&needs, Free::Gpu(free))?;
                let model = model
                    .with_cache(plan.cache)
                    .map_err(|error| with_cure(error.into()))?;
                let (metrics, access) = (model.table_metrics(), access(&model, true)?);
                Ok(Loaded {
                    metrics,
                    access,
                    executor: Box::new(model),
                    needs,
                    plan,
                    place,
                    tables,
                })
            }
        }
    }
}

fn access(model: &Model<impl Backend>, is_on_a_gpu: bool) -> anyhow::Result<Access> {
    Ok(Access {
        porters: model.porters()?,
        side: model.capacity().side,
        numerics: model.backend().numerics(),
        is_on_a_gpu,
    })
}

pub fn open_cpu(threads: NonZeroUsize) -> anyhow::Result<Cpu> {
    ensure!(
        threads.get() <= MAX_THREADS,
        "--threads may be at most {MAX_THREADS}"
    );
    Ok(Cpu::new(threads, InstructionSet::best())?)
}

/// A GPU with no room for any model counts as unusable.
pub fn open_gpu(gpu: &Gpu) -> Result<Cuda, Unusable> {
    let cuda = Cuda::new(gpu)?;
    if cuda
        .memory()
        .is_ok_and(|memory| memory.free > GPU_RESERVE_BYTES)
    {
        Ok(cuda)
    } else {
        Err(Unusable::full())
    }
}

/// Two threads on one core would only share its vector units.
pub fn default_threads() -> NonZeroUsize {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let cores = sysinfo::System::physical_core_count()
        .ok()
        .and_then(NonZeroUsize::new);
    allowed.min(cores.unwrap_or(allowed))
}

/// The weights include the tables, if those are put beside them.
fn needs(
    backend: &impl Backend,
    free: Free,
    [working_bytes, step_tokens]: [usize; 2],
    options: &LoadOptions,
    checkpoint: &Checkpoint,
    purpose: Purpose,
) -> anyhow::Result<(Needs, Choice)> {
    let served = Some(options).filter(|_| purpose == Purpose::Serving);
    let needs = Needs {
        weight_bytes: checkpoint.weight_bytes(backend, options.quantization),
        working_bytes,
        costs: checkpoint.cache_costs(backend),
        step_tokens,
        trained_context: checkpoint.config.trained_context,
        context: served
            .and_then(|options| options.context)
            .map(NonZeroUsize::get),
        kv_bytes: served
            .and_then(|options| options.kv_memory)
            .map(|size| size.as_u64().try_into().unwrap_or(usize::MAX)),
        is_judge: purpose == Purpose::Judging,
    };
    let sizes = Sizes {
        in_files: checkpoint.table_bytes(),
        on_device: checkpoint.table_bytes_on(backend),
    };
    let tables = Choice::new(options.tables, sizes, &needs, free, memory::available()?)?;
    Ok((
        Needs {
            weight_bytes: needs.weight_bytes + tables.bytes_beside_weights,
            ..needs
        },
        tables,
    ))
}

fn announced_plan(needs: &Needs, free: Free) -> anyhow::Result<Plan> {
    let plan = memory::plan(needs, free)?;
    let [weights, cache] = [needs.weight_bytes, needs.cache_bytes(plan.cache)].map(memory::size);
    tracing::info!("loading {weights} of weights, with room for {cache} of cache");
    Ok(plan)
}

fn with_cure(error: LoadError) -> anyhow::Error {
    match error {
        LoadError::Compute(ComputeError::OutOfDeviceMemory { .. }) => {
            anyhow!(
                "{error}; stop what else nvidia-smi shows, or try --quant, a lower --kv-memory or --device cpu"
            )
        }
        other => other.into(),
    }
}
