//! Bounds the work and the bodies that the server holds at once, so that too much is refused and does not pile up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Of the bodies of all requests under way, as they are once parsed.
use reflexd_chat::ApiError;

const MAX_BYTES: usize = 1 << 30;

const RETRY_AFTER_S: u32 = 1;

pub struct Queue {
    places: Stock,
    bytes: Stock,
}

struct Stock {
    taken: AtomicUsize,
    limit: usize,
}

/// What one request holds, until this is dropped.
pub struct Ticket {
    queue: Arc<Queue>,
    places: usize,
    bytes: usize,
}

impl Stock {
    /// Grows a share to `wanted`, if there is room. One that wants more than all there is gets all.
    fn grow(&self, share: &mut usize, wanted: usize) -> bool {
        let more = wanted.min(self.limit).saturating_sub(*share);
        let add = |taken: usize| taken.checked_add(more).filter(|&total| total <= self.limit);
        let fits = self
            .taken
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)
            .is_ok();
        *share += if fits { more } else { 0 };
        fits
    }
}

impl Queue {
    pub fn new(places: usize) -> Self {
        let [places, bytes] = [places, MAX_BYTES].map(|limit| Stock {
            taken: AtomicUsize::new(0),
            limit,
        });
        Self { places, bytes }
    }

    pub fn ticket(self: &Arc<Self>) -> Ticket {
        Ticket {
            queue: Arc::clone(self),
            places: 0,
            bytes: 0,
        }
    }

    pub fn taken_and_limit(&self) -> (usize, usize) {
        (self.places.taken.load(Ordering::Relaxed), self.places.limit)
    }
}

fn unless(fits: bool, message: impl FnOnce() -> String) -> Result<(), ApiError> {
    if fits {
        Ok(())
    } else {
        Err(ApiError::too_many("server_busy", RETRY_AFTER_S, message()))
    }
}

impl Ticket {
    pub fn hold_places(&mut self, count: usize) -> Result<(), ApiError> {
        let places = &self.queue.places;
        unless(places.grow(&mut self.places, count), || {
            format!(
                "The server is busy: its queue of {} has no room for this request. Try again soon.",
                places.limit
            )
        })
    }

    pub fn hold_more_bytes(&mut self, count: usize) -> Result<(), ApiError> {
        self.hold_bytes(self.bytes + count)
    }

    pub fn hold_bytes(&mut self, count: usize) -> Result<(), ApiError> {
        unless(self.queue.bytes.grow(&mut self.bytes, count), || {
            format!(
                "The server is busy: it holds {} MiB of request bodies. Try again soon.",
                MAX_BYTES >> 20
            )
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.queue
            .places
            .taken
            .fetch_sub(self.places, Ordering::Relaxed);
        self.queue
            .bytes
            .taken
            .fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
