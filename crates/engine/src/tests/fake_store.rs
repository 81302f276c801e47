//! Tiers without threads. They copy a slot only when it is vacated, and spoil a load's slots until the test delivers it,
//! which is the worst that real ones may do.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crate::{Block, Key, Load, Pool, Resident, Slot, Store, Tier};

/// The slots of a fake model.
pub(super) struct Memory<'a> {
    pub(super) main: &'a mut [u64],
    pub(super) side: &'a mut [u64],
    pub(super) page_tokens: usize,
}

impl Memory<'_> {
    fn at(&mut self, Slot { pool, index }: Slot) -> &mut [u64] {
        let len = if pool == Pool::States {
            1
        } else {
            self.page_tokens
        };
        &mut (if pool == Pool::Pages {
            &mut *self.main
        } else {
            &mut *self.side
        })[index as usize * len..][..len]
    }
}

#[derive(Default)]
pub(super) struct Contents {
    labels: HashMap<Slot, Block>,
    vacated: Vec<Slot>,
    pub(super) saved: BTreeMap<Block, Vec<u64>>,
    pub(super) loads: Vec<(Vec<Resident>, FakeLoad)>,
    pub(super) offered: Vec<Block>,
    pub(super) loaded: usize,
    pub(super) block_cost: Duration,
}

#[derive(Default)]
pub(super) struct FakeStore(Mutex<Contents>);

#[derive(Clone, Default)]
pub(super) struct FakeLoad(Arc<Mutex<(bool, Option<usize>)>>);

impl Contents {
    /// Does what has been asked for since the last call. The model's memory has not changed meanwhile.
    pub(super) fn catch_up(&mut self, memory: &mut Memory<'_>) {
        for slot in std::mem::take(&mut self.vacated) {
            self.saved.extend(
                self.labels
                    .remove(&slot)
                    .map(|block| (block, memory.at(slot).to_vec())),
            );
        }
        self.loads
            .iter()
            .flat_map(|(targets, _)| targets)
            .for_each(|target| memory.at(target.slot()).fill(0xdead));
    }

    /// Ends the oldest load. The block at `damaged` fails, as does the second if the load was cancelled.
    pub(super) fn deliver(&mut self, memory: &mut Memory<'_>, damaged: usize) {
        self.catch_up(memory);
        let Some((targets, load)) = (!self.loads.is_empty()).then(|| self.loads.remove(0)) else {
            return;
        };
        let (is_cancelled, outcome) = &mut *load.0.lock().unwrap();
        let loaded = targets
            .len()
            .min(damaged)
            .min(if *is_cancelled { 1 } else { usize::MAX });
        for target in &targets[..loaded] {
            let resident = self
                .labels
                .iter()
                .find(|(_, block)| **block == target.block);
            let bytes = resident
                .map(|(&slot, _)| memory.at(slot).to_vec())
                .or(self.saved.get(&target.block).cloned());
            memory.at(target.slot()).copy_from_slice(&bytes.unwrap());
        }
        self.loaded += loaded;
        *outcome = Some(loaded);
    }

    /// What a new process would find.
    pub(super) fn outlive(&mut self, memory: &mut Memory<'_>) {
        self.vacated = self.labels.keys().copied().collect();
        self.catch_up(memory);
    }
}

impl FakeStore {
    pub(super) fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap()
    }
}

impl Store for FakeStore {
    fn identity(&self) -> Key {
        Key(7)
    }

    fn find(&self, block: &Block) -> Option<Tier> {
        let contents = self.contents();
        let is_labelled = contents.labels.values().any(|other| other == block);
        is_labelled
            .then_some(Tier::Host)
            .or(contents.saved.contains_key(block).then_some(Tier::Disk))
    }

    fn states_after(&self, parent: Key) -> Vec<Block> {
        let contents = self.contents();
        let all = contents.labels.values().chain(contents.saved.keys());
        all.filter(|block| Block::states_after(parent).contains(block))
            .copied()
            .collect()
    }

    fn cost(&self, _tier: Tier, _pool: Pool) -> Duration {
        self.contents().block_cost
    }

    fn offer(&self, residents: Vec<Resident>) {
        for resident in residents {
            self.contents().offered.push(resident.block);
            self.contents()
                .labels
                .entry(resident.slot())
                .or_insert(resident.block);
        }
    }

    fn anticipate(&self, _slots: Vec<Slot>) {}

    fn vacate(&self, slots: &[Slot]) {
        self.contents().vacated.extend(slots);
    }

    fn load(&self, targets: Vec<Resident>) -> Box<dyn Load> {
        self.vacate(&targets.iter().map(Resident::slot).collect::<Vec<_>>());
        Box::new(
            self.contents()
                .loads
                .push_mut((targets, FakeLoad::default()))
                .1
                .clone(),
        )
    }

    fn flush(&self) {}

    fn abandon(&self) {
        *self.contents() = Contents::default();
    }
}

impl Load for FakeLoad {
    fn cancel(&mut self) {
        self.0.lock().unwrap().0 = true;
    }

    fn outcome(&mut self) -> Option<usize> {
        self.0.lock().unwrap().1
    }
}
