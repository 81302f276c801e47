//! Gives this process a CUDA driver: the emulated one, unless a real GPU is to be tested.

#[path = "../support/emulator.rs"]
mod emulator;

use reflexd_cuda::Driver;

pub(crate) use self::emulator::{has_real_gpu, repository};

#[allow(unsafe_code)]
pub(crate) fn driver() -> Driver {
    for name in ["libcuda.so", "libcublas.so.13"].into_iter().filter(|_| !has_real_gpu()) {
        // SAFETY: these are the project's own libraries. Once loaded, they are what their bare names find.
        std::mem::forget(unsafe { libloading::Library::new(emulator::emulator().join(name)) }.unwrap());
    }
    Driver::load().unwrap()
}
