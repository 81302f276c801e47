//! Divides a device's memory between the weights and the KV cache, before either is allocated.
//!
//! A model with recurrent or sliding-window layers keeps their states or pages in a side pool, so
//! its KV cache is divided once more.
//!
//! A window as long as the context needs no side pool.

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use reflexd_compute::PAGE_TOKENS;
use reflexd_model::{CacheCosts, CacheSize};
use reflexd_step::max_window_pages;
use sysinfo::System;

use crate::lack::TooLittleMemory;
use crate::options::ModelRole;

/// A judge's KV cache gets the spare memory divided by this.
const JUDGE_SHARE: usize = 8;

/// A running request needs two recurrent states, and three more hold snapshots.
const MIN_STATES: usize = 5;

/// A side pool of this size lets a few conversations resume. It is given its memory before the
/// context is, unless the user has asked for a context.
const AMPLE_STATES: usize = 16;
const AMPLE_WINDOWS: usize = 4;

/// If no layer sees the whole context, pages take no memory. There are then this many of them for
/// each slot of the side pool.
const FREE_PAGES_PER_SLOT: usize = 16;

/// Pages and slots are numbered with 32 bits.
const MAX_SLOTS: usize = u32::MAX as usize;

/// A cure for too little memory is named only if it leaves room for this many tokens.
pub(crate) const USEFUL_CONTEXT: usize = 8192;

/// The bytes that are free, and where.
#[derive(Clone, Copy)]
pub(crate) enum FreeMemory {
    Host(usize),
    Gpu(usize),
}

