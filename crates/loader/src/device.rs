//! Opens the CPU or some GPUs.

use std::num::NonZeroUsize;

use anyhow::{Context, ensure};
use reflexd_compute::{Cpu, InstructionSet};
use reflexd_cuda::{Cuda, Driver, Gpu, GpuUnavailable};

use crate::options::{Device, LoadOptions, ModelRole};

/// This leaves room for graphs, and for the kernels that cuBLAS loads as it needs them.
pub(crate) const GPU_RESERVE_BYTES: usize = 384 << 20;

const MAX_THREADS: usize = 1024;

/// Back ends, each with what the log calls it.
pub enum OpenDevice {
    Cpu(Box<Cpu>, String),
    /// There is at least one.
    Cuda(Vec<OpenGpu>),
}

pub struct OpenGpu {
    pub cuda: Cuda,
    pub name: String,
    ordinal: usize,
}

impl OpenGpu {
    fn new(ordinal: usize) -> Result<Self, GpuUnavailable> {
        let gpu = Driver::load()?.gpu(ordinal)?;
        Ok(Self {
            cuda: open_gpu(&gpu)?,
            name: format!("cuda:{ordinal} ({gpu})"),
            ordinal,
        })
    }
}

impl OpenDevice {
    /// A judge takes only the first of several GPUs.
    pub fn new(options: &LoadOptions, role: ModelRole) -> anyhow::Result<Self> {
        match &options.device {
            Device::Cpu => Self::cpu(options),
            Device::Cuda(ordinals) if role == ModelRole::Judge => Self::cuda(&ordinals[..1]),
            Device::Cuda(ordinals) => Self::cuda(ordinals),
            Device::Auto => match OpenGpu::new(0) {
                Ok(gpu) => Ok(Self::Cuda(vec![gpu])),
                Err(reason) => {
                    tracing::info!("not using a GPU: {reason}");
                    Self::cpu(options)
                }
            },
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Cpu(_, name) => name.clone(),
            Self::Cuda(gpus) => {
                let names: Vec<&str> = gpus.iter().map(|gpu| &*gpu.name).collect();
                names.join(" and ")
            }
        }
    }

    /// Opens another back end on the first device, for a judge.
    pub fn open_again(&self, options: &LoadOptions) -> anyhow::Result<Self> {
        match self {
            Self::Cpu(..) => Self::cpu(options),
            Self::Cuda(gpus) => Self::cuda(&[gpus[0].ordinal]),
        }
    }

    /// The setting that opens just these devices again.
    pub fn setting(&self) -> Device {
        match self {
            Self::Cpu(..) => Device::Cpu,
            Self::Cuda(gpus) => Device::Cuda(gpus.iter().map(|gpu| gpu.ordinal).collect()),
        }
    }

    pub(crate) fn gpus_mut(&mut self) -> &mut [OpenGpu] {
        match self {
            Self::Cpu(..) => &mut [],
            Self::Cuda(gpus) => gpus,
        }
    }

    /// The GPUs' names, as `--device` has them.
    pub(crate) fn short_names(&self) -> Vec<String> {
        match self {
            Self::Cpu(..) => Vec::new(),
            Self::Cuda(gpus) => gpus
                .iter()
                .map(|gpu| format!("cuda:{}", gpu.ordinal))
                .collect(),
        }
    }

    fn cpu(options: &LoadOptions) -> anyhow::Result<Self> {
        let threads = threads(options);
        let unit = if threads.get() == 1 {
            "thread"
        } else {
            "threads"
        };
        let name = format!("the CPU ({}, {threads} {unit})", InstructionSet::best());
        Ok(Self::Cpu(Box::new(open_cpu(threads)?), name))
    }

    fn cuda(ordinals: &[usize]) -> anyhow::Result<Self> {
        let mut gpus = Vec::new();
        for &ordinal in ordinals {
            gpus.push(OpenGpu::new(ordinal).with_context(|| format!("cannot use cuda:{ordinal}"))?);
        }
        Ok(Self::Cuda(gpus))
    }
}

fn threads(options: &LoadOptions) -> NonZeroUsize {
    options.threads.unwrap_or_else(default_threads)
}

pub(crate) fn cpu_for(options: &LoadOptions) -> anyhow::Result<Cpu> {
    open_cpu(threads(options))
}

pub fn open_cpu(threads: NonZeroUsize) -> anyhow::Result<Cpu> {
    ensure!(
        threads.get() <= MAX_THREADS,
        "--threads may be at most {MAX_THREADS}"
    );
    Ok(Cpu::new(threads, InstructionSet::best())?)
}

/// A GPU with no room for any model counts as unusable.
pub fn open_gpu(gpu: &Gpu) -> Result<Cuda, GpuUnavailable> {
    let cuda = Cuda::new(gpu)?;
    match cuda.memory() {
        Ok(memory) if memory.free > GPU_RESERVE_BYTES => Ok(cuda),
        _ => Err(GpuUnavailable::full()),
    }
}

/// Counts physical cores, since two threads on one core would only share its vector units.
pub fn default_threads() -> NonZeroUsize {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let cores = sysinfo::System::physical_core_count()
        .ok()
        .and_then(NonZeroUsize::new);
    allowed.min(cores.unwrap_or(allowed))
}
