//! Loads a checkpoint's weights onto its devices, beside a KV cache of the planned size.

use std::sync::Arc;

use anyhow::anyhow;
use reflexd_compute::{Backend, ComputeError, Cpu};
use reflexd_model::{
    CacheSize, ExpertMetrics, LoadError, Model, ModelOptions, Placement, Stage, Stages,
    TableMetrics,
};
use reflexd_step::Executor;
use tracing::{info, warn};

use crate::device::{OpenDevice, OpenGpu, cpu_for};
use crate::kernels;
use crate::memory::size;
use crate::plan::Plan;
use crate::planning::Planning;
use crate::tiers::DeviceCache;

/// A model on its devices.
pub(crate) struct LoadedExecutor {
    pub(crate) stages: Stages,
    pub(crate) plan: Plan,
    pub(crate) table_metrics: Arc<TableMetrics>,
    pub(crate) expert_metrics: Arc<ExpertMetrics>,
}

impl LoadedExecutor {
    pub(crate) fn load(planning: Planning<'_>, mut device: OpenDevice) -> anyhow::Result<Self> {
        let (plan, with_head) = planning.plan_and_choose_head(&mut device)?;
        let with_head = with_head.unwrap_or_else(|error| {
            warn!("the MTP head is not used: {error}");
            None
        });
        let planning = Planning {
            checkpoint: with_head.as_ref().unwrap_or(planning.checkpoint),
            ..planning
        };
        let weights = size(plan.needs.weight_bytes);
        let cache = size(plan.needs.costs.bytes(plan.memory.cache));
        info!("loading {weights} of weights, with room for {cache} of cache");

        let mut loaded = Self {
            stages: Stages::default(),
            plan,
            table_metrics: Arc::default(),
            expert_metrics: Arc::default(),
        };
        match device {
            OpenDevice::Cpu(cpu, _) => loaded.load_on_cpu(planning, *cpu)?,
            OpenDevice::Cuda(gpus) => {
                loaded.load_on_gpus(planning, gpus)?;
                if loaded.plan.cpu_layers() > 0 {
                    loaded.load_on_cpu(planning, cpu_for(planning.options)?)?;
                }
            }
        }
        Ok(loaded)
    }

    pub(crate) fn device_cache(&self) -> anyhow::Result<DeviceCache> {
        Ok(DeviceCache {
            copiers: self.stages.copiers()?,
            side: self.stages.capacity().side,
            numerics: self.stages.numerics(),
            left_on_host: self.plan.left_on_host,
            is_on_a_gpu: self.plan.is_on_a_gpu(),
        })
    }

    fn load_on_cpu(&mut self, planning: Planning<'_>, cpu: Cpu) -> anyhow::Result<()> {
        let stage = self.plan.shares[self.plan.shares.len() - 1].stage;
        let model = self.load_stage(planning, cpu, stage, self.plan.memory.cache)?;
        self.stages.push(model);
        Ok(())
    }

    /// The caches come last, once it is known how much memory is really left.
    fn load_on_gpus(&mut self, planning: Planning<'_>, gpus: Vec<OpenGpu>) -> anyhow::Result<()> {
        let wants_pinned_tables =
            self.plan.tables.placement == Placement::Host && !planning.checkpoint.has_ngram_table();
        let mut models = Vec::new();
        let mut left = Vec::new();
        for (OpenGpu { mut cuda, .. }, share) in gpus.into_iter().zip(&self.plan.shares) {
            if let Some(experts) = self.plan.host_experts {
                let cpu = cpu_for(planning.options)?;
                cuda.keep_experts_on_host(experts.shares, cpu, Arc::clone(&self.expert_metrics));
            }
            let smallest_cache = CacheSize { pages: 1, side: 1 };
            let model = self.load_stage(planning, cuda, share.stage, smallest_cache)?;
            if wants_pinned_tables && model.tables_need_the_host() {
                warn!(
                    "the driver would not pin the tables' memory, so the host copies their rows to \
                     the GPU, which is slower"
                );
            }
            left.push(model.backend().memory()?.free);
            models.push(model);
        }

        self.plan.refit(&left)?;
        for model in models {
            let model = model.with_cache(self.plan.memory.cache);
            let mut model = model.map_err(|error| with_cure(error.into()))?;
            kernels::choose(&mut model, planning.options)?;
            self.stages.push(model);
        }
        Ok(())
    }

    fn load_stage<B: Backend>(
        &self,
        planning: Planning<'_>,
        mut backend: B,
        stage: Stage,
        cache: CacheSize,
    ) -> anyhow::Result<Model<B>> {
        backend.set_kv_format(planning.kv_format());
        let options = ModelOptions {
            quantization: planning.options.quantization,
            tables: self.plan.tables.options()?,
            cache,
            step_tokens: self.plan.needs.step_tokens,
        };
        let metrics = Arc::clone(&self.table_metrics);
        let model = Model::load_stage(backend, planning.checkpoint, stage, options, metrics)
            .map_err(with_cure)?;
        if let Some(error) = model.mtp_failure() {
            warn!("the MTP head is not used: {error}");
        } else if stage.is_last() && model.capacity().short_step_tokens > 0 {
            info!("drafting with the model's MTP head");
        }
        Ok(model)
    }
}

fn with_cure(error: LoadError) -> anyhow::Error {
    match error {
        LoadError::Compute(ComputeError::OutOfDeviceMemory { .. }) => anyhow!(
            "{error}; stop what else nvidia-smi shows, \
             or try --quant, a lower --kv-memory or --device cpu"
        ),
        other => other.into(),
    }
}
