//! Host memory for the blocks of one pool. It is used again and again, since pinning is slow and unpinning stops a GPU.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use reflexd_compute::{ComputeError, HostMemory, Porter};

use crate::lock;

type Spare = Arc<Mutex<Vec<HostMemory>>>;

pub(crate) struct Buffers {
    pub(crate) porter: Box<dyn Porter>,
    spare: Spare,
}

/// Goes back to its `Buffers` when it is dropped.
pub(crate) struct Buffer {
    memory: HostMemory,
    home: Spare,
}

impl Buffers {
    pub(crate) fn new(porter: Box<dyn Porter>) -> Self {
        Self {
            porter,
            spare: Spare::default(),
        }
    }

    /// It holds whatever it held last.
    pub(crate) fn take(&self) -> Result<Buffer, ComputeError> {
        let spare = lock(&self.spare).pop();
        let memory = spare.map_or_else(|| self.porter.host_memory(self.porter.slot_bytes()), Ok)?;
        Ok(Buffer {
            memory,
            home: Arc::clone(&self.spare),
        })
    }

    pub(crate) fn copy_of(&self, slot: u32) -> Result<Buffer, ComputeError> {
        let mut buffer = self.take()?;
        self.porter.copy_out(slot, &mut buffer)?;
        Ok(buffer)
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
        lock(&self.home).push(std::mem::replace(&mut self.memory, Box::new(Vec::new())));
    }
}
