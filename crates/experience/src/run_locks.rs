//! A lock for each run that a model is writing for, so that concurrent turns pay for one text.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

#[derive(Default)]
pub(crate) struct RunLocks(Mutex<HashMap<i64, Weak<AsyncMutex<()>>>>);

impl RunLocks {
    pub(crate) async fn lock(&self, run: i64) -> OwnedMutexGuard<()> {
        self.lock_for(run).lock_owned().await
    }

    fn lock_for(&self, run: i64) -> Arc<AsyncMutex<()>> {
        let mut locks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(held) = locks.get(&run).and_then(Weak::upgrade) {
            return held;
        }
        locks.retain(|_, held| held.strong_count() > 0);
        let new = Arc::default();
        locks.insert(run, Arc::downgrade(&new));
        new
    }
}
