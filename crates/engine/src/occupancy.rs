//! How busy an engine is, for other threads to read.

use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone, Copy, Debug, Default)]
pub struct Occupancy {
    /// Those that wait for a restore count as waiting.
    pub waiting: usize,
    pub running: usize,
    /// Of the main pool: all, those that hold tokens, and those of them that a sequence holds.
    pub pages: usize,
    pub filled_pages: usize,
    pub leased_pages: usize,
    /// Since the start.
    pub prefilled_tokens: u64,
}

/// As it was after the last step.
#[derive(Clone, Debug, Default)]
pub struct Gauge(Arc<Mutex<Occupancy>>);

impl Gauge {
    pub fn read(&self) -> Occupancy {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set(&self, occupancy: Occupancy) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = occupancy;
    }
}
