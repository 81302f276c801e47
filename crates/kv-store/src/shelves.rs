//! The places where a block may be, and the copies between them. Any thread may make those.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once};

use reflexd_compute::{ComputeError, Porter};
use reflexd_engine::{Block, Key, Pool, Slot, Tier, TierUse};

use crate::buffers::{Buffer, Buffers};
use crate::disk::Disk;
use crate::host::Host;
use crate::lock;
use crate::pace::Pace;
use crate::residents::Residents;

/// Without a host tier, so many blocks of each pool may still wait in memory for the disk.
const WAITING_PAGES: usize = 64;
const WAITING_STATES: usize = 2;

/// So many pages that the host has evicted may wait for the disk that lent them.
const MOST_DEBTS: usize = 256;

/// Whether a thread may wait for the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Scheduler,
    Background,
}

pub(crate) struct Shelves {
    pub(crate) residents: Residents,
    pub(crate) disk: Option<Disk>,
    pub(crate) has_host_tier: bool,
    pub(crate) pace: Mutex<Pace>,
    host_bytes: u64,
    /// For the main pool, and for the side pool.
    pools: [(Buffers, Mutex<Host>); 2],
    debts: Mutex<VecDeque<(Block, Arc<Buffer>)>>,
    is_abandoned: AtomicBool,
    warning: Once,
}

impl Shelves {
    pub(crate) fn new(
        porters: [Box<dyn Porter>; 2],
        side: Pool,
        host_bytes: u64,
        disk: Option<Disk>,
    ) -> Self {
        let in_use = porters
            .iter()
            .filter(|porter| porter.slot_bytes() > 0)
            .count()
            .max(1) as u64;
        let pool = |porter: Box<dyn Porter>, pool| {
            let (bytes, waiting) = (
                porter.slot_bytes(),
                if pool == Pool::States {
                    WAITING_STATES
                } else {
                    WAITING_PAGES
                },
            );
            let host = match host_bytes {
                0 => Host::for_blocks(waiting, bytes),
                _ => Host::new(host_bytes / in_use, bytes),
            };
            (Buffers::new(porter), Mutex::new(host))
        };
        let [main, beside] = porters;
        Self {
            residents: Residents::default(),
            disk,
            has_host_tier: host_bytes > 0,
            pace: Mutex::default(),
            host_bytes,
            pools: [pool(main, Pool::Pages), pool(beside, side)],
            debts: Mutex::default(),
            is_abandoned: AtomicBool::new(false),
            warning: Once::new(),
        }
    }

    pub(crate) fn buffers(&self, pool: Pool) -> &Buffers {
        &self.pools[usize::from(pool != Pool::Pages)].0
    }

    pub(crate) fn host(&self, pool: Pool) -> MutexGuard<'_, Host> {
        lock(&self.pools[usize::from(pool != Pool::Pages)].1)
    }

    /// What a block in memory counts as. Without a host tier it is only on its way to the disk.
    pub(crate) fn memory_tier(&self) -> Tier {
        if self.has_host_tier {
            Tier::Host
        } else {
            Tier::Disk
        }
    }

    pub(crate) fn usage(&self) -> Vec<TierUse> {
        let [main, side] = self.pools.each_ref().map(|(_, host)| lock(host).bytes());
        let host = TierUse {
            tier: Tier::Host,
            bytes: main + side,
            limit: self.host_bytes,
        };
        let disk = self.disk.as_ref().map(|disk| TierUse {
            tier: Tier::Disk,
            bytes: disk.bytes(),
            limit: disk.limit(),
        });
        self.has_host_tier
            .then_some(host)
            .into_iter()
            .chain(disk)
            .collect()
    }

    /// A slot that the scheduler has given up keeps its block until it is vacated, so the device counts too.
    pub(crate) fn find(&self, block: &Block) -> Option<Tier> {
        if self.residents.has(block) || self.host(block.pool).has(block) {
            return Some(self.memory_tier());
        }
        self.disk
            .as_ref()
            .is_some_and(|disk| disk.has(block))
            .then_some(Tier::Disk)
    }

    pub(crate) fn states_after(&self, parent: Key) -> Vec<Block> {
        let mut states = self.residents.states_after(parent);
        states.extend(self.host(Pool::States).states_after(parent));
        states.extend(self.disk.iter().flat_map(|disk| disk.states_after(parent)));
        states
    }

    /// A block's bytes, from the host or the device.
    pub(crate) fn in_memory(&self, block: &Block) -> Option<Arc<Buffer>> {
        // The device is asked first, since a block leaves it only after reaching the host.
        let reading = self.residents.read_block(block);
        let on_host = self.host(block.pool).get(block);
        on_host.or_else(|| {
            self.copy_out(block.pool, reading.as_ref()?.resident.index)
                .map(Arc::new)
        })
    }

    /// Copies a slot's block to the host, unless it would be of no use there.
    pub(crate) fn spill(&self, slot: Slot, caller: Caller) {
        let Some(reading) = self.residents.read_slot(slot) else {
            return;
        };
        let block = reading.resident.block;
        let is_wanted = self.has_host_tier
            || self
                .disk
                .as_ref()
                .is_some_and(|disk| disk.is_writable() && !disk.has(&block));
        if !is_wanted
            || self.host(slot.pool).touch(&block)
            || !self.host(slot.pool).can_hold_a_block()
        {
            return;
        }
        let owed = self.host(slot.pool).make_room();
        match self.copy_out(slot.pool, slot.index) {
            Some(buffer) => self.host(slot.pool).insert(block, buffer),
            None => self.host(slot.pool).stop_growing(),
        }
        // Or the scheduler might wait for this slot, and so for the disk.
        drop(reading);
        let mut debts = lock(&self.debts);
        let room = MOST_DEBTS.saturating_sub(debts.len());
        debts.extend(owed.into_iter().take(room));
        drop(debts);
        if caller == Caller::Background {
            self.pay_debts();
        }
    }

    pub(crate) fn pay_debts(&self) {
        let next = || lock(&self.debts).pop_front();
        std::iter::from_fn(next).for_each(|(block, bytes)| self.write(block, &bytes));
    }

    pub(crate) fn write(&self, block: Block, bytes: &[u8]) {
        let Some(disk) = self.disk.as_ref().filter(|disk| disk.is_writable()) else {
            return;
        };
        disk.write(block, bytes);
        let lend = || self.host(Pool::Pages).lend();
        while self.has_host_tier
            && disk.is_crowded()
            && let Some(lent) = lend()
        {
            disk.discard(&lent);
        }
        disk.trim(disk.limit());
    }

    pub(crate) fn vacate(&self, slot: Slot, caller: Caller) {
        self.spill(slot, caller);
        self.residents.remove(slot);
    }

    fn copy_out(&self, pool: Pool, index: u32) -> Option<Buffer> {
        self.check(self.buffers(pool).copy_of(index))
            .filter(|_| !self.is_abandoned())
    }

    pub(crate) fn check<T>(&self, outcome: Result<T, ComputeError>) -> Option<T> {
        let warn = |error| {
            self.warning
                .call_once(|| tracing::warn!("the cache could not move a page: {error}"))
        };
        outcome.map_err(warn).ok()
    }

    pub(crate) fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::SeqCst);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::SeqCst)
    }
}
