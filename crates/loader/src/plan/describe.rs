//! Puts a plan into words, for the log and for `reflexd doctor`.

use reflexd_compute::PAGE_TOKENS;

use super::{HostExperts, Plan, Share};
use crate::memory::size;
use crate::options::ExpertPlacement;

impl Plan {
    /// `gpus` has the name of each.
    pub(crate) fn describe(&self, gpus: &[String]) -> Vec<String> {
        let mut lines = vec![self.describe_totals()];
        if self.is_on_a_gpu() {
            let names = gpus.iter().map(String::as_str).chain(["the CPU"]);
            for (share, name) in self.shares.iter().zip(names) {
                lines.push(self.describe_share(share, name));
            }
        }
        lines.extend(self.describe_experts());
        lines.extend(self.tables.describe());
        lines
    }

    fn describe_totals(&self) -> String {
        let cache = self.memory.cache;
        let side_pool = match (cache.side, self.needs.costs.window) {
            (0, _) => String::new(),
            (pages, Some(_)) => {
                format!(", and {} in the layers with a window", pages * PAGE_TOKENS)
            }
            (slots, None) => format!(", and {slots} recurrent states"),
        };
        format!(
            "weights {}; KV cache up to {} ({} tokens{side_pool}); context {} tokens",
            size(self.needs.weight_bytes),
            size(self.needs.costs.bytes(cache)),
            cache.pages * PAGE_TOKENS,
            self.memory.context
        )
    }

    fn describe_share(&self, share: &Share, name: &str) -> String {
        let layers = match share.stage.layers() {
            layers if layers.len() == 1 => format!("layer {}", layers.end),
            layers => format!("layers {} to {}", layers.start + 1, layers.end),
        };
        format!(
            "{layers} on {name}: {} of weights, {} of KV cache and {} of working memory, \
             which leave {} of {}",
            size(share.weight_bytes),
            size(share.costs.bytes(self.memory.cache)),
            size(share.working_bytes),
            size(share.unused(self.memory.cache).unwrap_or(0)),
            size(share.free.bytes())
        )
    }

    fn describe_experts(&self) -> Option<String> {
        let Some(HostExperts {
            shares,
            per_layer,
            pinned_bytes,
            copy_bytes,
        }) = self.host_experts
        else {
            let is_in_vain = self.asked_experts == Some(ExpertPlacement::Host);
            let line = "--experts host has no effect, since no GPU runs a mixture of experts";
            return is_in_vain.then(|| line.into());
        };
        let chooser = match self.asked_experts {
            Some(_) => "",
            None => "auto chose ",
        };
        Some(format!(
            "experts: {} in host memory, and {} of copies for the CPU; of each layer's \
             {per_layer}, the GPU holds {} and the CPU can compute {} (--experts {chooser}host)",
            size(pinned_bytes),
            size(copy_bytes),
            shares.on_gpu,
            shares.for_cpu
        ))
    }
}
