//! The device, the host and the disk together: where a block is, and the copies between them. Any
//! thread may make those copies.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once};

use reflexd_compute::{ComputeError, SlotCopier};
use reflexd_kv_block::{Block, BlockHash, Pool, Slot, Tier, TierUsage};
use tracing::warn;

use crate::buffers::{Buffer, BufferPool};
use crate::device::DeviceIndex;
use crate::disk::Disk;
use crate::host::{HostCache, WriteBack};
use crate::load_times::LoadTimes;
use crate::sync::lock;

/// Without a host tier, this many blocks of each pool may still wait in memory for the disk.
const STAGED_PAGES: usize = 64;
const STAGED_STATES: usize = 2;

/// At most this many pages that the host has evicted may wait to be written back to the disk.
const MAX_WRITE_BACKS: usize = 256;

/// The thread that makes a copy. The scheduler's thread must never wait for the disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Scheduler,
    Background,
}

/// The host's side of one of the device's pools.
struct HostPool {
    buffers: BufferPool,
    cache: Mutex<HostCache>,
}

impl HostPool {
    /// `limit` is the pool's share of the host tier, if there is such a tier.
    fn new(copier: Box<dyn SlotCopier>, pool: Pool, limit: Option<u64>) -> Self {
        let block_bytes = copier.slot_bytes();
        let cache = match limit {
            Some(limit) => HostCache::with_byte_limit(limit, block_bytes),
            None if pool == Pool::States => HostCache::with_block_limit(STAGED_STATES, block_bytes),
            None => HostCache::with_block_limit(STAGED_PAGES, block_bytes),
        };
        Self {
            buffers: BufferPool::new(copier),
            cache: Mutex::new(cache),
        }
    }
}

pub(crate) struct Hierarchy {
    pub(crate) device: DeviceIndex,
    pub(crate) disk: Option<Disk>,
    pub(crate) load_times: Mutex<LoadTimes>,
    /// The size of the host tier, which is zero if there is none.
    host_bytes: u64,
    main_pool: HostPool,
    side_pool: HostPool,
    write_backs: Mutex<VecDeque<WriteBack>>,
    has_device_failed: AtomicBool,
    copy_warning: Once,
}

impl Hierarchy {
    /// `copiers` serve the main pool and the side pool, which holds the blocks of `side`.
    pub(crate) fn new(
        copiers: [Box<dyn SlotCopier>; 2],
        side: Pool,
        host_bytes: u64,
        disk: Option<Disk>,
    ) -> Self {
        let pools_in_use = copiers
            .iter()
            .filter(|copier| copier.slot_bytes() > 0)
            .count();
        let limit = (host_bytes > 0).then_some(host_bytes / pools_in_use.max(1) as u64);

        let [main_copier, side_copier] = copiers;
        Self {
            device: DeviceIndex::default(),
            disk,
            load_times: Mutex::default(),
            host_bytes,
            main_pool: HostPool::new(main_copier, Pool::Pages, limit),
            side_pool: HostPool::new(side_copier, side, limit),
            write_backs: Mutex::default(),
            has_device_failed: AtomicBool::new(false),
            copy_warning: Once::new(),
        }
    }

    fn host_pool(&self, pool: Pool) -> &HostPool {
        match pool {
            Pool::Pages => &self.main_pool,
            Pool::Windows | Pool::States => &self.side_pool,
        }
    }

    pub(crate) fn buffers(&self, pool: Pool) -> &BufferPool {
        &self.host_pool(pool).buffers
    }

