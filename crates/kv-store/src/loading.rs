//! Loads blocks back onto the device. Each load has threads of its own, so that one from a slow
//! disk holds up no other.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use reflexd_kv_block::{Block, DeviceBlock, Load, Tier};

use crate::buffers::Buffer;
use crate::disk::ReadError;
use crate::hierarchy::{Caller, Hierarchy};
use crate::sync::lock;

/// A load uses several threads, because one reads and checksums far more slowly than a good disk
/// delivers.
const MAX_THREADS: usize = 4;

/// The scheduler's end of a load.
pub(crate) struct LoadHandle {
    job: Arc<LoadJob>,
    /// This is `None` if the thread could not start, and the load then ends with no blocks.
    thread: Option<JoinHandle<usize>>,
}

/// What the threads of one load share.
struct LoadJob {
    hierarchy: Arc<Hierarchy>,
    targets: Vec<DeviceBlock>,
    /// The index of the next target that a thread may take.
    next: AtomicUsize,
    /// The targets before this index are loaded, or are still to be tried.
    first_failure: AtomicUsize,
    is_cancelled: AtomicBool,
    found_damage: AtomicBool,
}

impl LoadHandle {
    pub(crate) fn start(hierarchy: Arc<Hierarchy>, targets: Vec<DeviceBlock>) -> Self {
        let job = Arc::new(LoadJob {
            hierarchy,
            next: AtomicUsize::new(0),
            first_failure: AtomicUsize::new(targets.len()),
            targets,
            is_cancelled: AtomicBool::new(false),
            found_damage: AtomicBool::new(false),
        });
        let thread_job = Arc::clone(&job);
        let thread = thread::Builder::new()
            .name("cache-load".into())
            .spawn(move || thread_job.run())
            .ok();
        Self { job, thread }
    }

    /// Waits for the load to end, and returns the number of blocks that it has loaded.
    fn join(&mut self) -> usize {
        match self.thread.take() {
            Some(thread) => thread.join().unwrap_or(0),
            None => 0,
        }
    }
}

impl Load for LoadHandle {
    fn cancel(&mut self) {
        self.job.is_cancelled.store(true, Relaxed);
    }

    fn poll(&mut self) -> Option<usize> {
        if let Some(thread) = &self.thread
            && !thread.is_finished()
        {
            return None;
        }
        Some(self.join())
    }
}

impl Drop for LoadHandle {
    fn drop(&mut self) {
        self.cancel();
        self.join();
    }
}

impl LoadJob {
    /// Returns the number of blocks before the first that could not be loaded.
    fn run(&self) -> usize {
        // The blocks that are evicted from the device to make way for the first targets could
        // otherwise push the last targets out of the host.
        for DeviceBlock { block, .. } in &self.targets {
            self.hierarchy.lock_host(block.pool).touch(block);
        }

        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let num_threads = cores.min(MAX_THREADS).min(self.targets.len());
        thread::scope(|scope| {
            for _ in 1..num_threads {
                // If a thread cannot start, the others take its share.
                thread::Builder::new()
                    .spawn_scoped(scope, || self.load_targets(num_threads))
                    .ok();
            }
            self.load_targets(num_threads);
        });
        let num_loaded = self.first_failure.load(Relaxed);

        // Damage seldom stops at one file, and the rest are about to be computed and written again.
        if self.found_damage.load(Relaxed)
            && let Some(disk) = &self.hierarchy.disk
        {
            for target in &self.targets[num_loaded..] {
                disk.remove(&target.block);
            }
        }
        num_loaded
    }

    /// Takes targets in order, until none is left before the first failure.
    fn load_targets(&self, num_threads: usize) {
        loop {
            let index = self.next.fetch_add(1, Relaxed);
            if index >= self.first_failure.load(Relaxed) {
                return;
            }

            let target = self.targets[index];
            let start = Instant::now();
            let Some(tier) = self.load_target(target) else {
                self.first_failure.fetch_min(index, Relaxed);
                continue;
            };

            // The other threads have each loaded a block in the same time.
            let time = start.elapsed() / num_threads as u32;
            lock(&self.hierarchy.load_times).record(tier, target.block.pool, time);
        }
    }

    /// Returns the tier that the block came from, or `None` if it was not loaded.
    fn load_target(&self, target: DeviceBlock) -> Option<Tier> {
        if self.is_cancelled.load(Relaxed) {
            return None;
        }
        let hierarchy = &*self.hierarchy;
        let block = &target.block;
        let (tier, buffer) = match hierarchy.read_from_memory(block) {
            Some(buffer) => (hierarchy.memory_tier(), buffer),
            None => (Tier::Disk, Arc::new(self.read_from_disk(block)?)),
        };

        hierarchy.lock_host(block.pool).demote(block);
        hierarchy.evict(target.slot(), Caller::Background);

        let buffers = hierarchy.buffers(block.pool);
        hierarchy.ok_or_warn(buffers.copy_to_device(target.index, &buffer))?;
        Some(tier)
    }

    fn read_from_disk(&self, block: &Block) -> Option<Buffer> {
        let disk = self.hierarchy.disk.as_ref()?;
        if !disk.contains(block) {
            return None;
        }

        let buffers = self.hierarchy.buffers(block.pool);
        let mut buffer = self.hierarchy.ok_or_warn(buffers.allocate())?;
        match disk.read(block, &mut buffer) {
            Ok(()) => Some(buffer),
            Err(ReadError::Transient) => None,
            Err(ReadError::Permanent) => {
                self.found_damage.store(true, Relaxed);
                None
            }
        }
    }
}
