//! `reflexd doctor`: what this machine can serve on, and the cure for each problem.

use std::io::{self, Write};

use reflexd_compute::InstructionSet;
use reflexd_cuda::{Driver, MemoryInfo, Unusable};
use reflexd_loader::memory::{self, size};
use reflexd_loader::{default_threads, open_gpu};

pub(crate) fn report() -> anyhow::Result<()> {
    let isa = InstructionSet::best();
    line(
        "CPU",
        &format!(
            "{}, {isa} kernels, {} threads",
            std::env::consts::ARCH,
            default_threads()
        ),
    )?;
    if !isa.is_tuned() && cfg!(target_arch = "x86_64") {
        line(
            "  cure",
            "the tuned kernels need AVX2, FMA and F16C; a virtual machine may have to pass them through",
        )?;
    }
    line(
        "memory",
        &format!("{} available", size(memory::available()?)),
    )?;

    let mut default = "cpu";
    match Driver::load() {
        Err(unusable) => problem("driver", &unusable)?,
        Ok(driver) => {
            line("driver", &driver.to_string())?;
            for ordinal in 0..driver.gpus {
                if report_gpu(driver, ordinal)? && ordinal == 0 {
                    default = "cuda:0";
                }
            }
        }
    }
    Ok(line("default", &format!("--device auto takes {default}"))?)
}

/// Returns whether it is usable.
fn report_gpu(driver: Driver, ordinal: usize) -> anyhow::Result<bool> {
    let name = format!("cuda:{ordinal}");
    let (subject, opened) = match driver.gpu(ordinal) {
        Ok(gpu) => line(&name, &gpu.to_string()).map(|()| ("  problem", open_gpu(&gpu)))?,
        Err(unusable) => (&*name, Err(unusable)),
    };
    match &opened {
        Ok(cuda) => {
            let MemoryInfo { free, total } = cuda.memory()?;
            line(
                "  memory",
                &format!("{} free of {}", size(free), size(total)),
            )?;
            line("  cuBLAS", cuda.cublas())?;
        }
        Err(unusable) => problem(subject, unusable)?,
    }
    Ok(opened.is_ok())
}

fn problem(subject: &str, unusable: &Unusable) -> io::Result<()> {
    line(subject, &unusable.problem).and_then(|()| line("  cure", &unusable.cure))
}

/// Not `println`, which panics when the reader has gone.
fn line(subject: &str, finding: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{subject:10} {finding}")
}
