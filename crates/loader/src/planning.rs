//! Measures a checkpoint and a machine for a plan, and decides whether the MTP head is part of it.

use std::num::NonZeroUsize;

use anyhow::ensure;
use bytesize::ByteSize;
use reflexd_compute::{Backend, KvFormat};
use reflexd_model::Checkpoint;

use crate::device::{OpenDevice, open_cpu};
use crate::memory;
use crate::options::{LoadOptions, ModelRole};
use crate::plan::{AMPLE_CONTEXT, Demand, Machine, Plan, plan};

/// A head must fit with this much to spare, since loading takes a little more than is planned.
const MTP_MARGIN_BYTES: usize = 256 << 20;

/// The checkpoint with its MTP head, if it has one that is wanted. An error says why the model must
/// do without.
type WithMtpHead = anyhow::Result<Option<Checkpoint>>;

#[derive(Clone, Copy)]
pub(crate) struct Planning<'a> {
    pub(crate) options: &'a LoadOptions,
    pub(crate) checkpoint: &'a Checkpoint,
    pub(crate) role: ModelRole,
}

impl Planning<'_> {
    /// Plans for the checkpoint as it is, adding no MTP head.
    pub(crate) fn plan(&self, device: &mut OpenDevice) -> anyhow::Result<Plan> {
        plan(&self.demand(device)?, &machine(device, 0)?)
    }

    /// Plans for what is really loaded, which includes the MTP head if that is worth its memory.
    pub(crate) fn plan_and_choose_head(
        &self,
        device: &mut OpenDevice,
    ) -> anyhow::Result<(Plan, WithMtpHead)> {
        let with_head = self.with_mtp_head(device);
        let checkpoint = match &with_head {
            Ok(Some(checkpoint)) => checkpoint,
            Ok(None) | Err(_) => self.checkpoint,
        };
        let planning = Planning {
            checkpoint,
            ..*self
        };
        Ok((planning.plan(device)?, with_head))
    }

    fn with_mtp_head(&self, device: &mut OpenDevice) -> WithMtpHead {
        let is_wanted = self.options.speculates && self.options.uses_mtp_head;
        if !is_wanted || self.role == ModelRole::Judge {
            return Ok(None);
        }
        let Some(checkpoint) = self.checkpoint.with_mtp_head()? else {
            return Ok(None);
        };
        // If not even the model fits, loading it will say so.
        let Ok(alone) = self.plan(device) else {
            return Ok(None);
        };

        let planning = Planning {
            checkpoint: &checkpoint,
            ..*self
        };
        let demand = planning.demand(device)?;
        let with_margin = plan(&demand, &machine(device, MTP_MARGIN_BYTES)?)?;
        ensure!(
            with_margin.host_experts.is_none() || alone.host_experts.is_some(),
            "it would move the experts to host memory"
        );
        ensure!(
            with_margin.cpu_layers() == 0 || alone.cpu_layers() > 0,
            "it would move layers to the CPU"
        );
        let before = alone.memory.context;
        let context = with_margin.memory.context;
        ensure!(
            context >= before.min(AMPLE_CONTEXT),
            "it would shorten the context from {before} to {context} tokens; set --context to \
             allow that"
        );
        let context = planning.plan(device)?.memory.context;
        if context < before {
            tracing::info!(
                "the MTP head shortens the context from about {before} to {context} tokens; \
                 --mtp off gives that back"
            );
        }
        Ok(Some(checkpoint))
    }

    pub(crate) fn kv_format(&self) -> KvFormat {
        match self.role {
            ModelRole::Served => self.options.kv_format,
            ModelRole::Judge => KvFormat::default(),
        }
    }

    fn demand(&self, device: &mut OpenDevice) -> anyhow::Result<Demand> {
        let options = self.options;
        let mut cpu = open_cpu(NonZeroUsize::MIN)?;
        cpu.set_kv_format(self.kv_format());
        let mut demand = match device.gpus_mut().first_mut() {
            Some(gpu) => {
                gpu.cuda.set_kv_format(self.kv_format());
                Demand::new(self.checkpoint, options.quantization, &gpu.cuda, &cpu)
            }
            None => Demand::new(self.checkpoint, options.quantization, &cpu, &cpu),
        };

        demand.asked_tables = options.tables;
        demand.cache.role = self.role;
        if self.role == ModelRole::Judge {
            // A judge that spilled over would leave the served model nothing.
            demand.experts = None;
            demand.can_be_split = false;
        } else {
            demand.asked_experts = options.experts;
            demand.cache.context = options.context.map(NonZeroUsize::get);
            let bytes = |size: ByteSize| size.as_u64().try_into().unwrap_or(usize::MAX);
            demand.cache.kv_bytes = options.kv_memory.map(bytes);
            demand.cache.kv_ceiling = options.kv_ceiling;
            demand.asked_host_cache = options.host_cache.map_or(0, bytes);
        }
        Ok(demand)
    }
}

/// Takes `margin` bytes off the memory of each device that computes.
fn machine(device: &mut OpenDevice, margin: usize) -> anyhow::Result<Machine> {
    let mut gpus = Vec::new();
    for gpu in device.gpus_mut() {
        gpus.push(gpu.cuda.memory()?.free.saturating_sub(margin));
    }
    let mut host = memory::available()?;
    if gpus.is_empty() {
        host = host.saturating_sub(margin);
    }
    Ok(Machine { gpus, host })
}
