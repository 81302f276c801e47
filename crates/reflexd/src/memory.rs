//! Divides a device's memory between the weights and the KV cache, before either is allocated.

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use reflexd_compute::PAGE_TOKENS;
use sysinfo::System;

/// A second model's KV cache gets this fraction of what is free.
const JUDGE_SHARE: usize = 8;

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
    pub(crate) page_bytes: usize,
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
    pub(crate) kv_pages: usize,
    pub(crate) context: usize,
}

impl Needs {
    /// What is left of `free` bytes with a cache for the asked size or context, or else for one page.
    pub(crate) fn spare_beside_the_least_cache(&self, free: usize) -> usize {
        let for_context = self.context.unwrap_or(PAGE_TOKENS).div_ceil(PAGE_TOKENS).saturating_mul(self.page_bytes);
        free.saturating_sub(self.weight_bytes + self.working_bytes).saturating_sub(self.kv_bytes.unwrap_or(for_context))
    }
}

/// What this process could use without swapping, within its container's limit if it has one.
pub(crate) fn available() -> anyhow::Result<usize> {
    let mut system = System::new().context("cannot tell how much memory is free")?;
    system.refresh_memory();
    // A container's "free" figure counts reclaimable file cache as used, so go by what is resident.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(system.available_memory().min(container).try_into().unwrap_or(usize::MAX))
}

pub(crate) fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

pub(crate) fn plan(needs: &Needs, free: Free) -> anyhow::Result<Plan> {
    let (memory, available, cure) = match free {
        Free::Host(bytes) => ("memory", bytes, "free some, or try a stronger --quant or a smaller model"),
        Free::Gpu(bytes) => {
            ("GPU memory", bytes, "free some, or try a stronger --quant, a smaller model or --device cpu")
        }
    };
    let bytes_for = |tokens: usize| tokens.div_ceil(PAGE_TOKENS).saturating_mul(needs.page_bytes);
    let required = needs.context.unwrap_or(PAGE_TOKENS);
    let spare = available.saturating_sub(needs.weight_bytes + needs.working_bytes);
    ensure!(
        spare >= bytes_for(required),
        "too little {memory}: {} is available for {} of weights, {} of working memory and {} of KV cache; {}{cure}",
        size(available),
        size(needs.weight_bytes),
        size(needs.working_bytes),
        size(bytes_for(required)),
        if needs.context.is_some() { "lower --context, " } else { "" },
    );
    let kv_bytes = needs.kv_bytes.unwrap_or_else(|| {
        if needs.is_judge {
            return (spare / JUDGE_SHARE).max(needs.page_bytes);
        }
        let for_context = needs.context.map_or(bytes_for(needs.trained_context).min(spare / 4 * 3), bytes_for);
        // The host has other work to do, and a GPU has not.
        let share = if matches!(free, Free::Gpu(_)) { spare / 10 * 9 } else { spare / 4 };
        for_context.max(share).clamp(needs.page_bytes, spare)
    });
    let (asked, least) = (size(kv_bytes), size(bytes_for(required)));
    ensure!(
        kv_bytes <= spare,
        "too little {memory}: --kv-memory is {asked}; lower it to the {} that is left",
        size(spare)
    );
    ensure!(
        kv_bytes >= bytes_for(required),
        "--kv-memory is {asked}, and a context of {required} tokens needs {least}"
    );

    let kv_pages = (kv_bytes / needs.page_bytes).min(u32::MAX as usize);
    let capacity = kv_pages * PAGE_TOKENS;
    Ok(Plan { kv_pages, context: needs.context.unwrap_or(needs.trained_context.min(capacity)) })
}

#[cfg(test)]
mod tests {
    use super::{Free, Needs, Plan, plan};

    const MIB: usize = 1 << 20;

    /// A model whose trained context takes 100 pages of a mebibyte each.
    fn plan_with(spare_mib: usize, context: Option<usize>, kv_mib: Option<usize>) -> Result<Plan, String> {
        let kv_bytes = kv_mib.map(|kv| kv * MIB);
        let needs = Needs {
            weight_bytes: 400 * MIB,
            working_bytes: 100 * MIB,
            page_bytes: MIB,
            trained_context: 3200,
            context,
            kv_bytes,
            is_judge: false,
        };
        plan(&needs, Free::Host((500 + spare_mib) * MIB)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_cache_takes_a_quarter_or_what_one_context_needs() {
        assert_eq!(plan_with(1000, None, None), Ok(Plan { kv_pages: 250, context: 3200 }));
        assert_eq!(plan_with(200, None, None), Ok(Plan { kv_pages: 100, context: 3200 }));
        assert_eq!(plan_with(200, Some(6400), None), Ok(Plan { kv_pages: 200, context: 6400 }));
    }

    #[test]
    fn on_a_gpu_it_takes_nine_tenths_and_a_judge_an_eighth() {
        let needs = Needs {
            weight_bytes: 0,
            working_bytes: 0,
            page_bytes: MIB,
            trained_context: 3200,
            context: None,
            kv_bytes: None,
            is_judge: false,
        };
        assert_eq!(plan(&needs, Free::Gpu(1000 * MIB)).unwrap().kv_pages, 900);
        assert_eq!(plan(&Needs { is_judge: true, ..needs }, Free::Gpu(1000 * MIB)).unwrap().kv_pages, 125);
    }

    #[test]
    fn the_default_context_shrinks_to_the_cache() {
        assert_eq!(plan_with(40, None, None), Ok(Plan { kv_pages: 30, context: 960 }));
        assert_eq!(plan_with(1000, None, Some(2)), Ok(Plan { kv_pages: 2, context: 64 }));
    }

    #[test]
    fn what_cannot_fit_is_refused_with_its_cure() {
        assert!(plan_with(0, None, None).unwrap_err().contains("--quant"));
        assert!(plan_with(10, None, Some(11)).unwrap_err().contains("--kv-memory is 11.0 MiB"));
        assert!(plan_with(10, Some(3200), None).unwrap_err().contains("lower --context"));
        assert!(plan_with(10, None, Some(0)).unwrap_err().starts_with("--kv-memory is 0 B"));
    }
}
