//! Which block each slot of the device holds, and who is copying it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Condvar, Mutex, PoisonError};

use reflexd_engine::{Block, Key, Resident, Slot};

use crate::lock;

#[derive(Default)]
pub(crate) struct Residents {
    labels: Mutex<Labels>,
    copy_ended: Condvar,
}

#[derive(Default)]
struct Labels {
    /// With the number of copies that are under way.
    by_slot: HashMap<Slot, (Block, usize)>,
    by_block: BTreeMap<Block, Slot>,
}

/// While it lives, its slot is not vacated.
pub(crate) struct Reading<'a> {
    residents: &'a Residents,
    pub(crate) resident: Resident,
}

impl Residents {
    pub(crate) fn label(&self, residents: &[Resident]) {
        let Labels { by_slot, by_block } = &mut *lock(&self.labels);
        for resident in residents {
            by_slot.entry(resident.slot()).or_insert_with(|| {
                by_block.insert(resident.block, resident.slot());
                (resident.block, 0)
            });
        }
    }

    pub(crate) fn has(&self, block: &Block) -> bool {
        lock(&self.labels).by_block.contains_key(block)
    }

    pub(crate) fn states_after(&self, parent: Key) -> Vec<Block> {
        lock(&self.labels)
            .by_block
            .range(Block::states_after(parent))
            .map(|(&block, _)| block)
            .collect()
    }

    pub(crate) fn read_block(&self, block: &Block) -> Option<Reading<'_>> {
        let labels = &mut *lock(&self.labels);
        self.read(labels.by_block.get(block).copied()?, labels)
    }

    pub(crate) fn read_slot(&self, slot: Slot) -> Option<Reading<'_>> {
        self.read(slot, &mut lock(&self.labels))
    }

    fn read(&self, slot: Slot, labels: &mut Labels) -> Option<Reading<'_>> {
        let (block, copies) = labels.by_slot.get_mut(&slot)?;
        *copies += 1;
        Some(Reading {
            residents: self,
            resident: Resident {
                block: *block,
                index: slot.index,
            },
        })
    }

    /// Waits for the copies that are under way.
    pub(crate) fn remove(&self, slot: Slot) {
        let is_busy = |labels: &mut Labels| {
            labels
                .by_slot
                .get(&slot)
                .is_some_and(|&(_, copies)| copies > 0)
        };
        let labels = self.copy_ended.wait_while(lock(&self.labels), is_busy);
        let labels = &mut *labels.unwrap_or_else(PoisonError::into_inner);
        if let Some((block, _)) = labels.by_slot.remove(&slot)
            && labels.by_block.get(&block) == Some(&slot)
        {
            labels.by_block.remove(&block);
        }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        if let Some((_, copies)) = lock(&self.residents.labels)
            .by_slot
            .get_mut(&self.resident.slot())
        {
            *copies -= 1;
        }
        self.residents.copy_ended.notify_all();
    }
}
