//! Persistent threads for the hundreds of tiny parallel regions in a step. They spin inside a step and sleep between.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

/// Longer than the pause between two steps of a busy engine.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(500);

/// After this many spins a waiting thread offers its core, in case the thread it waits for has none.
const SPINS_BEFORE_YIELD: u32 = 256;

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize, usize) + Sync),
}

#[derive(Default)]
struct Board {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

impl Board {
    /// Does tasks until none is left to claim, and says whether there was any.
    fn work(&self, worker: usize) -> bool {
        let mut done = 0;
        while let Ok(unclaimed) = self
            .unclaimed
            .fetch_update(AcqRel, Acquire, |count| count.checked_sub(1))
        {
            // SAFETY: `Workers::run` publishes its job before any task can be claimed, and keeps it alive until
            // `unfinished` is zero, which cannot happen while this thread holds a claim.
            let job = unsafe { &*self.job.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| {
                (job.work)(job.tasks - unclaimed, worker)
            }))
            .is_err()
            {
                self.panicked.store(true, Relaxed);
            }
            done += 1;
        }
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
        done > 0
    }

    fn help(&self, worker: usize) {
        let mut idle_since = Instant::now();
        while !self.closing.load(Relaxed) {
            if spin_until(|| self.unclaimed.load(Relaxed) > 0) && self.work(worker) {
                idle_since = Instant::now();
            } else if idle_since.elapsed() > SPIN_BEFORE_SLEEP {
                thread::park();
                idle_since = Instant::now();
            }
        }
    }
}

/// Spins for a moment, and says whether the condition came true.
fn spin_until(condition: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_BEFORE_YIELD {
        if condition() {
            return true;
        }
        hint::spin_loop();
    }
    thread::yield_now();
    false
}

pub struct Workers {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
}

impl Workers {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut workers = Self {
            board: Arc::default(),
            helpers: Vec::new(),
        };
        for worker in 1..threads {
            let board = Arc::clone(&workers.board);
            workers.helpers.push(
                thread::Builder::new()
                    .name("compute".into())
                    .spawn(move || board.help(worker))?,
            );
        }
        Ok(workers)
    }

    pub(super) fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `work(task, worker)` once for each task, starting them in order. A worker runs one task at a time.
    pub(super) fn run(&mut self, tasks: usize, work: impl Fn(usize, usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let (board, job) = (&*self.board, Job { tasks, work: &work });
        board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks, Release);
        self.helpers
            .iter()
            .take(tasks - 1)
            .for_each(|helper| helper.thread().unpark());
        board.work(0);
        while !spin_until(|| board.unfinished.load(Acquire) == 0) {}
        assert!(!board.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    /// Calls `work(index, chunk)` for each chunk of `items`.
    pub fn for_chunks<T: Send>(
        &mut self,
        items: &mut [T],
        chunk: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let (len, items) = (items.len(), Disjoint::new(items));
        self.run(len.div_ceil(chunk), |index, _| {
            // SAFETY: each index comes once, and the chunks of different indices do not overlap.
            work(index, unsafe {
                items.slice(index * chunk..len.min((index + 1) * chunk))
            });
        });
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.board.closing.store(true, Relaxed);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            helper.join().ok();
        }
    }
}

/// A slice of which several tasks each write their own parts.
pub(super) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands `&mut T` to other threads, which `T: Send` allows.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(super) fn new(items: &'a mut [T]) -> Self {
        Self {
            start: items.as_mut_ptr(),
            len: items.len(),
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// No other slice that overlaps `range` may be in use at the same time.
    #[inline(always)]
    pub(super) unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller promises that it is not aliased.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// No mutable slice that overlaps `range` may be in use at the same time.
    pub(super) unsafe fn read(&self, range: Range<usize>) -> &'a [T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller promises that nothing writes to it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::Workers;

    #[test]
    fn every_task_runs_exactly_once() {
        let mut workers = Workers::new(4).unwrap();
        let mut counts = [0; 37];
        for _ in 0..5000 {
            workers.for_chunks(&mut counts, 3, |_, chunk| {
                chunk.iter_mut().for_each(|count| *count += 1)
            });
        }
        assert_eq!(counts, [5000; 37]);
    }

    #[test]
    #[should_panic(expected = "a kernel panicked")]
    fn a_panic_reaches_the_caller_instead_of_hanging_it() {
        Workers::new(3)
            .unwrap()
            .run(16, |task, _| assert_ne!(task, 9));
    }
}
