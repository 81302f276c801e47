//! The background threads. They write to the disk, copy to the host ahead of evictions, and remove
//! old files.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use reflexd_kv_block::{Block, Pool, Slot};

use crate::hierarchy::{Caller, Hierarchy};
use crate::worker::Worker;

const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);

/// Starts the thread that writes offloaded blocks to the disk.
pub(crate) fn spawn_disk_writer(hierarchy: &Arc<Hierarchy>) -> io::Result<Worker<Block>> {
    let batch_len = hierarchy.batch_len(Pool::Pages);
    let hierarchy = Arc::clone(hierarchy);
    Worker::spawn("cache-write", batch_len, move |blocks| {
        hierarchy.write_through(blocks);
    })
}

/// Starts the thread that copies slots to the host before the scheduler needs them.
pub(crate) fn spawn_spiller(hierarchy: &Arc<Hierarchy>) -> io::Result<Worker<Slot>> {
    let batch_len = hierarchy.batch_len(Pool::Pages);
    let hierarchy = Arc::clone(hierarchy);
    Worker::spawn("cache-spill", batch_len, move |slots| {
        hierarchy.spill(slots, Caller::Background);
    })
}

/// Starts the thread that removes files which have been unused for `max_age`. The disk's writer
/// cannot do that, because an idle server writes nothing. It ends when the sender is dropped.
pub(crate) fn spawn_expiry(
    hierarchy: &Arc<Hierarchy>,
    max_age: Duration,
) -> io::Result<mpsc::Sender<()>> {
    let (owner, dropped) = mpsc::channel();
    let hierarchy = Arc::downgrade(hierarchy);
    thread::Builder::new()
        .name("cache-expire".into())
        .spawn(move || expire_until_dropped(&hierarchy, max_age, &dropped))?;
    Ok(owner)
}

fn expire_until_dropped(
    hierarchy: &Weak<Hierarchy>,
    max_age: Duration,
    dropped: &mpsc::Receiver<()>,
) {
    while dropped.recv_timeout(EXPIRY_INTERVAL.min(max_age)) == Err(RecvTimeoutError::Timeout) {
        let Some(hierarchy) = hierarchy.upgrade() else {
            return;
        };
        let Some(disk) = &hierarchy.disk else {
            return;
        };
        disk.expire(max_age);
    }
}
