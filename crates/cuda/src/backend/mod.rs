//! One GPU, with all that its operations share. `operations` has its `Backend`.

mod operations;

use std::collections::BTreeSet;
use std::sync::Arc;

use reflexd_compute::{
    Backend, Batch, ComputeError, Cpu, Drawn, ExpertMetrics, KvFormat, SlotCopier,
};

use crate::adapter::StagedTiles;
use crate::attention::StagedBatch;
use crate::buffer::Buffer;
use crate::copier::{Stripe, StripeCopier};
use crate::cublas::{Cublas, WORKSPACE_BYTES};
use crate::driver::{Address, DeviceMemory, MemoryInfo, Stream, failure};
use crate::host_experts::{ExpertShares, HostExperts};
use crate::mapped_tables::MappedTables;
use crate::matrix::Uploader;
use crate::module::Module;
use crate::pinned::Pinned;
use crate::probe::{Gpu, GpuUnavailable};
use crate::ptx;
use crate::queue::{KernelPolicy, Output, Queue};
use crate::sample::Sampler;
use crate::scratch::Scratch;
use crate::self_test;
use crate::tuning::{self, Tuning};

/// This is enough to draw 42 tokens at once from a vocabulary of 128,000.
const SCRATCH_BYTES: usize = 64 << 20;

pub struct Cuda {
    kv_format: KvFormat,
    queue: Queue,
    batch: Option<StagedBatch>,
    adapted_tiles: Option<StagedTiles>,
    sampler: Sampler,
    mapped_tables: Option<MappedTables>,
    host_experts: Option<HostExperts>,
    /// The draws of the steps that `read` has ended.
    drawn: Vec<Option<Drawn>>,
    /// Vectors pass through this on their way in, and rows on their way out.
    transfer: Pinned,
    /// The last row of bf16 that was read, as floats.
    row: Vec<f32>,
    uploader: Uploader,
    /// Queued commands and graphs hold bare addresses, so nothing is freed before the back end is.
    allocations: Vec<Arc<DeviceMemory>>,
    /// The GPU and its driver, in words.
    description: String,
    stream: Arc<Stream>,
}

impl Cuda {
    pub fn new(gpu: &Gpu) -> Result<Self, GpuUnavailable> {
        let mut cuda = Self::with_scratch(gpu, SCRATCH_BYTES)?;
        if let Err(error) = self_test::run(&mut cuda) {
            let problem = format!(
                "a trial product with cuBLAS {} failed: {error}",
                cuda.cublas()
            );
            return Err(GpuUnavailable::new(problem, "update cuBLAS and the driver"));
        }
        Ok(cuda)
    }

    /// Starts without the trial product. Tests ask for little scratch memory, which makes small
    /// shapes take the paths of large ones.
    pub fn with_scratch(gpu: &Gpu, bytes: usize) -> Result<Self, GpuUnavailable> {
        let too_full = |error| match error {
            ComputeError::OutOfDeviceMemory { .. } => GpuUnavailable::full(),
            other => GpuUnavailable::new(other, "check that nvidia-smi works"),
        };
        let stream = Stream::open(gpu.device)?;
        let workspace = DeviceMemory::new(&stream, WORKSPACE_BYTES).map_err(too_full)?;
        let cublas = Cublas::find(gpu.driver, &stream, &workspace)?;
        let module = Module::load(&stream, gpu.chip)?;
        let scratch = Scratch::new(&stream, bytes).map_err(too_full)?;
        Ok(Self {
            queue: Queue::new(&stream, gpu.chip, module, cublas, scratch).map_err(too_full)?,
            kv_format: KvFormat::default(),
            batch: None,
            adapted_tiles: None,
            sampler: Sampler::new(&stream).map_err(too_full)?,
            mapped_tables: None,
            host_experts: None,
            drawn: Vec::new(),
            transfer: Pinned::new(&stream, 1 << 16).map_err(too_full)?,
            row: Vec::new(),
            uploader: Uploader::new(&stream),
            allocations: vec![Arc::new(workspace)],
            description: format!("{gpu}, {}", gpu.driver),
            stream,
        })
    }