    pub(crate) fn lock_host(&self, pool: Pool) -> MutexGuard<'_, HostCache> {
        lock(&self.host_pool(pool).cache)
    }

    pub(crate) fn has_host_tier(&self) -> bool {
        self.host_bytes > 0
    }

    /// The tier that a block in memory counts for. Without a host tier, such a block is only on its
    /// way to the disk.
    pub(crate) fn memory_tier(&self) -> Tier {
        if self.has_host_tier() {
            Tier::Host
        } else {
            Tier::Disk
        }
    }

    pub(crate) fn usage(&self) -> Vec<TierUsage> {
        let mut usage = Vec::new();
        if self.has_host_tier() {
            let main_bytes = lock(&self.main_pool.cache).bytes();
            let side_bytes = lock(&self.side_pool.cache).bytes();
            usage.push(TierUsage {
                tier: Tier::Host,
                bytes: main_bytes + side_bytes,
                limit: self.host_bytes,
            });
        }
        if let Some(disk) = &self.disk {
            usage.push(TierUsage {
                tier: Tier::Disk,
                bytes: disk.bytes(),
                limit: disk.limit(),
            });
        }
        usage
    }

    /// The device counts too, since a slot that the scheduler has given up keeps its block until it
    /// is evicted.
    pub(crate) fn lookup(&self, block: &Block) -> Option<Tier> {
        if self.device.contains(block) || self.lock_host(block.pool).contains(block) {
            return Some(self.memory_tier());
        }
        let disk = self.disk.as_ref()?;
        disk.contains(block).then_some(Tier::Disk)
    }

    pub(crate) fn snapshots_after(&self, parent_hash: BlockHash) -> Vec<Block> {
        let mut snapshots = self.device.snapshots_after(parent_hash);
        snapshots.extend(self.lock_host(Pool::States).snapshots_after(parent_hash));
        if let Some(disk) = &self.disk {
            snapshots.extend(disk.snapshots_after(parent_hash));
        }
        snapshots
    }

    /// Returns a block's bytes from the host, or else from the device.
    pub(crate) fn read_from_memory(&self, block: &Block) -> Option<Arc<Buffer>> {
        // A block leaves the device only after it has reached the host. So if the device is asked
        // first, a block that is on the move cannot be missed in both.
        let on_device = self.device.read_block(block);
        let on_host = self.lock_host(block.pool).get(block);
        if on_host.is_some() {
            return on_host;
        }

        let guard = on_device?;
        self.copy_from_device(guard.slot).map(Arc::new)
    }

    /// Saves a slot's block if that is of any use, and returns once the slot may be overwritten.
    pub(crate) fn evict(&self, slot: Slot, caller: Caller) {
        self.spill(slot, caller);
        self.device.remove(slot);
    }

    /// Copies a slot's block to the host, unless it would be of no use there.
    pub(crate) fn spill(&self, slot: Slot, caller: Caller) {
        let Some(guard) = self.device.read_slot(slot) else {
            return;
        };
        let block = guard.block;
        if !self.has_host_tier() && !self.is_awaited_by_disk(&block) {
            return;
        }

        let mut host = self.lock_host(slot.pool);
        let is_on_host = host.touch(&block);
        if is_on_host || !host.can_hold_a_block() {
            return;
        }
        let evicted = host.make_room();
        drop(host);

        match self.copy_from_device(slot) {
            Some(buffer) => self.lock_host(slot.pool).insert(block, buffer),
            None => self.lock_host(slot.pool).stop_growing(),
        }
        // While the guard lives the scheduler may wait for this slot, and it must not wait for the
        // writes below.
        drop(guard);

        self.queue_write_backs(evicted);
        if caller == Caller::Background {
            self.flush_write_backs();
        }
    }

    fn writable_disk(&self) -> Option<&Disk> {
        self.disk.as_ref().filter(|disk| disk.is_writable())
    }

    fn is_awaited_by_disk(&self, block: &Block) -> bool {
        self.writable_disk()
            .is_some_and(|disk| !disk.contains(block))
    }

    fn queue_write_backs(&self, evicted: Vec<WriteBack>) {
        let mut queue = lock(&self.write_backs);
        let room = MAX_WRITE_BACKS.saturating_sub(queue.len());
        queue.extend(evicted.into_iter().take(room));
    }

    pub(crate) fn flush_write_backs(&self) {
        loop {
            let Some(next) = lock(&self.write_backs).pop_front() else {
                return;
            };
            self.write_to_disk(next.block, &next.buffer);
        }
    }

    /// Writes an offloaded block to the disk, if the disk lacks it and it is still in memory.
    pub(crate) fn write_through(&self, block: Block) {
        if let Some(disk) = &self.disk
            && disk.touch_or_admit(&block)
            && let Some(buffer) = self.read_from_memory(&block)
        {
            self.write_to_disk(block, &buffer);
        }
    }

    /// Writes a block, and then brings the disk back within its limit.
    pub(crate) fn write_to_disk(&self, block: Block, bytes: &[u8]) {
        let Some(disk) = self.writable_disk() else {
            return;
        };
        disk.write(block, bytes);

        // It is better to drop pages that the host has too than to lose recent ones altogether.
        while self.has_host_tier() && disk.is_crowded() {
            let Some(exclusive) = self.lock_host(Pool::Pages).make_next_exclusive() else {
                break;
            };
            disk.remove(&exclusive);
        }
        disk.evict_down_to(disk.limit());
    }

    fn copy_from_device(&self, slot: Slot) -> Option<Buffer> {
        let copied = self.buffers(slot.pool).copy_from_device(slot.index);
        let buffer = self.ok_or_warn(copied)?;
        // This is checked after the copy, since the device may have failed during it.
        if self.has_device_failed.load(Ordering::SeqCst) {
            return None;
        }
        Some(buffer)
    }

    /// Logs only the first error, since a device that fails one copy is likely to fail them all.
    pub(crate) fn ok_or_warn<T>(&self, result: Result<T, ComputeError>) -> Option<T> {
        if let Err(error) = &result {
            self.copy_warning
                .call_once(|| warn!("the cache could not move a page: {error}"));
        }
        result.ok()
    }

    pub(crate) fn mark_device_failed(&self) {
        self.has_device_failed.store(true, Ordering::SeqCst);
    }
}
