//! Where the emulated CUDA libraries are.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// Tests run in their crate's folder. Nothing is fixed at build time, so that `benches/gpu.sh` can run them elsewhere.
pub(crate) fn repository() -> PathBuf {
    std::fs::canonicalize("../..").unwrap()
}

/// Set by `benches/gpu.sh`. Tests with `emulator` in their name cannot run then.
pub(crate) fn has_real_gpu() -> bool {
    std::env::var_os("REFLEXD_TEST_GPU").is_some()
}

/// Their folder. They are built if need be.
pub(crate) fn emulator() -> &'static PathBuf {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let mut run = Command::new(repository().join("kernels/emulator/run"));
        let output = run
            .args(["printenv", "REFLEXD_EMULATOR"])
            .stderr(Stdio::inherit())
            .output()
            .unwrap();
        assert!(output.status.success(), "the emulator could not be built");
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    })
}

/// Gives this process a CUDA driver: the emulated one, unless a real GPU is to be tested.
#[allow(unsafe_code)]
pub(crate) fn driver() -> reflexd_cuda::Driver {
    for name in ["libcuda.so", "libcublas.so.13"]
        .into_iter()
        .filter(|_| !has_real_gpu())
    {
        // SAFETY: these are the project's own libraries. Once loaded, they are what their bare names find.
        std::mem::forget(unsafe { libloading::Library::new(emulator().join(name)) }.unwrap());
    }
    reflexd_cuda::Driver::load().unwrap()
}
