//! Decides where a model's tables go.

use std::time::Duration;

use anyhow::{Context, ensure};
use reflexd_model::{Placement, TableOptions};

use crate::memory::{Free, Needs, size};

/// Under `auto`, tables may take this fraction of what is spare. On a GPU every byte of theirs is lost to the KV cache.
const GPU_SHARE: usize = 10;
const HOST_SHARE: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) in_files: usize,
    pub(crate) on_device: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub(crate) placement: Placement,
    /// What the tables take of the memory that the weights and the KV cache are in.
    pub(crate) bytes_beside_weights: usize,
    sizes: Sizes,
    is_on_a_gpu: bool,
    is_automatic: bool,
}

impl Choice {
    /// `needs` leaves the tables out. `free_on_host` is the same as `free` unless that is a GPU's.
    pub(crate) fn new(
        asked: Option<Placement>,
        sizes: Sizes,
        needs: &Needs,
        free: Free,
        free_on_host: usize,
    ) -> anyhow::Result<Self> {
        let (is_on_a_gpu, spare) = match free {
            Free::Gpu(bytes) => (true, needs.spare_beside_the_least_cache(bytes)),
            Free::Host(bytes) => (false, needs.spare_beside_the_least_cache(bytes)),
        };
        let spare_on_host = if is_on_a_gpu { free_on_host } else { spare };
        let placement = asked.unwrap_or(match () {
            () if is_on_a_gpu && sizes.on_device <= spare / GPU_SHARE => Placement::Device,
            () if sizes.in_files <= spare_on_host / HOST_SHARE => Placement::Host,
            () => Placement::File,
        });
        let (bytes, room, cure) = match placement {
            Placement::Device if is_on_a_gpu => (sizes.on_device, spare, "host or --tables file"),
            Placement::Device => (sizes.on_device, spare, "file"),
            Placement::Host => (sizes.in_files, spare_on_host, "file"),
            Placement::File => (0, 0, ""),
        };
        // If nothing is spare, the weights are the problem, and the plan will say so.
        ensure!(
            bytes <= room || spare == 0,
            "too little memory: the tables take {}, and {} is left for them; try --tables {cure}",
            size(bytes),
            size(room)
        );
        let bytes_beside_weights = if is_on_a_gpu && placement == Placement::Host {
            0
        } else {
            bytes
        };
        Ok(Self {
            placement,
            bytes_beside_weights,
            sizes,
            is_on_a_gpu,
            is_automatic: asked.is_none(),
        })
    }

    /// For the log. A model without tables has nothing to say, unless a place was asked for.
    pub(crate) fn describe(&self) -> Option<String> {
        let (whole, on_device) = (size(self.sizes.in_files), size(self.sizes.on_device));
        let (name, effect) = match (self.placement, self.is_on_a_gpu) {
            _ if self.sizes.in_files == 0 => {
                return (!self.is_automatic)
                    .then(|| "the model has no tables, so --tables has no effect".into());
            }
            (Placement::Device, true) => (
                "device",
                format!("{on_device} on the GPU, which saves nothing"),
            ),
            (Placement::Device, false) => (
                "device",
                format!("{on_device} in memory, which saves nothing"),
            ),
            (Placement::Host, false) => ("host", format!("{whole} in memory, which saves nothing")),
            (Placement::Host, true) => (
                "host",
                format!("{whole} in host memory, which saves {on_device} on the GPU"),
            ),
            (Placement::File, true) => (
                "file",
                format!("{whole} left on disk, which saves {on_device} on the GPU"),
            ),
            (Placement::File, false) => (
                "file",
                format!("{whole} left on disk, which saves as much memory"),
            ),
        };
        Some(format!(
            "tables: {effect} (--tables {}{name})",
            if self.is_automatic { "auto chose " } else { "" }
        ))
    }

    /// Two variables let benchmarks show what prefetch is worth.
    pub(crate) fn options(&self) -> anyhow::Result<TableOptions> {
        const DELAY: &str = "REFLEXD_BENCH_READ_DELAY_MS";
        let delay = std::env::var(DELAY)
            .map_or(Ok(0), |text| text.parse())
            .context(DELAY)?;
        Ok(TableOptions {
            placement: self.placement,
            prefetch: std::env::var_os("REFLEXD_BENCH_NO_PREFETCH").is_none(),
            read_delay: Duration::from_millis(delay),
        })
    }
}

#[cfg(test)]
mod tests {
    use reflexd_model::Placement::{self, Device, File, Host};

    use super::{Choice, Sizes};
    use crate::memory::{Free, Needs};

    /// For tables of 100 bytes, beside weights and a cache of 1,000.
    fn choose(
        asked: Option<Placement>,
        free: Free,
        free_on_host: usize,
    ) -> Result<(Placement, usize), String> {
        let needs = Needs {
            weight_bytes: 900,
            kv_bytes: Some(100),
            ..Needs::default()
        };
        let choice = Choice::new(
            asked,
            Sizes {
                in_files: 100,
                on_device: 100,
            },
            &needs,
            free,
            free_on_host,
        );
        choice
            .map(|choice| (choice.placement, choice.bytes_beside_weights))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn tables_move_away_as_memory_gets_scarce() {
        let on_a_gpu = [(2000, 0), (1999, 200), (1999, 199)]
            .map(|(gpu, host)| choose(None, Free::Gpu(gpu), host));
        assert_eq!(on_a_gpu, [Ok((Device, 100)), Ok((Host, 0)), Ok((File, 0))]);
        assert_eq!(
            [1200, 1199].map(|free| choose(None, Free::Host(free), free)),
            [Ok((Host, 100)), Ok((File, 0))]
        );
    }

    #[test]
    fn a_place_that_was_asked_for_is_kept_or_refused() {
        assert_eq!(choose(Some(Device), Free::Gpu(1100), 0), Ok((Device, 100)));
        assert!(
            choose(Some(Device), Free::Gpu(1099), 9000)
                .unwrap_err()
                .contains("try --tables host")
        );
        assert!(
            choose(Some(Host), Free::Gpu(9000), 99)
                .unwrap_err()
                .contains("try --tables file")
        );
    }
}
