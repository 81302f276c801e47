//! Divides the layers among the devices, so that the cache can be as large as possible.

use anyhow::ensure;
use reflexd_cuda::ExpertShares;
use reflexd_model::{CacheCosts, CacheSize, Placement, Stage};

use super::{
    CPU_STEP_TOKENS, CPU_WORKING_BYTES, CRAMPED_STEP_TOKENS, GPU_STEP_TOKENS, Planner, Share,
    last_that,
};
use crate::device::GPU_RESERVE_BYTES;
use crate::memory::{FreeMemory, MemoryNeeds, size};

/// The choices that decide what a layer takes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The number of last layers that the CPU runs.
    pub(super) cpu_layers: usize,
    /// The number of each layer's experts that a GPU holds, unless it holds all.
    pub(super) gpu_experts: Option<usize>,
    pub(super) tables: Placement,
    step_tokens: usize,
}

impl Layout {
    pub(super) const ON_GPUS: Self = Self {
        cpu_layers: 0,
        gpu_experts: None,
        tables: Placement::File,
        step_tokens: GPU_STEP_TOKENS,
    };

    pub(super) fn on_cpu(layers: usize) -> Self {
        Self {
            cpu_layers: layers,
            step_tokens: CPU_STEP_TOKENS,
            ..Self::ON_GPUS
        }
    }

    pub(super) fn cramped(cpu_layers: usize) -> Self {
        Self {
            cpu_layers,
            step_tokens: CRAMPED_STEP_TOKENS,
            ..Self::ON_GPUS
        }
    }

    pub(super) fn with_gpu_experts(count: usize) -> Self {
        Self {
            gpu_experts: Some(count),
            ..Self::ON_GPUS
        }
    }
}

impl Share {
    /// Returns `None` if the device has no room for this cache.
    pub(super) fn unused(&self, cache: CacheSize) -> Option<usize> {
        let spare = self
            .free
            .bytes()
            .checked_sub(self.weight_bytes + self.working_bytes)?;
        spare.checked_sub(self.costs.bytes(cache))
    }
}

