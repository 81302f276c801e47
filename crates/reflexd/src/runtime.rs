//! The async runtimes that the commands run on.

use std::io;

use tokio::runtime::{Builder, Runtime};

/// HTTP is light work, and every further thread competes with the kernels for cores.
const HTTP_THREADS: usize = 2;

/// These threads parse, render and tokenize. Their number also bounds the memory for that.
const BLOCKING_THREADS: usize = 16;

pub(crate) fn for_serving() -> io::Result<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(HTTP_THREADS)
        .max_blocking_threads(BLOCKING_THREADS)
        .enable_all()
        .build()
}

pub(crate) fn single_threaded() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}
