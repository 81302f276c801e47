//! How busy an engine is, for other threads to read.

use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone, Copy, Debug, Default)]
pub struct SchedulerStats {
    /// The sequences that are in the queue or are being restored.
    pub waiting: usize,
    pub running: usize,
    /// The size of the main pool.
    pub pages: usize,
    /// The pages of the main pool that hold tokens.
    pub filled_pages: usize,
    /// The filled pages that a sequence is using, and that therefore cannot be evicted.
    pub leased_pages: usize,
    /// The prompt tokens that have been computed since the engine started.
    pub prefilled_tokens: u64,
}

/// Shares a scheduler's statistics, as they were after the last step.
#[derive(Clone, Debug, Default)]
pub struct StatsHandle(Arc<Mutex<SchedulerStats>>);

impl StatsHandle {
    pub fn read(&self) -> SchedulerStats {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set(&self, stats: SchedulerStats) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}
