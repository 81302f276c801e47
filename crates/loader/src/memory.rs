//! Divides a device's memory between the weights and the KV cache, before either is allocated.

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use reflexd_compute::PAGE_TOKENS;
use reflexd_model::{CacheCosts, CacheSize};
use reflexd_step::window_pages;
use sysinfo::System;

/// A second model's KV cache gets this fraction of what is free.
const JUDGE_SHARE: usize = 8;

/// Two for a running request, and three for snapshots.
const LEAST_STATES: usize = 5;

/// Enough to keep the places of a few conversations. It is given before the context is, unless that was asked for.
const AMPLE_STATES: usize = 16;
const AMPLE_WINDOWS: usize = 4;

/// If pages take no memory, because no layer sees the whole context, there are so many for each of the side pool's.
const FREE_PAGES_A_SLOT: usize = 16;

/// The bytes that are free, and where.
#[derive(Clone, Copy)]
pub(crate) enum Free {
    Host(usize),
    Gpu(usize),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Needs {
    pub(crate) weight_bytes: usize,
    /// All else that the server needs there.
    pub(crate) working_bytes: usize,
    pub(crate) costs: CacheCosts,
    pub(crate) step_tokens: usize,
    pub(crate) trained_context: usize,
    /// From `--context`.
    pub(crate) context: Option<usize>,
    /// From `--kv-memory`.
    pub(crate) kv_bytes: Option<usize>,
    /// The served model is loaded after this one, and needs most of the memory.
    pub(crate) is_judge: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Plan {
    pub(crate) cache: CacheSize,
    pub(crate) context: usize,
}

impl Needs {
    /// What is left of `free` bytes with a cache for the asked size or context, or else for one page.
    pub(crate) fn spare_beside_the_least_cache(&self, free: usize) -> usize {
        let for_context = self.bytes_for(self.context.unwrap_or(PAGE_TOKENS));
        free.saturating_sub(self.weight_bytes + self.working_bytes)
            .saturating_sub(self.kv_bytes.unwrap_or(for_context))
    }

    pub(crate) fn cache_bytes(&self, CacheSize { pages, side }: CacheSize) -> usize {
        let side = if side == 0 { pages } else { side };
        pages
            .saturating_mul(self.costs.page_bytes)
            .saturating_add(side.saturating_mul(self.costs.side_bytes))
    }

    /// What a side pool needs for a sequence of any length.
    fn least_side(&self) -> usize {
        self.costs.window.map_or(LEAST_STATES, |window| {
            window_pages(window, self.step_tokens, PAGE_TOKENS)
        })
    }

    fn ample_side(&self) -> usize {
        let windows = |window: usize| {
            window_pages(
                window.saturating_mul(AMPLE_WINDOWS),
                self.step_tokens,
                PAGE_TOKENS,
            )
        };
        self.costs.window.map_or(AMPLE_STATES, windows)
    }

    /// The smallest cache that holds one sequence of this length.
    fn bytes_for(&self, tokens: usize) -> usize {
        self.bytes_with(tokens, self.least_side())
    }

    fn bytes_with(&self, tokens: usize, side: usize) -> usize {
        let pages = tokens.div_ceil(PAGE_TOKENS);
        self.cache_bytes(CacheSize {
            pages,
            side: if self.costs.window.is_some() {
                side.min(pages)
            } else {
                side
            },
        })
    }

    /// A side pool gets half, or less if the context needs more. `bytes` hold at least one page.
    fn divide(&self, bytes: usize) -> CacheSize {
        let (
            CacheCosts {
                page_bytes,
                side_bytes,
                window,
            },
            most,
        ) = (self.costs, u32::MAX as usize);
        let context_pages = self
            .context
            .unwrap_or(self.trained_context)
            .div_ceil(PAGE_TOKENS);
        let undivided = bytes / (page_bytes + side_bytes);
        if side_bytes == 0
            || (window.is_some()
                && (undivided < self.least_side() || context_pages <= self.least_side()))
        {
            return CacheSize {
                pages: undivided.min(most),
                side: 0,
            };
        }
        let for_context = context_pages.saturating_mul(page_bytes);
        let beside_ample = bytes.saturating_sub(self.ample_side().saturating_mul(side_bytes));
        let wanted = if self.context.is_some() {
            for_context
        } else {
            for_context.min(beside_ample)
        };
        let main_bytes = wanted
            .max(bytes / 2)
            .max(page_bytes)
            .min(bytes - self.least_side() * side_bytes);
        let pages = main_bytes
            .checked_div(page_bytes)
            .unwrap_or(context_pages.max(FREE_PAGES_A_SLOT * undivided))
            .min(most);
        CacheSize {
            pages,
            side: ((bytes - pages * page_bytes) / side_bytes).min(most),
        }
    }
}

/// What this process could use without swapping, within its container's limit if it has one.
pub fn available() -> anyhow::Result<usize> {
    let mut system = System::new().context("cannot tell how much memory is free")?;
    system.refresh_memory();
    // A container's "free" figure counts reclaimable file cache as used, so go by what is resident.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| {
        limits.total_memory.saturating_sub(limits.rss)
    });
    Ok(system
        .available_memory()
        .min(container)
        .try_into()
        .unwrap_or(usize::MAX))
}

pub fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

