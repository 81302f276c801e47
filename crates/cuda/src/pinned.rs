//! Host memory that the device copies to and from by itself.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys;
use reflexd_compute::ComputeError;

use crate::driver::{Address, Event, Stream, describe, failure};

/// For copies that end before their call does.
pub(crate) struct PinnedBytes {
    stream: Arc<Stream>,
    first: *mut u8,
    len: usize,
}

// SAFETY: it owns its memory, like a `Vec`.
unsafe impl Send for PinnedBytes {}
// SAFETY: as above.
unsafe impl Sync for PinnedBytes {}

impl PinnedBytes {
    pub(crate) fn new(stream: &Arc<Stream>, len: usize) -> Result<Self, ComputeError> {
        // SAFETY: the memory is initialized below, before a reference to it exists.
        let first = stream
            .bind()
            .and_then(|_| unsafe { result::malloc_host(len, 0) })
            .map_err(|error| {
                ComputeError::Device(format!(
                    "could not pin {} MiB of host memory: {}",
                    len >> 20,
                    describe(error)
                ))
            })?;
        // SAFETY: the allocation has `len` bytes.
        unsafe { first.cast::<u8>().write_bytes(0, len) };
        Ok(Self {
            stream: Arc::clone(stream),
            first: first.cast(),
            len,
        })
    }
}

impl Deref for PinnedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the memory is initialized and ours. `Pinned` makes no reference while a copy is under way.
        unsafe { std::slice::from_raw_parts(self.first, self.len) }
    }
}

impl DerefMut for PinnedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.first, self.len) }
    }
}

impl Drop for PinnedBytes {
    fn drop(&mut self) {
        // SAFETY: it is freed once, and the driver first waits for the copies that may use it.
        self.stream
            .bind()
            .and_then(|_| unsafe { result::free_host(self.first.cast()) })
            .ok();
    }
}

/// For copies in the background. Touching it waits for any that is under way.
pub(crate) struct Pinned {
    memory: PinnedBytes,
    is_busy: bool,
    /// Marks the end of the last upload. Without it, the whole stream is waited for.
    uploaded: Option<Event>,
}

impl Pinned {
    pub(crate) fn new(stream: &Arc<Stream>, len: usize) -> Result<Self, ComputeError> {
        Ok(Self {
            memory: PinnedBytes::new(stream, len)?,
            is_busy: false,
            uploaded: None,
        })
    }

    /// For uploads alone. Touching it waits for its own, and not for later work on the stream.
    pub(crate) fn with_event(stream: &Arc<Stream>, len: usize) -> Result<Self, ComputeError> {
        let mut pinned = Self::new(stream, len)?;
        pinned.uploaded = Some(Event::new(stream).map_err(failure)?);
        Ok(pinned)
    }

    /// Makes the later work of another stream wait for the last upload. It must have an event.
    pub(crate) fn hold_up(&self, other: &Stream) -> Result<(), DriverError> {
        self.uploaded
            .as_ref()
            .expect("it was made with an event")
            .hold_up(other)
    }

    pub(crate) fn len(&self) -> usize {
        self.memory.len
    }

    pub(crate) fn bytes(&mut self) -> Result<&mut [u8], DriverError> {
        if self.is_busy {
            self.uploaded
                .as_ref()
                .map_or_else(|| self.memory.stream.wait(), Event::wait)?;
            self.is_busy = false;
        }
        Ok(&mut self.memory)
    }

    pub(crate) fn start_upload(
        &mut self,
        from: Range<usize>,
        to: Address,
    ) -> Result<(), DriverError> {
        let (first, stream) = self.start_copy(&from)?;
        // SAFETY: the range is in bounds, and the host leaves it alone while `is_busy`.
        unsafe { sys::cuMemcpyHtoDAsync_v2(to, first.cast(), from.len(), stream) }.result()?;
        self.uploaded.as_ref().map_or(Ok(()), Event::record)
    }

    pub(crate) fn start_download(
        &mut self,
        from: Address,
        to: Range<usize>,
    ) -> Result<(), DriverError> {
        assert!(self.uploaded.is_none());
        let (first, stream) = self.start_copy(&to)?;
        // SAFETY: as in `start_upload`.
        unsafe { sys::cuMemcpyDtoHAsync_v2(first.cast(), from, to.len(), stream) }.result()
    }

    fn start_copy(
        &mut self,
        range: &Range<usize>,
    ) -> Result<(*mut u8, sys::CUstream), DriverError> {
        assert!(range.start <= range.end && range.end <= self.memory.len);
        self.is_busy = true;
        Ok((
            self.memory.first.wrapping_add(range.start),
            self.memory.stream.bind()?,
        ))
    }
}
