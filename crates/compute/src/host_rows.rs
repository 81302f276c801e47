//! Rows of tables that are kept off the device.

use std::time::Duration;

use crate::WeightFormat;

/// What one step needs of some tables: the same number of rows of each, and no row twice. They may still be on their way.
pub trait HostRows: Send + Sync {
    fn count(&self) -> usize;

    /// Whether `wait` would return at once.
    fn has_arrived(&self, table: usize) -> bool;

    /// The rows are as in a file.
    fn wait(&self, table: usize) -> (WeightFormat, Vec<&[u8]>);

    /// A back end reports how long its computing stood still for these rows.
    fn note_stall(&self, time: Duration);
}