pub(crate) fn plan(needs: &Needs, free: Free) -> anyhow::Result<Plan> {
    let (memory, available, cure) = match free {
        Free::Host(bytes) => (
            "memory",
            bytes,
            "free some, or try a stronger --quant or a smaller model",
        ),
        Free::Gpu(bytes) => (
            "GPU memory",
            bytes,
            "free some, or try a stronger --quant, a smaller model or --device cpu",
        ),
    };
    let bytes_for = |tokens: usize| needs.bytes_for(tokens);
    let required = needs.context.unwrap_or(PAGE_TOKENS);
    let spare = available.saturating_sub(needs.weight_bytes + needs.working_bytes);
    ensure!(
        spare >= bytes_for(required),
        "too little {memory}: {} is available for {} of weights, {} of working memory and {} of KV cache; {}{cure}",
        size(available),
        size(needs.weight_bytes),
        size(needs.working_bytes),
        size(bytes_for(required)),
        if needs.context.is_some() {
            "lower --context, "
        } else {
            ""
        },
    );
    let kv_bytes = needs.kv_bytes.unwrap_or_else(|| {
        if needs.is_judge {
            return (spare / JUDGE_SHARE).max(bytes_for(required));
        }
        let context = needs.context.unwrap_or(needs.trained_context);
        let for_context = needs
            .bytes_with(context, needs.ample_side())
            .min(spare / 4 * 3);
        // The host has other work to do, and a GPU has not.
        let share = if matches!(free, Free::Gpu(_)) {
            spare / 10 * 9
        } else {
            spare / 4
        };
        for_context.max(share).clamp(bytes_for(required), spare)
    });
    let (asked, least) = (size(kv_bytes), size(bytes_for(required)));
    ensure!(
        kv_bytes <= spare,
        "too little {memory}: --kv-memory is {asked}; lower it to the {} that is left",
        size(spare)
    );
    ensure!(
        kv_bytes >= bytes_for(required),
        "--kv-memory is {asked}, and a context of {required} tokens needs {least} ({} bytes)",
        bytes_for(required)
    );

    let cache = needs.divide(kv_bytes);
    Ok(Plan {
        cache,
        context: needs
            .context
            .unwrap_or(needs.trained_context.min(cache.pages * PAGE_TOKENS)),
    })
}

#[cfg(test)]
mod tests {
    use reflexd_model::{CacheCosts, CacheSize};

    use super::{Free, Needs, Plan, plan};

    const MIB: usize = 1 << 20;
    const PLAIN: CacheCosts = CacheCosts {
        page_bytes: MIB,
        side_bytes: 0,
        window: None,
    };

    fn planned(pages: usize, side: usize, context: usize) -> Result<Plan, String> {
        Ok(Plan {
            cache: CacheSize { pages, side },
            context,
        })
    }

    /// For a trained context of 100 pages.
    fn divided(costs: CacheCosts, context: Option<usize>, kv_mib: usize) -> Result<Plan, String> {
        let needs = Needs {
            costs,
            step_tokens: 32,
            trained_context: 3200,
            context,
            kv_bytes: Some(kv_mib * MIB),
            ..Needs::default()
        };
        plan(&needs, Free::Host(usize::MAX)).map_err(|error| error.to_string())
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
            let needs = Needs {
                costs,
                step_tokens: 32,
                trained_context: 3200,
                context,
                ..Needs::default()
            };
            assert_eq!(
                plan(&needs, Free::Host(300 * MIB)).ok(),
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

    /// A model whose trained context takes 100 pages of a mebibyte each.
    fn plan_with(
        spare_mib: usize,
        context: Option<usize>,
        kv_mib: Option<usize>,
    ) -> Result<Plan, String> {
        let kv_bytes = kv_mib.map(|kv| kv * MIB);
        let needs = Needs {
            weight_bytes: 400 * MIB,
            working_bytes: 100 * MIB,
            costs: PLAIN,
            step_tokens: 32,
            trained_context: 3200,
            context,
            kv_bytes,
            is_judge: false,
        };
        plan(&needs, Free::Host((500 + spare_mib) * MIB)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_cache_takes_a_quarter_or_what_one_context_needs() {
        assert_eq!(plan_with(1000, None, None), planned(250, 0, 3200));
        assert_eq!(plan_with(200, None, None), planned(100, 0, 3200));
        assert_eq!(plan_with(200, Some(6400), None), planned(200, 0, 6400));
    }

    #[test]
    fn on_a_gpu_it_takes_nine_tenths_and_a_judge_an_eighth() {
        let needs = Needs {
            weight_bytes: 0,
            working_bytes: 0,
            costs: PLAIN,
            step_tokens: 32,
            trained_context: 3200,
            context: None,
            kv_bytes: None,
            is_judge: false,
        };
        assert_eq!(
            plan(&needs, Free::Gpu(1000 * MIB)).unwrap().cache.pages,
            900
        );
        assert_eq!(
            plan(
                &Needs {
                    is_judge: true,
                    ..needs
                },
                Free::Gpu(1000 * MIB)
            )
            .unwrap()
            .cache
            .pages,
            125
        );
    }

    #[test]
    fn the_default_context_shrinks_to_the_cache() {
        assert_eq!(plan_with(40, None, None), planned(30, 0, 960));
        assert_eq!(plan_with(1000, None, Some(2)), planned(2, 0, 64));
    }

    #[test]
    fn what_cannot_fit_is_refused_with_its_cure() {
        assert!(plan_with(0, None, None).unwrap_err().contains("--quant"));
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
