//! The threads in the background: they write to the disk, copy to the host ahead of evictions, and remove old files.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use reflexd_engine::{Block, Slot};

use crate::lock;
use crate::shelves::{Caller, Shelves};

/// Bounds the memory of a backlog behind a disk that hangs.
const MOST_WAITING: usize = 1 << 20;

const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

struct Queue<T> {
    /// With whether more may come.
    state: Mutex<(VecDeque<T>, bool)>,
    changed: Condvar,
}

pub(crate) struct Worker<T> {
    queue: Arc<Queue<T>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl<T> Queue<T> {
    fn change(&self, change: impl FnOnce(&mut (VecDeque<T>, bool))) {
        change(&mut lock(&self.state));
        self.changed.notify_one();
    }

    fn wait_for_next(&self) -> Option<T> {
        let state = self
            .changed
            .wait_while(lock(&self.state), |(items, is_open)| {
                items.is_empty() && *is_open
            });
        state.unwrap_or_else(PoisonError::into_inner).0.pop_front()
    }
}

impl<T: Send + 'static> Worker<T> {
    fn start(name: &str, work: impl Fn(T) + Send + 'static) -> io::Result<Self> {
        let queue = Arc::new(Queue {
            state: Mutex::new((VecDeque::new(), true)),
            changed: Condvar::new(),
        });
        let own = Arc::clone(&queue);
        let run = move || std::iter::from_fn(|| own.wait_for_next()).for_each(work);
        let thread = thread::Builder::new().name(name.into()).spawn(run)?;
        Ok(Self {
            queue,
            thread: Mutex::new(Some(thread)),
        })
    }
}

impl<T> Worker<T> {
    pub(crate) fn add(&self, more: impl Iterator<Item = T>) {
        self.queue
            .change(|(items, _)| items.extend(more.take(MOST_WAITING.saturating_sub(items.len()))));
    }

    pub(crate) fn replace(&self, all: Vec<T>) {
        self.queue.change(|(items, _)| *items = all.into());
    }

    /// Waits until it has done all its work.
    pub(crate) fn finish(&self) {
        self.queue.change(|(_, is_open)| *is_open = false);
        lock(&self.thread).take().map(JoinHandle::join);
    }
}

impl<T> Drop for Worker<T> {
    fn drop(&mut self) {
        self.replace(Vec::new());
        self.finish();
    }
}

pub(crate) fn writer(shelves: Arc<Shelves>) -> io::Result<Worker<Block>> {
    Worker::start("cache-write", move |block| {
        shelves.pay_debts();
        if let Some(disk) = &shelves.disk
            && disk.wants(&block)
            && let Some(bytes) = shelves.in_memory(&block)
        {
            shelves.write(block, &bytes);
        }
    })
}

pub(crate) fn spiller(shelves: Arc<Shelves>) -> io::Result<Worker<Slot>> {
    Worker::start("cache-spill", move |slot| {
        shelves.spill(slot, Caller::Background)
    })
}

/// An idle server writes nothing, so expiry cannot wait for the writer. The thread ends after the shelves do.
pub(crate) fn sweep(shelves: &Arc<Shelves>, life: Duration) -> io::Result<()> {
    let shelves = Arc::downgrade(shelves);
    let run = move || {
        loop {
            thread::sleep(SWEEP_INTERVAL.min(life));
            let Some(shelves) = shelves.upgrade() else {
                return;
            };
            let Some(disk) = &shelves.disk else { return };
            disk.expire(life);
        }
    };
    thread::Builder::new()
        .name("cache-expire".into())
        .spawn(run)
        .map(drop)
}
