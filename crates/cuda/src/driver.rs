//! Owned handles to what the driver gives out: a context with one stream, memory and graphs.
//!
//! `cudarc`'s safe layer orders work with events for each buffer, which graphs cannot capture. Here the stream alone
//! orders it.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError, stream::StreamKind};
use cudarc::driver::sys::{self, CUresult};
use reflexd_compute::ComputeError;

/// A place in device memory.
pub(crate) type Address = u64;

pub(crate) fn describe(error: DriverError) -> String {
    match error.error_string() {
        Ok(text) => format!("{} ({:?})", text.to_string_lossy(), error.0),
        Err(_) => format!("{:?}", error.0),
    }
}

pub(crate) fn failure(error: DriverError) -> ComputeError {
    ComputeError::Device(format!("the GPU failed: {}", describe(error)))
}

#[derive(Clone, Copy, Debug)]
pub struct MemoryInfo {
    pub free: usize,
    pub total: usize,
}

pub(crate) struct Stream {
    device: sys::CUdevice,
    context: sys::CUcontext,
    raw: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread, once `bind` has made the context current there.
unsafe impl Send for Stream {}
// SAFETY: the driver locks what its calls share.
unsafe impl Sync for Stream {}

impl Stream {
    pub(crate) fn open(device: sys::CUdevice) -> Result<Arc<Self>, DriverError> {
        // SAFETY: the device is one that the driver gave.
        let context = unsafe { result::primary_ctx::retain(device) }?;
        let mut stream = Self { device, context, raw: std::ptr::null_mut() };
        stream.bind()?;
        stream.raw = result::stream::create(StreamKind::NonBlocking)?;
        Ok(Arc::new(stream))
    }

    /// Makes the context current on this thread, and returns the stream's handle.
    pub(crate) fn bind(&self) -> Result<sys::CUstream, DriverError> {
        // SAFETY: the context is retained until `self` is dropped.
        unsafe { result::ctx::set_current(self.context) }.map(|()| self.raw)
    }

    pub(crate) fn wait(&self) -> Result<(), DriverError> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { result::stream::synchronize(self.bind()?) }
    }

    pub(crate) fn memory(&self) -> Result<MemoryInfo, DriverError> {
        self.bind()?;
        result::mem_get_info().map(|(free, total)| MemoryInfo { free, total })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: everything that uses the stream or the context holds this value, so nothing does any more.
        unsafe {
            if !self.raw.is_null() {
                self.bind().and_then(|raw| result::stream::destroy(raw)).ok();
            }
            result::primary_ctx::release(self.device).ok();
        }
    }
}

pub(crate) struct DeviceMemory {
    stream: Arc<Stream>,
    pub(crate) address: Address,
    pub(crate) bytes: usize,
}

impl DeviceMemory {
    pub(crate) fn new(stream: &Arc<Stream>, bytes: usize) -> Result<Self, ComputeError> {
        // SAFETY: the memory is only ever reached through the driver, so its contents cannot harm the host.
        match stream.bind().and_then(|_| unsafe { result::malloc_sync(bytes) }) {
            Ok(address) => Ok(Self { stream: Arc::clone(stream), address, bytes }),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(ComputeError::OutOfDeviceMemory { bytes, free: stream.memory().map_err(failure)?.free })
            }
            Err(error) => Err(failure(error)),
        }
    }

    pub(crate) fn start_zeroing(&self) -> Result<(), DriverError> {
        // SAFETY: the range is this allocation, and freeing it waits for the stream.
        unsafe { result::memset_d8_async(self.address, 0, self.bytes, self.stream.bind()?) }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and the driver first waits for the work that may use it.
        self.stream.bind().and_then(|_| unsafe { result::free_sync(self.address) }).ok();
    }
}

/// Host memory that the device copies to and from by itself. Touching it waits for any copy that is under way.
pub(crate) struct Pinned {
    stream: Arc<Stream>,
    first: *mut u8,
    len: usize,
    is_busy: bool,
}

// SAFETY: it owns its memory, like a `Vec`.
unsafe impl Send for Pinned {}

impl Pinned {
    pub(crate) fn new(stream: &Arc<Stream>, len: usize) -> Result<Self, ComputeError> {
        // SAFETY: the memory is initialized below, before a reference to it exists.
        let first = stream.bind().and_then(|_| unsafe { result::malloc_host(len, 0) }).map_err(|error| {
            ComputeError::Device(format!("could not pin {} MiB of host memory: {}", len >> 20, describe(error)))
        })?;
        // SAFETY: the allocation has `len` bytes.
        unsafe { first.cast::<u8>().write_bytes(0, len) };
        Ok(Self { stream: Arc::clone(stream), first: first.cast(), len, is_busy: false })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn bytes(&mut self) -> Result<&mut [u8], DriverError> {
        if self.is_busy {
            self.stream.wait()?;
            self.is_busy = false;
        }
        // SAFETY: the memory is initialized and ours, and no copy is under way.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.first, self.len) })
    }

    pub(crate) fn start_upload(&mut self, from: Range<usize>, to: Address) -> Result<(), DriverError> {
        let (first, stream) = self.start_copy(&from)?;
        // SAFETY: the range is in bounds, and the host leaves it alone while `is_busy`.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, first.cast(), from.len(), stream) }.result()
    }

    pub(crate) fn start_download(&mut self, from: Address, to: Range<usize>) -> Result<(), DriverError> {
        let (first, stream) = self.start_copy(&to)?;
        // SAFETY: as in `start_upload`.
        unsafe { sys::cuMemcpyDtoHAsync_v2(first.cast(), from, to.len(), stream) }.result()
    }

    fn start_copy(&mut self, range: &Range<usize>) -> Result<(*mut u8, sys::CUstream), DriverError> {
        assert!(range.start <= range.end && range.end <= self.len);
        self.is_busy = true;
        Ok((self.first.wrapping_add(range.start), self.stream.bind()?))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and the driver first waits for the copies that may use it.
        self.stream.bind().and_then(|_| unsafe { result::free_host(self.first.cast()) }).ok();
    }
}

pub(crate) struct Graph {
    stream: Arc<Stream>,
    executable: sys::CUgraphExec,
}

// SAFETY: a graph may be used from any thread, one at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `issue` puts on the stream, without running it.
    pub(crate) fn capture(
        stream: &Arc<Stream>,
        issue: impl FnOnce() -> Result<(), ComputeError>,
    ) -> Result<Self, ComputeError> {
        let raw = stream.bind().map_err(failure)?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live, the capture is ended on every path, and the graph is destroyed after its last use.
        unsafe {
            result::stream::begin_capture(raw, mode).map_err(failure)?;
            let issued = issue();
            let executable = result::stream::end_capture(raw).and_then(|graph| {
                let executable = result::graph::instantiate(graph, sys::CUgraphInstantiate_flags(0));
                result::graph::destroy(graph).and(executable)
            });
            let graph = executable.map(|executable| Self { stream: Arc::clone(stream), executable });
            issued.and(graph.map_err(failure))
        }
    }

    pub(crate) fn launch(&self) -> Result<(), DriverError> {
        // SAFETY: both handles are live.
        unsafe { result::graph::launch(self.executable, self.stream.bind()?) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. The driver lets a launch that is under way finish.
        self.stream.bind().and_then(|_| unsafe { result::graph::exec_destroy(self.executable) }).ok();
    }
}
