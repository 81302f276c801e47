//! Bounds the work and the bodies that the server holds at once, so that too much is refused and
//! does not pile up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use reflexd_chat::ApiError;

/// The most memory that the parsed bodies of all requests under way may take.
const MAX_BYTES: usize = 1 << 30;

const RETRY_AFTER_S: u32 = 1;

pub struct Queue {
    /// Each reply and each question takes one place.
    places: Quota,
    bytes: Quota,
}

/// What one request holds of the queue, until this is dropped.
pub struct Permit {
    queue: Arc<Queue>,
    places: usize,
    bytes: usize,
}

struct Quota {
    taken: AtomicUsize,
    limit: usize,
}

impl Quota {
    fn new(limit: usize) -> Self {
        Self {
            taken: AtomicUsize::new(0),
            limit,
        }
    }

    /// Grows a share to `wanted`, and returns whether there was room. A share that wants more than
    /// the limit gets the whole quota, so that a large request can still run alone.
    fn try_grow(&self, share: &mut usize, wanted: usize) -> bool {
        let more = wanted.min(self.limit).saturating_sub(*share);
        let add = |taken: usize| taken.checked_add(more).filter(|&total| total <= self.limit);
        let fits = self
            .taken
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)
            .is_ok();
        if fits {
            *share += more;
        }
        fits
    }

    fn release(&self, share: usize) {
        self.taken.fetch_sub(share, Ordering::Relaxed);
    }
}

impl Queue {
    pub fn new(places: usize) -> Self {
        Self {
            places: Quota::new(places),
            bytes: Quota::new(MAX_BYTES),
        }
    }

    pub(crate) fn permit(self: &Arc<Self>) -> Permit {
        Permit {
            queue: Arc::clone(self),
            places: 0,
            bytes: 0,
        }
    }

    pub fn taken_places(&self) -> usize {
        self.places.taken.load(Ordering::Relaxed)
    }

    pub fn max_places(&self) -> usize {
        self.places.limit
    }
}

fn busy(reason: &str) -> ApiError {
    let message = format!("The server is busy: {reason}. Try again soon.");
    ApiError::too_many("server_busy", RETRY_AFTER_S, message)
}

impl Permit {
    /// Grows the permit to `count` places in all.
    pub fn hold_places(&mut self, count: usize) -> Result<(), ApiError> {
        if !self.queue.places.try_grow(&mut self.places, count) {
            let limit = self.queue.max_places();
            let reason = format!("its queue of {limit} has no room for this request");
            return Err(busy(&reason));
        }
        Ok(())
    }

    pub fn hold_more_bytes(&mut self, count: usize) -> Result<(), ApiError> {
        self.hold_bytes(self.bytes + count)
    }

    /// Grows the permit to `count` bytes in all.
    pub(crate) fn hold_bytes(&mut self, count: usize) -> Result<(), ApiError> {
        if !self.queue.bytes.try_grow(&mut self.bytes, count) {
            let reason = format!("it holds {} MiB of request bodies", MAX_BYTES >> 20);
            return Err(busy(&reason));
        }
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.queue.places.release(self.places);
        self.queue.bytes.release(self.bytes);
    }
}
