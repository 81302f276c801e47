//! Brings rows of tables from the host to the device, on a stream of their own, while the device computes.
//!
//! A step with few rows sends those of all tables in one copy. A larger one sends table after table through a ring of slots.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::result::DriverError;
use half::bf16;
use reflexd_compute::{ComputeError, HostRows, WeightFormat, Workers};

use super::MAX_GRAPH_ROWS;
use crate::buffer::CHUNK;
use crate::driver::{Address, DeviceMemory, Event, Stream, failure};
use crate::module::Rows;
use crate::pinned::Pinned;

/// How many tables the host may be ahead of the device.
const RING_SLOTS: usize = 4;

/// The slot that takes all tables at once. The ring follows it.
const BULK: usize = 0;

/// One thread copies far more slowly than the bus carries.
const MOST_THREADS: usize = 8;
const TASK_BYTES: usize = 64 << 10;

/// Some tables' rows for one step. In a slot they lie side by side, as bf16.
#[derive(Clone)]
struct Load {
    rows: Arc<dyn HostRows>,
    tables: Range<usize>,
    slot: usize,
}

struct Slot {
    staging: Pinned,
    device: DeviceMemory,
    /// The kernels that read it have run.
    consumed: Event,
    load: Option<Load>,
}

pub(super) struct Feed {
    widths: Vec<usize>,
    slots: Vec<Slot>,
    /// What this step waits for, each with the number of commands before the wait.
    orders: VecDeque<(usize, Load)>,
    /// What it has waited for.
    delivered: Vec<Load>,
    /// For each of those, the moments at which the device came to the wait and got past it.
    stalls: Vec<[Event; 2]>,
    expected: Option<Arc<dyn HostRows>>,
    workers: Workers,
    compute: Arc<Stream>,
    copies: Arc<Stream>,
}

impl PartialEq for Load {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.rows, &other.rows) && self.tables == other.tables
    }
}

/// The numbers that a row of these tables takes in a slot.
fn span(widths: &[usize]) -> usize {
    widths
        .iter()
        .map(|width| width.next_multiple_of(CHUNK))
        .sum()
}

impl Feed {
    pub(super) fn new(
        compute: &Arc<Stream>,
        widths: &[usize],
        max_rows: usize,
    ) -> Result<Self, ComputeError> {
        let copies = compute.sibling().map_err(failure)?;
        let slot = |numbers: usize| {
            let bytes = numbers * size_of::<bf16>();
            let (staging, device) = (
                Pinned::with_event(&copies, bytes)?,
                DeviceMemory::new(compute, bytes)?,
            );
            Ok(Slot {
                staging,
                device,
                consumed: Event::new(compute).map_err(failure)?,
                load: None,
            })
        };
        let ring = if max_rows > MAX_GRAPH_ROWS {
            RING_SLOTS.min(widths.len())
        } else {
            0
        };
        let widest = |slot: usize| {
            widths
                .chunks(1)
                .skip(slot)
                .step_by(RING_SLOTS)
                .map(span)
                .max()
                .unwrap_or(0)
        };
        let sizes = (0..ring).map(|slot| max_rows * widest(slot));
        let slots = [max_rows.min(MAX_GRAPH_ROWS) * span(widths)]
            .into_iter()
            .chain(sizes)
            .map(slot);
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Ok(Self {
            widths: widths.to_vec(),
            slots: slots.collect::<Result<_, ComputeError>>()?,
            orders: VecDeque::new(),
            delivered: Vec::new(),
            stalls: Vec::new(),
            expected: None,
            workers: Workers::new((cores / 2).clamp(1, MOST_THREADS))
                .map_err(ComputeError::Thread)?,
            compute: Arc::clone(compute),
            copies,
        })
    }

    fn load_with(&self, rows: &Arc<dyn HostRows>, table: usize) -> Load {
        let is_small = rows.count() <= MAX_GRAPH_ROWS;
        let (tables, slot) = if is_small {
            (0..self.widths.len(), BULK)
        } else {
            (table..table + 1, 1 + table % RING_SLOTS)
        };
        Load {
            rows: Arc::clone(rows),
            tables,
            slot,
        }
    }

    /// Notes that a table's rows are read by one command, after so many others. Returns where they will be.
    pub(super) fn order(
        &mut self,
        rows: &Arc<dyn HostRows>,
        table: usize,
        commands: usize,
    ) -> Rows {
        let load = self.load_with(rows, table);
        let offset = span(&self.widths[load.tables.start..table]) * size_of::<bf16>();
        let address = self.slots[load.slot].device.address + offset as Address;
        let place = Rows {
            address,
            stride: span(&self.widths[load.tables.clone()]) as u32,
            is_full: 0,
        };
        if load.slot != BULK || self.orders.back().is_none_or(|(_, last)| *last != load) {
            self.orders.push_back((commands, load));
        }
        place
    }

