//! Persistent threads for the hundreds of tiny parallel regions in a step. They spin inside a step
//! and sleep between.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io};

use super::disjoint::Disjoint;

/// This is longer than the pause between two steps of a busy engine, so workers stay awake while it
/// has work.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(500);

/// After this many spins a waiting thread offers its core, in case the thread it waits for has
/// none.
const SPINS_BEFORE_YIELD: u32 = 256;

struct Job<'a> {
    tasks: usize,
    work: &'a (dyn Fn(usize, usize) + Sync),
}

/// What the threads share: the current job, and how far it has got.
#[derive(Default)]
struct Shared {
    job: AtomicPtr<Job<'static>>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
    closing: AtomicBool,
}

impl Shared {
    /// Does tasks until none is left to claim, and says whether there was any.
    fn work(&self, worker: usize) -> bool {
        let mut done = 0;
        while let Some(unclaimed) = self.claim() {
            // SAFETY: `Workers::run` publishes its job before any task can be claimed, and keeps it
            // alive until `unfinished` is zero, which cannot happen while this thread holds a
            // claim.
            let job = unsafe { &*self.job.load(Relaxed) };
            let task = job.tasks - unclaimed;
            let outcome = catch_unwind(AssertUnwindSafe(|| (job.work)(task, worker)));
            if outcome.is_err() {
                self.panicked.store(true, Relaxed);
            }
            done += 1;
        }
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
        done > 0
    }

    /// Claims the next task, and returns how many were unclaimed before that.
    fn claim(&self) -> Option<usize> {
        self.unclaimed
            .fetch_update(AcqRel, Acquire, |count| count.checked_sub(1))
            .ok()
    }

    /// The main loop of each thread but the calling one.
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

/// A pool of threads that run one parallel region at a time.
pub struct Workers {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Workers {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut workers = Self {
            shared: Arc::default(),
            helpers: Vec::new(),
        };
        for worker in 1..threads {
            let shared = Arc::clone(&workers.shared);
            let helper = thread::Builder::new()
                .name("compute".into())
                .spawn(move || shared.help(worker))?;
            workers.helpers.push(helper);
        }
        Ok(workers)
    }

    pub(super) fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `work(task, worker)` once for each task, starting them in order. A worker runs one
    /// task at a time.
    pub(super) fn run(&mut self, tasks: usize, work: impl Fn(usize, usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            for task in 0..tasks {
                work(task, 0);
            }
            return;
        }

        let shared = &*self.shared;
        let job = Job { tasks, work: &work };
        shared
            .job
            .store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        shared.unclaimed.store(tasks, Release);
        for helper in self.helpers.iter().take(tasks - 1) {
            helper.thread().unpark();
        }

        shared.work(0);
        while !spin_until(|| shared.unfinished.load(Acquire) == 0) {}
        assert!(!shared.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    /// Calls `work(index, chunk)` for each chunk of `items`.
    pub fn for_chunks<T: Send>(
        &mut self,
        items: &mut [T],
        chunk: usize,
        work: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = items.len();
        let items = Disjoint::new(items);
        self.run(len.div_ceil(chunk), |index, _| {
            let range = index * chunk..len.min((index + 1) * chunk);
            // SAFETY: each index comes once, and the chunks of different indices do not overlap.
            let items = unsafe { items.slice(range) };
            work(index, items);
        });
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.closing.store(true, Relaxed);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            helper.join().ok();
        }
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
                for count in chunk {
                    *count += 1;
                }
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