impl FreeMemory {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Host(bytes) | Self::Gpu(bytes) => bytes,
        }
    }

    pub(crate) fn is_on_a_gpu(self) -> bool {
        matches!(self, Self::Gpu(_))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Host(_) => "memory",
            Self::Gpu(_) => "GPU memory",
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryNeeds {
    /// This includes the tables, if they are in the same memory.
    pub(crate) weight_bytes: usize,
    /// What the server needs in that memory besides the weights and the cache.
    pub(crate) working_bytes: usize,
    pub(crate) costs: CacheCosts,
    pub(crate) step_tokens: usize,
    pub(crate) trained_context: usize,
    /// What `--context` asks for.
    pub(crate) context: Option<usize>,
    /// What `--kv-memory` asks for.
    pub(crate) kv_bytes: Option<usize>,
    pub(crate) kv_ceiling: Option<usize>,
    pub(crate) role: ModelRole,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct MemoryPlan {
    pub(crate) cache: CacheSize,
    pub(crate) context: usize,
}

impl MemoryNeeds {
    /// Returns what is left of `free` bytes beside a cache of the size or the context that was
    /// asked for, or else beside one page.
    pub(crate) fn spare_beside_smallest_cache(&self, free: usize) -> usize {
        let cache_bytes = self.kv_bytes.unwrap_or(self.required_cache_bytes());
        self.spare(free).saturating_sub(cache_bytes)
    }

    /// What a cache takes that holds this context and lets a few conversations resume.
    pub(crate) fn ample_cache_bytes(&self, tokens: usize) -> usize {
        self.bytes_for(tokens, self.ample_side_slots())
    }

    pub(crate) fn lack(&self, free: FreeMemory) -> TooLittleMemory {
        let problem = format!(
            "too little {}: {} is available for {} of weights, {} of working memory \
             and {} of KV cache",
            free.name(),
            size(free.bytes()),
            size(self.weight_bytes),
            size(self.working_bytes),
            size(self.required_cache_bytes()),
        );
        let useful_context = USEFUL_CONTEXT.min(self.trained_context);
        let context = self.context.unwrap_or(useful_context);
        let useful_cache_bytes = self.bytes_for(context, self.min_side_slots());
        let cache_bytes = self.kv_bytes.unwrap_or(useful_cache_bytes);
        let room = free.bytes().saturating_sub(self.working_bytes);
        TooLittleMemory {
            room_for_weights: room.saturating_sub(cache_bytes),
            cures: Vec::new(),
            problem,
            is_context_to_blame: self.context.is_some() && room > self.weight_bytes,
            is_on_a_gpu: free.is_on_a_gpu(),
        }
    }

    fn spare(&self, free: usize) -> usize {
        free.saturating_sub(self.weight_bytes + self.working_bytes)
    }

    /// The server does not start unless its cache holds one sequence of this length.
    fn required_context(&self) -> usize {
        self.context.unwrap_or(PAGE_TOKENS)
    }

    pub(crate) fn required_cache_bytes(&self) -> usize {
        self.bytes_for(self.required_context(), self.min_side_slots())
    }

    fn desired_context(&self) -> usize {
        self.context.unwrap_or(self.trained_context)
    }

    /// Returns what a side pool needs for one sequence of any length.
    fn min_side_slots(&self) -> usize {
        match self.costs.window {
            Some(window) => max_window_pages(window, self.step_tokens, PAGE_TOKENS),
            None => MIN_STATES,
        }
    }

    fn ample_side_slots(&self) -> usize {
        match self.costs.window {
            Some(window) => {
                let tokens = window.saturating_mul(AMPLE_WINDOWS);
                max_window_pages(tokens, self.step_tokens, PAGE_TOKENS)
            }
            None => AMPLE_STATES,
        }
    }

    fn bytes_for(&self, tokens: usize, side_slots: usize) -> usize {
        let pages = tokens.div_ceil(PAGE_TOKENS);
        let side = match self.costs.window {
            Some(_) => side_slots.min(pages),
            None => side_slots,
        };
        self.costs.bytes(CacheSize { pages, side })
    }

    /// Sizes the cache without `--kv-memory`. `spare` must hold the required context.
    fn default_cache_bytes(&self, free: FreeMemory) -> usize {
        let spare = self.spare(free.bytes());
        let required = self.required_cache_bytes();
        if self.role == ModelRole::Judge {
            return (spare / JUDGE_SHARE).max(required);
        }

        // The host has other work to do, and a GPU has none.
        let share = match free {
            FreeMemory::Host(_) => spare / 4,
            FreeMemory::Gpu(_) => spare / 10 * 9,
        };
        let for_context = self.ample_cache_bytes(self.desired_context());
        let for_context = for_context.min(spare / 4 * 3);
        let wanted = for_context.max(share);
        let allowed = wanted.min(self.kv_ceiling.unwrap_or(usize::MAX));
        allowed.clamp(required, spare)
    }

    /// Gives a side pool half of `bytes`, or less if the context needs more. `bytes` must hold at
    /// least one page.
    pub(crate) fn divide(&self, bytes: usize) -> CacheSize {
        let page_bytes = self.costs.page_bytes;
        let side_bytes = self.costs.side_bytes;
        let min_side_slots = self.min_side_slots();
        let context_pages = self.desired_context().div_ceil(PAGE_TOKENS);
        let undivided_pages = bytes / (page_bytes + side_bytes);

        let window_pool_saves_nothing = self.costs.window.is_some()
            && (undivided_pages < min_side_slots || context_pages <= min_side_slots);
        if side_bytes == 0 || window_pool_saves_nothing {
            return CacheSize {
                pages: undivided_pages.min(MAX_SLOTS),
                side: 0,
            };
        }

        let mut for_context = context_pages.saturating_mul(page_bytes);
        if self.context.is_none() {
            let ample_side_bytes = self.ample_side_slots().saturating_mul(side_bytes);
            for_context = for_context.min(bytes.saturating_sub(ample_side_bytes));
        }
        let wanted_bytes = for_context.max(bytes / 2).max(page_bytes);
        let main_bytes = wanted_bytes.min(bytes - min_side_slots * side_bytes);

        let pages_if_free = context_pages.max(FREE_PAGES_PER_SLOT * undivided_pages);
        let pages = main_bytes.checked_div(page_bytes).unwrap_or(pages_if_free);
        let pages = pages.min(MAX_SLOTS);
        let side = (bytes - pages * page_bytes) / side_bytes;
        CacheSize {
            pages,
            side: side.min(MAX_SLOTS),
        }
    }
}

/// Returns what this process could use without swapping, within its container's limit if it has
/// one.
pub fn available() -> anyhow::Result<usize> {
    let mut system = System::new().context("cannot tell how much memory is free")?;
    system.refresh_memory();
    let mut bytes = system.available_memory();
    // A container's "free" figure counts reclaimable file cache as used, so go by what is resident.
    if let Some(limits) = system.cgroup_limits() {
        bytes = bytes.min(limits.total_memory.saturating_sub(limits.rss));
    }
    Ok(bytes.try_into().unwrap_or(usize::MAX))
}

/// Wraps a count of bytes so that it is displayed with a unit.
pub fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

pub(crate) fn plan(needs: &MemoryNeeds, free: FreeMemory) -> anyhow::Result<MemoryPlan> {
    let memory = free.name();
    let spare = needs.spare(free.bytes());
    let required_bytes = needs.required_cache_bytes();
    ensure!(spare >= required_bytes, needs.lack(free));

    let kv_bytes = needs
        .kv_bytes
        .unwrap_or_else(|| needs.default_cache_bytes(free));
    ensure!(
        kv_bytes <= spare,
        "too little {memory}: --kv-memory is {}; lower it to the {} that is left",
        size(kv_bytes),
        size(spare)
    );
    ensure!(
        kv_bytes >= required_bytes,
        "--kv-memory is {}, and a context of {} tokens needs {} ({required_bytes} bytes)",
        size(kv_bytes),
        needs.required_context(),
        size(required_bytes)
    );

    let cache = needs.divide(kv_bytes);
    let fitting_context = needs.trained_context.min(cache.pages * PAGE_TOKENS);
    Ok(MemoryPlan {
        cache,
        context: needs.context.unwrap_or(fitting_context),
    })
}

#[cfg(test)]
mod tests {
    use reflexd_model::{CacheCosts, CacheSize};

    use super::{FreeMemory, MemoryNeeds, MemoryPlan, plan};
    use crate::options::ModelRole;

    const MIB: usize = 1 << 20;
    const PLAIN: CacheCosts = CacheCosts {
        page_bytes: MIB,
        side_bytes: 0,
        window: None,
    };

    fn planned(pages: usize, side: usize, context: usize) -> Result<MemoryPlan, String> {
        Ok(MemoryPlan {
            cache: CacheSize { pages, side },
            context,
        })
    }

    /// Divides a cache of `kv_mib` for a model whose trained context is 100 pages.
    fn divided(
        costs: CacheCosts,
        context: Option<usize>,
        kv_mib: usize,
    ) -> Result<MemoryPlan, String> {
        let needs = MemoryNeeds {
            costs,
            step_tokens: 32,
            trained_context: 3200,
            context,
            kv_bytes: Some(kv_mib * MIB),
            ..MemoryNeeds::default()
        };
        plan(&needs, FreeMemory::Host(usize::MAX)).map_err(|error| error.to_string())
    }

    #[test]
    fn states_get_half_unless_the_context_needs_more() {
        let costs = CacheCosts {
            side_bytes: 5 * MIB,
            ..PLAIN
        };
        assert_eq!(divided(costs, None, 400), planned(200, 40, 3200));
        assert_eq!(divided(costs, None, 120), planned(60, 12, 1920));
        assert_eq!(divided(costs, None, 170), planned(90, 16, 2880));
        assert_eq!(divided(costs, Some(3200), 125), planned(100, 5, 3200));
        assert_eq!(divided(costs, None, 26), planned(1, 5, 32));
        assert!(
            divided(costs, Some(3200), 124)
                .unwrap_err()
                .contains("needs 125.0 MiB")
        );
    }

    #[test]
    fn by_default_states_are_ample_beside_the_whole_context() {
        for context in [None, Some(3200)] {
            let costs = CacheCosts {
                side_bytes: 5 * MIB,
                ..PLAIN
            };
            let needs = MemoryNeeds {
                costs,
                step_tokens: 32,
                trained_context: 3200,
                context,
                ..MemoryNeeds::default()
            };
            assert_eq!(
                plan(&needs, FreeMemory::Host(300 * MIB)).ok(),
                planned(100, 16, 3200).ok()
            );
        }
    }

    #[test]
    fn a_window_has_a_pool_of_its_own_where_that_saves_memory() {
        let costs = CacheCosts {
            side_bytes: 5 * MIB,
            window: Some(64),
            ..PLAIN
        };
        assert_eq!(divided(costs, Some(3200), 120), planned(100, 4, 3200));
        assert_eq!(divided(costs, Some(128), 120), planned(20, 0, 128));
        assert_eq!(divided(costs, None, 18), planned(3, 0, 96));
        assert_eq!(
            divided(
                CacheCosts {
                    page_bytes: 0,
                    ..costs
                },
                None,
                20
            ),
            planned(100, 4, 3200)
        );
    }

    /// Plans for a model whose trained context takes 100 pages of a mebibyte each.
    fn plan_with(
        spare_mib: usize,
        context: Option<usize>,
        kv_mib: Option<usize>,
    ) -> Result<MemoryPlan, String> {
        let kv_bytes = kv_mib.map(|kv| kv * MIB);
        let needs = MemoryNeeds {
            weight_bytes: 400 * MIB,
            working_bytes: 100 * MIB,
            costs: PLAIN,
            step_tokens: 32,
            trained_context: 3200,
            context,
            kv_bytes,
            kv_ceiling: None,
            role: ModelRole::Served,
        };
        plan(&needs, FreeMemory::Host((500 + spare_mib) * MIB)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_cache_takes_a_quarter_or_what_one_context_needs() {
        assert_eq!(plan_with(1000, None, None), planned(250, 0, 3200));
        assert_eq!(plan_with(200, None, None), planned(100, 0, 3200));
        assert_eq!(plan_with(200, Some(6400), None), planned(200, 0, 6400));
    }

    #[test]
    fn on_a_gpu_it_takes_nine_tenths_and_a_judge_an_eighth() {
        let pages = |role| {
            let needs = MemoryNeeds {
                costs: PLAIN,
                step_tokens: 32,
                trained_context: 3200,
                role,
                ..MemoryNeeds::default()
            };
            let plan = plan(&needs, FreeMemory::Gpu(1000 * MIB)).unwrap();
            plan.cache.pages
        };
        assert_eq!(pages(ModelRole::Served), 900);
        assert_eq!(pages(ModelRole::Judge), 125);
    }

    #[test]
    fn the_default_context_shrinks_to_the_cache() {
        assert_eq!(plan_with(40, None, None), planned(30, 0, 960));
        assert_eq!(plan_with(1000, None, Some(2)), planned(2, 0, 64));
    }

    #[test]
    fn what_cannot_fit_is_refused_with_its_cure() {
        assert!(
            plan_with(0, None, None)
                .unwrap_err()
                .contains("a smaller model")
        );
        assert!(
            plan_with(10, None, Some(11))
                .unwrap_err()
                .contains("--kv-memory is 11.0 MiB")
        );
        assert!(
            plan_with(10, Some(3200), None)
                .unwrap_err()
                .contains("lower --context")
        );
        assert!(
            plan_with(10, None, Some(0))
                .unwrap_err()
                .starts_with("--kv-memory is 0 B")
        );
    }
}
