//! Where tables are kept, and how their rows are fetched.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    Device,
    Host,
    File,
}

#[derive(Clone, Copy, Debug)]
pub struct TableOptions {
    pub placement: Placement,
    /// If this is off, a row is fetched only when the forward pass needs it. That is for
    /// benchmarks.
    pub prefetch: bool,
    /// This is added to each batch of reads from a file, to stand in for a slow disk.
    pub read_delay: Duration,
}

impl From<Placement> for TableOptions {
    fn from(placement: Placement) -> Self {
        Self {
            placement,
            prefetch: true,
            read_delay: Duration::ZERO,
        }
    }
}
