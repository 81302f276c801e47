//! Describes the machine that measures.

use std::env::consts::{ARCH, OS};

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

#[derive(Deserialize, Serialize)]
pub(super) struct Machine {
    pub(super) cpu: String,
    kernels: String,
    pub(super) cores: usize,
    pub(super) memory_bytes: u64,
    pub(super) system: String,
}

/// How reflexd would use the processor of the machine that measures.
pub struct Processor {
    /// The name of the instruction set.
    pub kernels: String,
    pub cores: usize,
}

fn cpu_brand(system: &System) -> Option<&str> {
    let brand = system.cpus().first()?.brand().trim();
    if brand.is_empty() { None } else { Some(brand) }
}

impl Machine {
    pub(super) fn detect(processor: Processor) -> Self {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram());
        let system = System::new_with_specifics(wanted).ok();
        Self {
            cpu: system.as_ref().and_then(cpu_brand).unwrap_or(ARCH).into(),
            kernels: processor.kernels,
            cores: processor.cores,
            memory_bytes: system.as_ref().map_or(0, System::total_memory),
            system: System::long_os_version().unwrap_or_else(|_| OS.into()),
        }
    }
}
