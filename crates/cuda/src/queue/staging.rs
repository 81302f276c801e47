//! A step's inputs from the host, which cross the bus in one copy.
//!
//! Records have sizes that the commands fix, so a command can point at one. Tables vary from step
//! to step, so only records point into them.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice};
use reflexd_compute::ComputeError;

use super::command::{Argument, Placement};
use crate::driver::{Address, DeviceMemory, Stream, failure};
use crate::pinned::Pinned;

const ALIGNMENT: usize = 16;
const FIRST_BYTES: usize = 1 << 16;

pub(crate) struct Staging {
    stream: Arc<Stream>,
    records: Vec<u8>,
    tables: Vec<u32>,
    /// The records that kernels write for the host.
    results: Vec<Range<usize>>,
    host: Pinned,
    device: DeviceMemory,
}

impl Staging {
    pub(super) fn new(stream: &Arc<Stream>) -> Result<Self, ComputeError> {
        let host = Pinned::new(stream, FIRST_BYTES)?;
        let device = DeviceMemory::new(stream, FIRST_BYTES)?;
        Ok(Self {
            stream: Arc::clone(stream),
            records: Vec::new(),
            tables: Vec::new(),
            results: Vec::new(),
            host,
            device,
        })
    }

    /// Adds `records`, and then `filler` until there are `len`.
    pub(crate) fn records<T: Pod>(&mut self, records: &[T], len: usize, filler: T) -> Argument {
        assert!(records.len() <= len);
        let start = self.records.len();
        self.records.extend_from_slice(cast_slice(records));
        for _ in records.len()..len {
            self.records.extend_from_slice(bytemuck::bytes_of(&filler));
        }
        self.records
            .resize(self.records.len().next_multiple_of(ALIGNMENT), 0);
        Argument::Records(start)
    }

    /// Makes room for `len` words, of which the first `wanted` come back.
    pub(crate) fn results(&mut self, wanted: usize, len: usize) -> Argument {
        let start = self.records.len();
        self.results.push(start..start + wanted * size_of::<u32>());
        self.records(&[], len, 0_u32)
    }

    /// Adds a table, and returns the index of its first word.
    pub(crate) fn table<T: Pod>(&mut self, table: &[T]) -> i32 {
        let start = self.tables.len();
        self.tables.extend_from_slice(cast_slice(table));
        start as i32
    }

    pub(super) fn start_upload(&mut self) -> Result<Placement, ComputeError> {
        let records = self.records.len();
        let tables = cast_slice::<u32, u8>(&self.tables);
        let len = records + tables.len();
        if len > self.host.len() {
            let bytes = len.next_power_of_two();
            // Both are allocated before either is replaced, so that a failure leaves them the same
            // size.
            let host = Pinned::new(&self.stream, bytes)?;
            let device = DeviceMemory::new(&self.stream, bytes)?;
            self.host = host;
            self.device = device;
        }

        let host = self.host.bytes().map_err(failure)?;
        host[..records].copy_from_slice(&self.records);
        host[records..len].copy_from_slice(tables);
        // Something is sent even if nothing is staged, since this is also what makes `collect`
        // wait.
        self.host
            .start_upload(0..len.max(ALIGNMENT), self.device.address)
            .map_err(failure)?;
        Ok(Placement {
            records: self.device.address,
            tables: self.device.address + records as Address,
        })
    }

    /// Waits for the device, and appends the results to `words`.
    pub(super) fn collect(&mut self, words: &mut Vec<u32>) -> Result<(), ComputeError> {
        for range in &self.results {
            let from = self.device.address + range.start as Address;
            self.host
                .start_download(from, range.clone())
                .map_err(failure)?;
        }
        let host = self.host.bytes().map_err(failure)?;
        for range in &self.results {
            words.extend_from_slice(cast_slice(&host[range.clone()]));
        }
        Ok(())
    }

    pub(super) fn clear(&mut self) {
        self.records.clear();
        self.tables.clear();
        self.results.clear();
    }
}