    pub fn memory(&self) -> Result<MemoryInfo, ComputeError> {
        self.stream.memory().map_err(failure)
    }

    /// Keeps the experts that are loaded from now on in host memory.
    pub fn keep_experts_on_host(
        &mut self,
        shares: ExpertShares,
        cpu: Cpu,
        metrics: Arc<ExpertMetrics>,
    ) {
        self.host_experts = Some(HostExperts::new(&self.stream, shares, cpu, metrics));
    }

    /// The version and the file of the cuBLAS in use.
    pub fn cublas(&self) -> &str {
        &self.queue.cublas.description
    }

    /// Names all that decides which kernels are fastest: the card, its libraries and our kernels.
    pub fn identity(&self) -> String {
        let version = env!("CARGO_PKG_VERSION");
        format!(
            "{}, cuBLAS {}, reflexd {version} {:016x}",
            self.description,
            self.cublas(),
            ptx::digest()
        )
    }

    /// Set it before the first step, since graphs keep the kernels that they were made with.
    pub fn kernel_policy(&mut self) -> &mut KernelPolicy {
        &mut self.queue.chooser.policy
    }

    /// The candidates that the named policy has passed over so far. Tests then try each.
    pub fn passed_over(&self) -> &BTreeSet<&'static str> {
        &self.queue.chooser.passed_over
    }

    /// Makes the next step a rehearsal, in which `embed_from_host` makes its rows up.
    pub fn begin_rehearsal(&mut self) {
        self.queue.chooser.contests = Some(Vec::new());
    }

    /// Ends a rehearsal whose last output is `result`. Its kernels are compiled, and under the
    /// timed policy those that have no choice yet are tried.
    pub fn end_rehearsal(
        &mut self,
        result: &Buffer,
        tuning: &mut Tuning,
    ) -> Result<(), ComputeError> {
        self.end_operations();
        tuning::end_rehearsal(&mut self.queue, Output::of(result), tuning)
    }

    /// Follows the last operation of a step.
    fn end_operations(&mut self) {
        self.begin_batch();
        if let Some(tables) = &mut self.mapped_tables {
            tables.end_step(&mut self.queue);
        }
    }

    fn allocate(&mut self, bytes: usize) -> Result<&DeviceMemory, ComputeError> {
        let memory = DeviceMemory::new(&self.stream, bytes)?;
        Ok(self.allocations.push_mut(Arc::new(memory)))
    }

    fn copier(
        &self,
        stripes: Vec<Stripe>,
        slots: usize,
    ) -> Result<Box<dyn SlotCopier>, ComputeError> {
        let copier = StripeCopier::new(&self.queue, stripes, slots, self.allocations.clone())?;
        Ok(Box::new(copier))
    }

    fn grow_transfer(&mut self, bytes: usize) -> Result<(), ComputeError> {
        if self.transfer.len() < bytes {
            self.transfer = Pinned::new(&self.stream, bytes.next_power_of_two())?;
        }
        Ok(())
    }

    /// Ends the step, and leaves these bytes of the device's in `transfer`.
    fn finish_into_transfer(&mut self, from: Address, bytes: usize) -> Result<(), ComputeError> {
        self.grow_transfer(bytes)?;
        self.submit()?;
        let started = self.transfer.start_download(from, 0..bytes);
        self.drawn = self.collect()?;
        started.map_err(failure)
    }

    /// Stages the batch, unless an earlier operation of the step has done so.
    fn stage(&mut self, batch: &Batch) -> (&mut StagedBatch, &mut Queue) {
        let staged = self
            .batch
            .get_or_insert_with(|| StagedBatch::new(&mut self.queue, batch));
        (staged, &mut self.queue)
    }
}
