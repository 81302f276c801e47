//! Decides where a model's weights, experts, tables and KV cache go. It knows sizes, and no
//! tensors.
//!
//! Everything stays on the GPUs if that leaves a context worth having. Otherwise the experts move
//! to host memory or, in a model without any, the last layers move to the CPU.

mod demand;
mod describe;
mod experts;
mod split;
#[cfg(test)]
mod tests;

use reflexd_cuda::ExpertShares;
use reflexd_model::{CacheCosts, Placement, Stage};

pub(crate) use self::demand::Demand;
use self::demand::Experts;
use self::split::Layout;
use crate::device::GPU_RESERVE_BYTES;
use crate::memory::{self, FreeMemory, MemoryNeeds, MemoryPlan, USEFUL_CONTEXT};
use crate::options::ExpertPlacement;
use crate::tables::{TablePlan, TableSizes};

/// This is enough for the matrix kernels to reach full speed. More would only delay cancellations
/// and new requests.
const CPU_STEP_TOKENS: usize = 192;
const GPU_STEP_TOKENS: usize = 2048;
/// This is for a model that cramps its GPU. With some layers on the CPU, a longer step would also
/// hold the other requests up for many seconds.
const CRAMPED_STEP_TOKENS: usize = 512;

/// A harness's first request takes most of this.
pub(crate) const AMPLE_CONTEXT: usize = 32_768;

/// Loading may take a GPU's free memory divided by this, beyond the plan.
const MARGIN_SHARE: usize = 40;

/// This leaves room for the tokenizer, activations and requests.
const CPU_WORKING_BYTES: usize = 200 << 20;

/// The bytes that are free.
#[derive(Clone)]
pub(crate) struct Machine {
    pub(crate) gpus: Vec<usize>,
    pub(crate) host: usize,
}

/// One device's part of a plan.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub(crate) stage: Stage,
    pub(crate) free: FreeMemory,
    /// This includes the experts and the tables that are in the same memory.
    pub(crate) weight_bytes: usize,
    pub(crate) working_bytes: usize,
    pub(crate) costs: CacheCosts,
}

pub(crate) struct Plan {
    /// There is one for each GPU in order, and then one for the CPU if it has any layers.
    pub(crate) shares: Vec<Share>,
    /// This is present if the experts are in host memory.
    pub(crate) host_experts: Option<HostExperts>,
    pub(crate) tables: TablePlan,
    /// Whether more experts or layers could follow those that have left the GPUs.
    pub(crate) can_give_way: bool,
    /// What all this leaves of a GPU's host.
    pub(crate) left_on_host: usize,
    /// These are the sums over all devices.
    pub(crate) needs: MemoryNeeds,
    pub(crate) memory: MemoryPlan,
    asked_experts: Option<ExpertPlacement>,
}

#[derive(Clone, Copy)]
pub(crate) struct HostExperts {
    pub(crate) shares: ExpertShares,
    per_layer: usize,
    pinned_bytes: usize,
    /// What the CPU's own copies take.
    copy_bytes: usize,
}

pub(crate) fn plan(demand: &Demand, machine: &Machine) -> anyhow::Result<Plan> {
    let planner = Planner { demand, machine };
    let layers = demand.on_cpu.layers.len();
    if machine.gpus.is_empty() {
        return planner.place(Layout::on_cpu(layers));
    }
    planner.check_split()?;

    let on_gpus = planner.place(Layout::ON_GPUS);
    let wanted_context = match (demand.experts, demand.asked_experts) {
        (Some(_), Some(ExpertPlacement::Device)) => return on_gpus,
        (Some(experts), Some(ExpertPlacement::Host)) => return planner.with_host_experts(experts),
        (Some(_), None) => AMPLE_CONTEXT,
        (None, _) => USEFUL_CONTEXT,
    };
    if on_gpus
        .as_ref()
        .is_ok_and(|plan| plan.offers(wanted_context))
    {
        return on_gpus;
    }

    let Some(experts) = demand.experts else {
        return planner.with_cpu_layers(on_gpus);
    };
    match (on_gpus, planner.with_host_experts(experts)) {
        (Ok(plan), Ok(other)) if other.memory.context <= plan.memory.context => Ok(plan),
        (Ok(plan), Err(_)) => Ok(plan),
        (_, other) => other,
    }
}

struct Planner<'a> {
    demand: &'a Demand,
    machine: &'a Machine,
}

