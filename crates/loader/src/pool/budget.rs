//! Fixes each model's device, context and cache before any is loaded, so that none of them depends
//! on which other models happen to be there.
//!
//! The memory is counted here and not measured, since a cache on the CPU takes none until it fills.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::Context;
use bytesize::ByteSize;
use reflexd_model::Checkpoint;

use crate::device::OpenDevice;
use crate::memory::{self, USEFUL_CONTEXT, size};
use crate::options::{LoadOptions, ModelRole};
use crate::plan::{AMPLE_CONTEXT, Plan};
use crate::planning::Planning;
use crate::tiers::HOST_SHARE;

const HOST: &str = "the host";

/// Models that share a memory leave this part of what their weights do not take.
const UNUSED_SHARE: usize = 10;

/// Bytes, by the name of the memory that they are in.
type Amounts = BTreeMap<String, usize>;

#[derive(Clone)]
pub(super) struct Candidate {
    pub(super) name: String,
    pub(super) checkpoint: Arc<Checkpoint>,
    pub(super) options: LoadOptions,
}

/// What a model takes whenever it is loaded. Its options leave none of that open.
pub(super) struct Allotment {
    pub(super) candidate: Candidate,
    pub(super) context: usize,
    claims: Amounts,
    /// The part of the claims that is KV cache.
    caches: Amounts,
}

pub(super) struct Budget {
    pub(super) allotments: Vec<Allotment>,
    room: Amounts,
    max_loaded: usize,
}

impl Candidate {
    pub(super) fn planning(&self) -> Planning<'_> {
        Planning {
            options: &self.options,
            checkpoint: &self.checkpoint,
            role: ModelRole::Served,
        }
    }

    pub(super) fn open_device(&self) -> anyhow::Result<OpenDevice> {
        OpenDevice::new(&self.options, ModelRole::Served)
    }

    /// Puts the planned context and cache into the options, and returns the plan that those give.
    fn fix_cache(&mut self, device: &mut OpenDevice) -> anyhow::Result<Plan> {
        self.planning().check_fit(device)?;
        let (open, _) = self.planning().plan_and_choose_head(device)?;
        self.options.kv_ceiling = Some(open.needs.costs.bytes(open.memory.cache));
        if self.options.context.is_some() {
            return Ok(open);
        }

        self.options.context = NonZeroUsize::new(open.memory.context);
        if let Ok((fixed, _)) = self.planning().plan_and_choose_head(device)
            && fixed.cpu_layers() == open.cpu_layers()
        {
            return Ok(fixed);
        }
        // On a cramped GPU, the layers were placed with a margin for only this many tokens.
        self.options.context = NonZeroUsize::new(open.memory.context.min(USEFUL_CONTEXT));
        Ok(self.planning().plan_and_choose_head(device)?.0)
    }

    /// Plans for this model alone, as one of `models`, and notes in `room` what each memory has.
    fn allot(mut self, models: usize, room: &mut Amounts) -> anyhow::Result<Allotment> {
        let mut device = self.open_device()?;
        self.options.device = device.setting();
        let plan = self.fix_cache(&mut device)?;
        let free_on_host = memory::available()?;
        room.entry(HOST.into()).or_insert(free_on_host);

        let mut claims = Amounts::new();
        let mut caches = Amounts::new();
        let names = device.short_names().into_iter().chain([HOST.into()]);
        for (name, share) in names.zip(&plan.shares) {
            let cache = share.costs.bytes(plan.memory.cache);
            room.entry(name.clone()).or_insert(share.free.bytes());
            claims.insert(
                name.clone(),
                share.weight_bytes + share.working_bytes + cache,
            );
            caches.insert(name, cache);
        }
        if plan.is_on_a_gpu() {
            let own_share = ByteSize((plan.left_on_host / models) as u64 / HOST_SHARE);
            let host_cache = self.options.host_cache.get_or_insert(own_share);
            let on_host = free_on_host.saturating_sub(plan.left_on_host);
            let on_host = on_host.saturating_add(host_cache.as_u64() as usize);
            let on_host = on_host.saturating_add(caches.get(HOST).copied().unwrap_or(0));
            // Alone, it may take all that there is.
            claims.insert(HOST.into(), on_host.min(room[HOST]));
        }

        Ok(Allotment {
            candidate: self,
            context: plan.memory.context,
            claims,
            caches,
        })
    }
}