impl Planner<'_> {
    pub(super) fn check_split(&self) -> anyhow::Result<()> {
        let gpus = self.machine.gpus.len();
        let layers = self.demand.on_gpu.layers.len();
        ensure!(
            gpus == 1 || self.demand.can_be_split,
            "the model cannot be split over several GPUs, since its layers share keys and values; \
             name one in --device"
        );
        ensure!(
            gpus <= layers,
            "the model has only {layers} layers for {gpus} GPUs; name fewer in --device"
        );
        Ok(())
    }

    /// Also returns the needs and the free memory of all devices, as if they were one.
    pub(super) fn split(
        &self,
        layout: Layout,
    ) -> anyhow::Result<(Vec<Share>, MemoryNeeds, FreeMemory)> {
        let mut needs = self.demand.cache;
        needs.step_tokens = layout.step_tokens;
        let shares_for = |bytes| {
            let cache = needs.divide(bytes);
            (self.assign(layout, cache), cache)
        };
        let all_free = self
            .machine
            .gpus
            .iter()
            .fold(self.machine.host, |sum, &free| sum.saturating_add(free));
        let most = last_that(needs.required_cache_bytes()..=all_free, |bytes| {
            let (shares, cache) = shares_for(bytes);
            all_fit(&shares, cache)
        });

        let (shares, _) = shares_for(most);
        needs.weight_bytes = shares.iter().map(|share| share.weight_bytes).sum();
        needs.working_bytes = shares.iter().map(|share| share.working_bytes).sum();
        let free = pooled(&shares, &needs)?;
        Ok((shares, needs, free))
    }

    /// Fills one GPU after another. Each gets at least one layer, and the last gets what is left,
    /// whether or not that fits.
    fn assign(&self, layout: Layout, cache: CacheSize) -> Vec<Share> {
        let layers = self.demand.on_cpu.layers.len();
        let gpu_layers = layers - layout.cpu_layers;
        let mut shares = Vec::new();
        let mut start = 0;
        for (index, &free) in self.machine.gpus.iter().enumerate() {
            let later_gpus = self.machine.gpus.len() - index - 1;
            let share = |end| self.gpu_share(layout, Stage::new(start..end, layers), free);
            let end = if later_gpus == 0 {
                gpu_layers
            } else {
                let ends = start + 1..=gpu_layers - later_gpus;
                last_that(ends, |end| share(end).unused(cache).is_some())
            };
            shares.push(share(end));
            start = end;
        }
        if layout.cpu_layers > 0 {
            shares.push(self.cpu_share(layout, Stage::new(start..layers, layers)));
        }
        shares
    }

    fn gpu_share(&self, layout: Layout, stage: Stage, free: usize) -> Share {
        let demand = self.demand;
        let bytes = demand.on_gpu.of(stage);
        let mut weight_bytes = bytes.weights;
        let activation_bytes = match layout.step_tokens {
            GPU_STEP_TOKENS => demand.activations.of_gpu_step,
            _ => demand.activations.of_cramped_step,
        };
        let mut working_bytes = activation_bytes + GPU_RESERVE_BYTES;

        if let Some((on_gpu, experts)) = layout.gpu_experts.zip(demand.experts) {
            let all = experts.per_layer;
            let in_transit = ExpertShares { on_gpu, for_cpu: 0 }.in_transit(all);
            weight_bytes += bytes.experts / all * on_gpu;
            working_bytes += demand.on_gpu.most_experts(stage) / all * in_transit;
        } else {
            weight_bytes += bytes.experts;
        }
        if layout.tables == Placement::Device {
            weight_bytes += bytes.tables;
        }
        Share {
            stage,
            free: FreeMemory::Gpu(free),
            weight_bytes,
            working_bytes,
            costs: CacheCosts {
                page_bytes: bytes.page,
                side_bytes: bytes.side,
                ..demand.cache.costs
            },
        }
    }

    fn cpu_share(&self, layout: Layout, stage: Stage) -> Share {
        let bytes = self.demand.on_cpu.of(stage);
        let table_bytes = match layout.tables {
            Placement::Device => bytes.tables,
            Placement::Host => self.demand.table_file_bytes,
            Placement::File => 0,
        };
        let mut working_bytes = CPU_WORKING_BYTES;
        if !stage.is_first() {
            // The CPU's buffers have twice the bits of a GPU's.
            working_bytes += 2 * self.demand.activations.of_cramped_step;
        }
        Share {
            stage,
            free: FreeMemory::Host(self.machine.host),
            weight_bytes: bytes.weights + bytes.experts + table_bytes,
            working_bytes,
            costs: CacheCosts {
                page_bytes: bytes.page,
                side_bytes: bytes.side,
                ..self.demand.cache.costs
            },
        }
    }
}

fn all_fit(shares: &[Share], cache: CacheSize) -> bool {
    shares.iter().all(|share| share.unused(cache).is_some())
}

/// The memory of a single device that would hold just as large a cache. `needs` has the sums of the
/// shares.
pub(super) fn pooled(shares: &[Share], needs: &MemoryNeeds) -> anyhow::Result<FreeMemory> {
    if let [only] = shares {
        return Ok(only.free);
    }
    let all_free = shares
        .iter()
        .fold(0, |sum, share| share.free.bytes().saturating_add(sum));
    let fits = |bytes| all_fit(shares, needs.divide(bytes));
    let least = needs.required_cache_bytes();
    let is_short = |share: &Share| share.unused(needs.divide(least)).is_none();
    if let Some(index) = shares.iter().position(is_short) {
        let mut lack = needs.lack(FreeMemory::Gpu(all_free));
        let free = size(shares[index].free.bytes());
        let number = index + 1;
        lack.problem += &format!(", and the {free} of device {number} cannot hold its layers");
        return Err(lack.into());
    }
    let most = last_that(least..=all_free, fits);
    Ok(FreeMemory::Gpu(
        needs.weight_bytes + needs.working_bytes + most,
    ))
}
