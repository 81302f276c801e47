//! What it has cost to keep tables off the device.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Totals since the model was loaded.
#[derive(Debug, Default)]
pub struct TableMetrics {
    rows: AtomicU64,
    bytes: AtomicU64,
    stall_nanoseconds: AtomicU64,
}

impl TableMetrics {
    /// A key counts once in each step that has it, however often and for however many tables.
    pub fn rows(&self) -> u64 {
        self.rows.load(Relaxed)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// How long computing has stood still for rows.
    pub fn stall(&self) -> Duration {
        Duration::from_nanos(self.stall_nanoseconds.load(Relaxed))
    }

    pub(super) fn count(&self, places: &[u32], row_bytes: usize) {
        let rows = super::rows::distinct(places).len();
        self.rows.fetch_add(rows as u64, Relaxed);
        self.bytes.fetch_add((rows * row_bytes) as u64, Relaxed);
    }

    pub(super) fn add_stall(&self, time: Duration) {
        self.stall_nanoseconds
            .fetch_add(time.as_nanos() as u64, Relaxed);
    }
}
