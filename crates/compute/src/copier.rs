//! Copies cached pages and states to the host and back, on any thread, while steps run.

use std::ops::DerefMut;

use crate::error::ComputeError;

/// Host memory that the device can copy to and from at full speed. It starts as zeros.
pub type HostMemory = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

/// Copies the slots of one pool, which are pages or recurrent states, between the device and the
/// host.
///
/// A copy has ended when its call returns. No step may write a slot that is being copied, nor read
/// one that is being filled.
pub trait SlotCopier: Send + Sync {
    /// The size of one slot, which is the length that `copy_out` and `copy_in` take.
    fn slot_bytes(&self) -> usize;

    fn host_memory(&self, bytes: usize) -> Result<HostMemory, ComputeError> {
        Ok(Box::new(vec![0; bytes]))
    }

    fn copy_out(&self, slot: u32, to: &mut [u8]) -> Result<(), ComputeError>;

    /// `from` must have come out of a pool of the same layout.
    fn copy_in(&self, slot: u32, from: &[u8]) -> Result<(), ComputeError>;
}

/// Treats any number of pools as one. Its slot is the same slot of each of them, end to end.
impl SlotCopier for Vec<Box<dyn SlotCopier>> {
    fn slot_bytes(&self) -> usize {
        self.iter().map(|part| part.slot_bytes()).sum()
    }

    fn host_memory(&self, bytes: usize) -> Result<HostMemory, ComputeError> {
        match self.first() {
            Some(part) => part.host_memory(bytes),
            None => Ok(Box::new(vec![0; bytes])),
        }
    }

    fn copy_out(&self, slot: u32, mut to: &mut [u8]) -> Result<(), ComputeError> {
        for part in self {
            let (own, rest) = to.split_at_mut(part.slot_bytes());
            part.copy_out(slot, own)?;
            to = rest;
        }
        Ok(())
    }

    fn copy_in(&self, slot: u32, mut from: &[u8]) -> Result<(), ComputeError> {
        for part in self {
            let (own, rest) = from.split_at(part.slot_bytes());
            part.copy_in(slot, own)?;
            from = rest;
        }
        Ok(())
    }
}
