//! Host memory for the blocks of one pool. Buffers are reused and never freed, since pinning memory
//! is slow and unpinning it stalls a GPU.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use reflexd_compute::{ComputeError, HostMemory, SlotCopier};

use crate::sync::lock;

type FreeList = Arc<Mutex<Vec<HostMemory>>>;

/// Hands out buffers of one block each, and copies between them and the device.
pub(crate) struct BufferPool {
    copier: Box<dyn SlotCopier>,
    free: FreeList,
}

/// Goes back to its pool when it is dropped.
pub(crate) struct Buffer {
    memory: HostMemory,
    free_list: FreeList,
}

impl BufferPool {
    pub(crate) fn new(copier: Box<dyn SlotCopier>) -> Self {
        Self {
            copier,
            free: FreeList::default(),
        }
    }

    /// The buffer is not cleared, so it may still hold another block.
    pub(crate) fn allocate(&self) -> Result<Buffer, ComputeError> {
        let reused = lock(&self.free).pop();
        let memory = match reused {
            Some(memory) => memory,
            None => self.copier.host_memory(self.copier.slot_bytes())?,
        };
        Ok(Buffer {
            memory,
            free_list: Arc::clone(&self.free),
        })
    }

    pub(crate) fn copy_from_device(&self, slot: u32) -> Result<Buffer, ComputeError> {
        let mut buffer = self.allocate()?;
        self.copier.copy_out(slot, &mut buffer)?;
        Ok(buffer)
    }

    pub(crate) fn copy_to_device(&self, slot: u32, buffer: &Buffer) -> Result<(), ComputeError> {
        self.copier.copy_in(slot, buffer)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let memory = std::mem::replace(&mut self.memory, Box::new(Vec::new()));
        lock(&self.free_list).push(memory);
    }
}
