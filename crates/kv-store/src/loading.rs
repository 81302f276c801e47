//! One restore, on threads of its own, so that one from a slow disk holds up no other.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use reflexd_engine::{Load, Resident, Tier};

use crate::disk::Unread;
use crate::lock;
use crate::shelves::{Caller, Shelves};

/// One thread reads and checks far more slowly than a good disk delivers.
const MOST_LANES: usize = 4;

struct Job {
    shelves: Arc<Shelves>,
    targets: Vec<Resident>,
    next: AtomicUsize,
    /// All before it are loaded, or will be.
    first_failure: AtomicUsize,
    is_cancelled: AtomicBool,
    found_damage: AtomicBool,
}

pub(crate) struct Loading {
    job: Arc<Job>,
    thread: Option<JoinHandle<usize>>,
}

impl Loading {
    pub(crate) fn start(shelves: Arc<Shelves>, targets: Vec<Resident>) -> Self {
        let (next, first_failure) = (AtomicUsize::new(0), AtomicUsize::new(targets.len()));
        let (is_cancelled, found_damage) = Default::default();
        let job = Arc::new(Job {
            shelves,
            targets,
            next,
            first_failure,
            is_cancelled,
            found_damage,
        });
        let own = Arc::clone(&job);
        Self {
            job,
            thread: thread::Builder::new()
                .name("cache-load".into())
                .spawn(move || own.run())
                .ok(),
        }
    }
}

impl Load for Loading {
    fn cancel(&mut self) {
        self.job.is_cancelled.store(true, Ordering::Relaxed);
    }

    fn outcome(&mut self) -> Option<usize> {
        if self
            .thread
            .as_ref()
            .is_some_and(|thread| !thread.is_finished())
        {
            return None;
        }
        Some(
            self.thread
                .take()
                .and_then(|thread| thread.join().ok())
                .unwrap_or(0),
        )
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        self.cancel();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Job {
    fn run(&self) -> usize {
        // Or the blocks that make way for the first of them could push the last out of the host.
        self.targets
            .iter()
            .for_each(|Resident { block, .. }| _ = self.shelves.host(block.pool).touch(block));
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let lanes = cores.min(MOST_LANES).min(self.targets.len());
        thread::scope(|scope| {
            for _ in 1..lanes {
                // The others take the share of one that cannot start.
                thread::Builder::new()
                    .spawn_scoped(scope, || self.work(lanes))
                    .ok();
            }
            self.work(lanes);
        });
        let loaded = self.first_failure.load(Ordering::Relaxed);
        // Damage seldom stops at one file, and the rest are about to be computed and written again.
        if let Some(disk) = self
            .shelves
            .disk
            .as_ref()
            .filter(|_| self.found_damage.load(Ordering::Relaxed))
        {
            self.targets[loaded..]
                .iter()
                .for_each(|target| disk.discard(&target.block));
        }
        loaded
    }

    fn work(&self, lanes: usize) {
        loop {
            let (index, start) = (self.next.fetch_add(1, Ordering::Relaxed), Instant::now());
            if index >= self.first_failure.load(Ordering::Relaxed) {
                return;
            }
            let target = self.targets[index];
            match (!self.is_cancelled.load(Ordering::Relaxed))
                .then(|| self.load(target))
                .flatten()
            {
                Some(tier) => lock(&self.shelves.pace).note(
                    tier,
                    target.block.pool,
                    start.elapsed() / lanes as u32,
                ),
                None => _ = self.first_failure.fetch_min(index, Ordering::Relaxed),
            }
        }
    }

    fn load(&self, target: Resident) -> Option<Tier> {
        let (shelves, block) = (&*self.shelves, &target.block);
        let (tier, bytes) = match shelves.in_memory(block) {
            Some(bytes) => (shelves.memory_tier(), bytes),
            None => {
                let disk = shelves.disk.as_ref().filter(|disk| disk.has(block))?;
                let mut buffer = shelves.check(shelves.buffers(block.pool).take())?;
                let note = |fault| {
                    self.found_damage
                        .fetch_or(fault == Unread::ForGood, Ordering::Relaxed)
                };
                disk.read(block, &mut buffer).map_err(note).ok()?;
                (Tier::Disk, Arc::new(buffer))
            }
        };
        shelves.host(block.pool).demote(block);
        shelves.vacate(target.slot(), Caller::Background);
        shelves
            .check(
                shelves
                    .buffers(block.pool)
                    .porter
                    .copy_in(target.index, &bytes),
            )
            .map(|()| tier)
    }
}