impl Planner<'_> {
    /// Shortens the steps, whose buffers then take less, and moves as few layers as it can.
    fn with_cpu_layers(&self, on_gpus: anyhow::Result<Plan>) -> anyhow::Result<Plan> {
        let most = self.most_cpu_layers();
        let useful = (0..=most).map(Layout::cramped).find(|&layout| {
            let plan = self.place_with_margin(layout);
            plan.is_ok_and(|plan| plan.offers(USEFUL_CONTEXT))
        });
        match useful {
            Some(layout) => self.place(layout),
            None => on_gpus.or_else(|error| self.place(Layout::cramped(most)).or(Err(error))),
        }
    }

    /// With over a third of the layers on the CPU, smaller weights would be far faster.
    fn most_cpu_layers(&self) -> usize {
        let layers = self.demand.on_cpu.layers.len();
        if !self.demand.can_be_split {
            return 0;
        }
        (layers / 3).min(layers - self.machine.gpus.len())
    }

    fn can_give_way(&self, layout: Layout) -> bool {
        match layout.gpu_experts.zip(self.demand.experts) {
            Some((count, experts)) => count > experts.per_token,
            None => (1..self.most_cpu_layers()).contains(&layout.cpu_layers),
        }
    }

    /// What fills a GPU must leave room for what loading takes beyond the plan, since `refit` can
    /// shrink only the cache. That is a first page and state, kernels, and the driver's rounding.
    fn place_with_margin(&self, layout: Layout) -> anyhow::Result<Plan> {
        let costs = self.demand.cache.costs;
        let mut machine = self.machine.clone();
        for free in &mut machine.gpus {
            *free = free.saturating_sub(costs.page_bytes + costs.side_bytes + *free / MARGIN_SHARE);
        }
        let planner = Planner {
            machine: &machine,
            ..*self
        };
        planner.place(layout)
    }

    /// Finds the tables a place, splits the layers and gives the cache its share of the rest.
    fn place(&self, mut layout: Layout) -> anyhow::Result<Plan> {
        let (shares, needs, free) = self.split(layout)?;
        let footprint = if free.is_on_a_gpu() {
            &self.demand.on_gpu
        } else {
            &self.demand.on_cpu
        };
        let sizes = TableSizes {
            in_files: self.demand.table_file_bytes,
            on_device: footprint.whole().tables,
        };
        let mut free_on_host = self.free_on_host(layout, &shares);
        let mut for_tables = free_on_host;
        if layout.gpu_experts.is_some() && self.demand.asked_tables.is_none() {
            // Rows from a file cost decode far less than experts that the CPU cannot compute.
            for_tables = for_tables.saturating_sub(self.demand.on_cpu.whole().experts);
        }
        let tables = TablePlan::new(self.demand.asked_tables, sizes, &needs, free, for_tables)?;
        if tables.placement == Placement::Host {
            free_on_host = free_on_host.saturating_sub(sizes.in_files);
        }

        layout.tables = tables.placement;
        let (shares, needs, free) = self.split(layout)?;
        let for_copies = free_on_host.saturating_sub(self.demand.asked_host_cache);
        let host_experts = self.share_experts(layout, for_copies);
        Ok(Plan {
            memory: memory::plan(&needs, free)?,
            left_on_host: free_on_host - host_experts.map_or(0, |experts| experts.copy_bytes),
            host_experts,
            can_give_way: self.can_give_way(layout),
            shares,
            tables,
            needs,
            asked_experts: self.demand.asked_experts,
        })
    }

    /// What a GPU's host has left beside the experts and the CPU's layers.
    fn free_on_host(&self, layout: Layout, shares: &[Share]) -> usize {
        let on_cpu = shares.iter().filter(|share| !share.free.is_on_a_gpu());
        let mut taken: usize = on_cpu
            .map(|share| share.weight_bytes + share.working_bytes)
            .sum();
        if layout.gpu_experts.is_some() {
            taken += self.demand.on_gpu.whole().experts;
        }
        self.machine.host.saturating_sub(taken)
    }
}

impl Plan {
    /// Whether the context is as the user has set it, or else has these tokens or all that the
    /// model was trained for.
    fn offers(&self, tokens: usize) -> bool {
        let is_set = self.needs.context.is_some() || self.needs.kv_bytes.is_some();
        is_set || self.memory.context >= tokens.min(self.needs.trained_context)
    }

    pub(crate) fn cpu_layers(&self) -> usize {
        let on_cpu = self.shares.iter().filter(|share| !share.free.is_on_a_gpu());
        on_cpu.map(|share| share.stage.layers().len()).sum()
    }

    pub(crate) fn is_on_a_gpu(&self) -> bool {
        self.shares[0].free.is_on_a_gpu()
    }

    /// Sizes the cache again, by what is really `left` on each GPU once its stage is loaded.
    pub(crate) fn refit(&mut self, left: &[usize]) -> anyhow::Result<()> {
        for (share, left) in self.shares.iter_mut().zip(left) {
            let loaded = share.weight_bytes + share.working_bytes - GPU_RESERVE_BYTES;
            share.free = FreeMemory::Gpu(left + loaded);
        }
        let free = split::pooled(&self.shares, &self.needs)?;
        self.memory = memory::plan(&self.needs, free)?;
        Ok(())
    }
}

/// The last number of a range for which `holds` is true, given that it is for the first, and that
/// it stays false once it has been.
fn last_that(range: std::ops::RangeInclusive<usize>, holds: impl Fn(usize) -> bool) -> usize {
    let mut low = *range.start();
    let mut high = *range.end();
    while low < high {
        let middle = high - (high - low) / 2;
        if holds(middle) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    low
}
