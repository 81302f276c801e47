//! The tiers below the device: pinned host memory and a folder. This crate moves bytes, and knows no tokens or requests.
//!
//! Internal to reflexd. Its interface may change in any release.

mod buffers;
mod disk;
mod host;
mod loading;
mod pace;
mod residents;
mod saving;
mod shelves;
#[cfg(test)]
mod tests;
mod tiers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use disk::{Digests, Disk, Summary, entry};
pub use tiers::{Options, Tiers};

/// Every change under these locks leaves them consistent, so another thread's panic does no harm.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
