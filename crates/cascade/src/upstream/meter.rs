//! Tells a caller what a turn has cost, also if it has ended without an answer.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Clones share the sum.
#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<Reading>>);

#[derive(Default)]
struct Reading {
    usd: f64,
    has_unpriced_call: bool,
    listener: Option<Box<dyn FnOnce(Option<f64>) + Send>>,
}

impl Meter {
    /// It is `None` once an upstream without prices has worked.
    pub fn usd(&self) -> Option<f64> {
        self.reading().total()
    }

    /// A call is charged as it is dropped, so the sum is final only once all clones are gone.
    pub fn when_final(&self, listener: impl FnOnce(Option<f64>) + Send + 'static) {
        self.reading().listener = Some(Box::new(listener));
    }

    pub(super) fn add(&self, usd: Option<f64>) {
        let mut reading = self.reading();
        reading.usd += usd.unwrap_or_default();
        reading.has_unpriced_call |= usd.is_none();
    }

    fn reading(&self) -> MutexGuard<'_, Reading> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Reading {
    fn total(&self) -> Option<f64> {
        (!self.has_unpriced_call).then_some(self.usd)
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        if let Some(listener) = self.listener.take() {
            listener(self.total());
        }
    }
}
