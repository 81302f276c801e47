//! Builds and loads the emulated CUDA libraries.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

/// The root of the repository, found from the crate's folder, in which tests run. It is not fixed
/// at build time, so that `benches/gpu.sh` can run the tests on another machine.
pub(crate) fn repository() -> PathBuf {
    std::fs::canonicalize("../..").unwrap()
}

/// `benches/gpu.sh` sets this variable. It then leaves out the tests with `emulator` in their name.
pub(crate) fn has_real_gpu() -> bool {
    std::env::var_os("REFLEXD_TEST_GPU").is_some()
}

/// The folder of the emulated libraries, which are built on first use.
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
    if !has_real_gpu() {
        for name in ["libcuda.so", "libcublas.so.13"] {
            // SAFETY: these are the project's own libraries.
            let library = unsafe { libloading::Library::new(emulator().join(name)) }.unwrap();
            // While it stays loaded, a search for its bare name finds it.
            std::mem::forget(library);
        }
    }
    reflexd_cuda::Driver::load().unwrap()
}
