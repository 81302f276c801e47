//! The server on a GPU, which is the emulated one unless `benches/gpu.sh` says otherwise.

mod accuracy;
mod adapters;
mod kernel_choice;
mod launches;
mod placement;
mod startup;
mod steps;
mod tables;
mod tiers;

use std::process::Command;

use crate::support::{emulator, has_real_gpu, serve, tiny};

/// A command that serves a model on the real GPU, or else on the emulated `device`. The emulator's
/// `cuda:0` takes the plain kernels. Its `cuda:1` is a Hopper that runs threads backwards, and
/// takes the kernels that are expected to be fastest.
pub(crate) fn on_gpu(architecture: &str, device: &str, arguments: &[&str]) -> Command {
    let mut command = serve(tiny(architecture), arguments);
    if has_real_gpu() {
        // A real driver and cuBLAS may need this machine's variables to be found.
        let is_ours = |name: &str| name.starts_with("REFLEXD_") || name.starts_with("HF_");
        command
            .envs(std::env::vars().filter(|(name, _)| !is_ours(name)))
            .args(["--device", "cuda"])
            .env("REFLEXD_KERNELS", "auto");
        // With `HOME` among them, the server would use the user's own state folder, and find an
        // earlier run's cache entries there.
        command.env("XDG_STATE_HOME", "/dev/null");
    } else {
        command
            .env("LD_LIBRARY_PATH", emulator())
            .args(["--device", device]);
        if device.starts_with("cuda:1") {
            command.env("REFLEXD_KERNELS", "untimed");
        }
    }
    command.envs([("REFLEXD_KV_MEMORY", "64MiB"), ("REFLEXD_SPECULATE", "off")]);
    command
}
