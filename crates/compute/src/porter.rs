//! Copies cached pages and states to the host and back, on any thread, while steps run.

use std::ops::DerefMut;

use crate::ComputeError;

/// Zeroed at first. The device can copy to it and from it at full speed.
pub type HostMemory = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// Serves one pool. A copy has ended when its call returns. No step may write a slot that is being copied, nor read one that
/// is being filled.
pub trait Porter: Send + Sync {
    /// The length that copies take.
    fn slot_bytes(&self) -> usize;

    fn host_memory(&self, bytes: usize) -> Result<HostMemory, ComputeError> {
        Ok(Box::new(vec![0; bytes]))
    }

    fn copy_out(&self, slot: u32, to: &mut [u8]) -> Result<(), ComputeError>;

    /// `from` came out of a pool of the same layout.
    fn copy_in(&self, slot: u32, from: &[u8]) -> Result<(), ComputeError>;
}

/// Several pools whose slots belong together, or none.
impl Porter for Vec<Box<dyn Porter>> {
    fn slot_bytes(&self) -> usize {
        self.iter().map(|part| part.slot_bytes()).sum()
    }

    fn host_memory(&self, bytes: usize) -> Result<HostMemory, ComputeError> {
        self.first().map_or_else(
            || Ok(Box::new(vec![0u8; bytes]) as HostMemory),
            |part| part.host_memory(bytes),
        )
    }

    fn copy_out(&self, slot: u32, mut to: &mut [u8]) -> Result<(), ComputeError> {
        for part in self {
            let own;
            (own, to) = to.split_at_mut(part.slot_bytes());
            part.copy_out(slot, own)?;
        }
        Ok(())
    }

    fn copy_in(&self, slot: u32, mut from: &[u8]) -> Result<(), ComputeError> {
        for part in self {
            let own;
            (own, from) = from.split_at(part.slot_bytes());
            part.copy_in(slot, own)?;
        }
        Ok(())
    }
}