    /// The number of commands before the next wait.
    pub(super) fn next_order(&self) -> Option<usize> {
        self.orders.front().map(|&(commands, _)| commands)
    }

    /// Sends what the next wait is for, unless that has been done, and makes the device wait.
    ///
    /// Returns whether only the next command reads it. If so, `release` must follow that command.
    pub(super) fn deliver(&mut self) -> Result<bool, DriverError> {
        let Some((_, load)) = self.orders.pop_front() else {
            return Ok(false);
        };
        let index = self.delivered.len();
        if self.stalls.len() == index {
            self.stalls
                .push([Event::timed(&self.compute)?, Event::timed(&self.compute)?]);
        }
        self.stalls[index][0].record()?;
        self.send(&load)?;
        self.slots[load.slot].staging.hold_up(&self.compute)?;
        self.stalls[index][1].record()?;
        Ok(self.delivered.push_mut(load).slot != BULK)
    }

    /// Lets the slot that was last waited for be filled again, once the commands so far have run.
    pub(super) fn release(&self) -> Result<(), DriverError> {
        self.delivered
            .last()
            .map_or(Ok(()), |load| self.slots[load.slot].consumed.record())
    }

    /// Once all of a step's commands have been issued.
    pub(super) fn move_on(&mut self) -> Result<(), DriverError> {
        if self.delivered.last().is_some_and(|load| load.slot == BULK) {
            self.release()?;
        }
        self.expected
            .take()
            .map_or(Ok(()), |rows| self.send_ahead(&rows))
    }

    /// Once the step has run, or has failed.
    pub(super) fn settle(&mut self) -> Result<(), DriverError> {
        self.orders.clear();
        let mut stalls = self.delivered.drain(..).zip(&self.stalls);
        stalls.try_for_each(|(load, [came, passed])| {
            passed.since(came).map(|time| load.rows.note_stall(time))
        })
    }

    /// An idle device would have to wait for the host to fill the ring, so only a small load is sent to it early.
    pub(super) fn expect(
        &mut self,
        rows: &Arc<dyn HostRows>,
        is_idle: bool,
    ) -> Result<(), DriverError> {
        if !is_idle {
            self.expected = Some(Arc::clone(rows));
        } else if rows.count() <= MAX_GRAPH_ROWS {
            self.send_ahead(rows)?;
        }
        Ok(())
    }

    /// Fills the slots with a step's first rows, as far as they have reached the host.
    fn send_ahead(&mut self, rows: &Arc<dyn HostRows>) -> Result<(), DriverError> {
        for table in 0..RING_SLOTS.min(self.widths.len()) {
            let load = self.load_with(rows, table);
            if load.tables.clone().all(|table| rows.has_arrived(table)) {
                self.send(&load)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, load: &Load) -> Result<(), DriverError> {
        let slot = &mut self.slots[load.slot];
        if slot.load.as_ref() == Some(load) {
            return Ok(());
        }
        let widths = &self.widths[load.tables.clone()];
        let tables: Vec<_> = load
            .tables
            .clone()
            .map(|table| load.rows.wait(table))
            .collect();
        let (row_numbers, row_bytes) = (span(widths), span(widths) * size_of::<bf16>());
        let (bytes, task_rows) = (
            load.rows.count() * row_bytes,
            TASK_BYTES.div_ceil(row_bytes),
        );
        let staged = bytemuck::cast_slice_mut(&mut slot.staging.bytes()?[..bytes]);
        self.workers
            .for_chunks(staged, task_rows * row_numbers, |task, out| {
                for (row, mut out) in (task * task_rows..).zip(out.chunks_mut(row_numbers)) {
                    for ((format, rows), &width) in tables.iter().zip(widths) {
                        let own;
                        (own, out) = out.split_at_mut(width.next_multiple_of(CHUNK));
                        pack(*format, rows[row], width, own);
                    }
                }
            });
        slot.consumed.hold_up(&self.copies)?;
        slot.staging.start_upload(0..bytes, slot.device.address)?;
        slot.load = Some(load.clone());
        Ok(())
    }
}

/// Rounds as the loading of a matrix does, so that a table of floats gives the same numbers wherever it is kept.
fn pack(format: WeightFormat, row: &[u8], width: usize, out: &mut [bf16]) {
    let (numbers, padding) = out.split_at_mut(width);
    match format {
        WeightFormat::Bf16 => bytemuck::cast_slice_mut(numbers).copy_from_slice(row),
        _ => format.decode(row, numbers, bf16::from_f32),
    }
    padding.fill(bf16::ZERO);
}