impl Budget {
    /// Each model gets the cache that it would have alone, unless smaller caches let all of them
    /// stay loaded.
    pub(super) fn new(
        candidates: Vec<Candidate>,
        max_loaded: Option<NonZeroUsize>,
    ) -> anyhow::Result<Self> {
        let max_loaded = max_loaded.map_or(usize::MAX, NonZeroUsize::get);
        let alone = Self::of(candidates.clone(), max_loaded)?;
        if alone.holds_all() {
            return Ok(alone);
        }
        match Self::of(alone.with_even_caches(candidates), max_loaded) {
            Ok(shared) if shared.holds_all() && shared.keeps_contexts_of(&alone) => Ok(shared),
            _ => Ok(alone),
        }
    }

    fn of(candidates: Vec<Candidate>, max_loaded: usize) -> anyhow::Result<Self> {
        let models = candidates.len();
        let mut room = Amounts::new();
        let mut allotments = Vec::new();
        for candidate in candidates {
            let subject = format!("the model {:?}", candidate.name);
            allotments.push(candidate.allot(models, &mut room).context(subject)?);
        }
        Ok(Self {
            allotments,
            room,
            max_loaded,
        })
    }

    /// Divides what is left of each memory among the caches whose size the user has not set.
    fn with_even_caches(&self, mut candidates: Vec<Candidate>) -> Vec<Candidate> {
        let mut spare = self.room.clone();
        let mut takers = Amounts::new();
        for (allotment, candidate) in self.allotments.iter().zip(&candidates) {
            for (name, left) in &mut spare {
                let mut fixed = allotment.claims.get(name).copied().unwrap_or(0);
                if let (None, Some(cache)) =
                    (candidate.options.kv_memory, allotment.caches.get(name))
                {
                    fixed = fixed.saturating_sub(*cache);
                    *takers.entry(name.clone()).or_default() += 1;
                }
                *left = left.saturating_sub(fixed);
            }
        }

        for (allotment, candidate) in self.allotments.iter().zip(&mut candidates) {
            if candidate.options.kv_memory.is_some() {
                continue;
            }
            let shares = allotment.caches.iter().map(|(name, &alone)| {
                let share = spare[name] / takers[name];
                alone.min(share - share / UNUSED_SHARE)
            });
            candidate.options.kv_ceiling = Some(shares.sum());
        }
        candidates
    }

    fn keeps_contexts_of(&self, alone: &Self) -> bool {
        let mut pairs = self.allotments.iter().zip(&alone.allotments);
        pairs.all(|(shared, alone)| shared.context >= alone.context.min(AMPLE_CONTEXT))
    }

    pub(super) fn holds_all(&self) -> bool {
        let models: Vec<usize> = (0..self.allotments.len()).collect();
        (0..models.len()).all(|model| self.fits(model, &models[..model]))
    }

    /// The models that must go for `wanted` to fit. `loaded` starts with the one that matters
    /// least, and each stays if it fits beside those that matter more.
    pub(super) fn victims(&self, wanted: usize, loaded: &[usize]) -> Vec<usize> {
        let mut staying = Vec::new();
        let mut victims = Vec::new();
        for &model in loaded.iter().rev() {
            staying.push(model);
            if !self.fits(wanted, &staying) {
                victims.extend(staying.pop());
            }
        }
        victims
    }

    fn fits(&self, wanted: usize, loaded: &[usize]) -> bool {
        let mut memories = self.allotments[wanted].claims.keys();
        loaded.len() < self.max_loaded && memories.all(|name| self.has_room(name, wanted, loaded))
    }

    fn has_room(&self, name: &str, wanted: usize, loaded: &[usize]) -> bool {
        let taken: usize = loaded.iter().map(|&model| self.claim(model, name)).sum();
        taken + self.claim(wanted, name) <= self.room[name]
    }

    fn claim(&self, model: usize, name: &str) -> usize {
        let claims = &self.allotments[model].claims;
        claims.get(name).copied().unwrap_or(0)
    }
}

impl fmt::Display for Allotment {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let claims = self.claims.iter();
        let claims: Vec<String> = claims
            .map(|(name, &bytes)| format!("{} of {name}", size(bytes)))
            .collect();
        write!(
            formatter,
            "{} has a context of {} tokens, and takes {}",
            self.candidate.name,
            self.context,
            claims.join(" and ")
        )
    }
}
