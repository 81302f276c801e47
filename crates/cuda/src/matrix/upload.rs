//! Packs weights on all cores straight into pinned memory, and sends that to the device whenever it
//! is full.

use std::num::NonZeroUsize;
use std::{io, panic, thread};

use reflexd_compute::{ComputeError, Part};

use super::bands;
use super::pack::{band_bytes, pack_band, stored_format};
use crate::driver::{Address, failure};
use crate::pinned::Pinned;

/// One band of a part's rows.
struct Band<'a> {
    part: Part<'a>,
    index: usize,
    bytes: usize,
}

/// Sends the bands of all parts, end to end from `to` on. `pinned` must have room for one band.
pub(super) fn send(
    parts: &[Part<'_>],
    pinned: &mut Pinned,
    mut to: Address,
) -> Result<(), ComputeError> {
    let mut all = Vec::new();
    for &part in parts {
        let bytes = band_bytes(stored_format(part.format), part.source.columns());
        for index in 0..bands(part.source.rows()) {
            all.push(Band { part, index, bytes });
        }
    }

    let mut left = all.into_iter().peekable();
    while left.peek().is_some() {
        let mut room = pinned.bytes().map_err(failure)?;
        let mut jobs = Vec::new();
        let mut bytes = 0;
        while let Some(band) = left.next_if(|band| band.bytes <= room.len()) {
            let (out, rest) = room.split_at_mut(band.bytes);
            room = rest;
            bytes += band.bytes;
            jobs.push((band, out));
        }

        pack_on_all_cores(&mut jobs)?;
        pinned.start_upload(0..bytes, to).map_err(failure)?;
        to += bytes as Address;
    }
    Ok(())
}

fn pack_on_all_cores(jobs: &mut [(Band<'_>, &mut [u8])]) -> Result<(), ComputeError> {
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let per_thread = jobs.len().div_ceil(cores);
    thread::scope(|scope| {
        let mut workers = Vec::new();
        for share in jobs.chunks_mut(per_thread) {
            let worker = thread::Builder::new().spawn_scoped(scope, || pack(share));
            workers.push(worker.map_err(ComputeError::Thread)?);
        }
        for worker in workers {
            match worker.join() {
                Ok(packed) => packed.map_err(ComputeError::Source)?,
                Err(payload) => panic::resume_unwind(payload),
            }
        }
        Ok(())
    })
}

fn pack(jobs: &mut [(Band<'_>, &mut [u8])]) -> io::Result<()> {
    for (band, out) in jobs {
        pack_band(band.part, band.index, out)?;
    }
    Ok(())
}
