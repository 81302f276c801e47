//! Locking that goes on after another thread's panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning, since every change under this crate's locks leaves them consistent.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
