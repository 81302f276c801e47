//! Lets identical calls share one execution. A call runs to its end even if its callers leave,
//! since it is paid for, and a client that timed out will ask again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use blake3::Hash;
use tokio::sync::watch;
use tokio::time::sleep;

/// A result that nobody has received is kept this long, which is longer than the official clients
/// wait before a retry.
const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Any further call ends with its caller, so that callers who leave cannot pile up work.
const MAX_IN_FLIGHT: usize = 128;

type Calls<T> = Arc<Mutex<HashMap<Hash, watch::Sender<Option<T>>>>>;

pub(super) struct SingleFlight<T> {
    calls: Calls<T>,
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self {
            calls: Arc::default(),
        }
    }
}

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    /// Runs `work`, unless work with this key is under way. Returns `None` if its task died.
    pub(super) async fn run(
        &self,
        key: Hash,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        match self.join_or_spawn(key, work) {
            Ok(mut receiver) => receiver.wait_for(Option::is_some).await.ok()?.clone(),
            Err(work) => Some(work.await),
        }
    }

    /// Gives the work back if there is no room for it.
    fn join_or_spawn<Work: Future<Output = T> + Send + 'static>(
        &self,
        key: Hash,
        work: Work,
    ) -> Result<watch::Receiver<Option<T>>, Work> {
        let mut calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(sender) = calls.get(&key) {
            return Ok(sender.subscribe());
        }
        if calls.len() >= MAX_IN_FLIGHT {
            return Err(work);
        }

        let (sender, receiver) = watch::channel(None);
        calls.insert(key, sender.clone());
        // A runtime that is shutting down drops the task at once, and the guard then takes the
        // lock.
        drop(calls);
        let guard = CallGuard {
            calls: Arc::clone(&self.calls),
            key,
        };
        tokio::spawn(run_and_publish(work, sender, guard));
        Ok(receiver)
    }
}

async fn run_and_publish<T>(
    work: impl Future<Output = T>,
    sender: watch::Sender<Option<T>>,
    guard: CallGuard<T>,
) {
    let result = work.await;
    if sender.is_closed() {
        sender.send_replace(Some(result));
        sleep(GRACE_PERIOD).await;
    } else {
        // The call is removed first, so that whoever has this result and asks again starts a new
        // one.
        drop(guard);
        sender.send_replace(Some(result));
    }
}

/// Removes a call from the map, however its task ends.
struct CallGuard<T> {
    calls: Calls<T>,
    key: Hash,
}

impl<T> Drop for CallGuard<T> {
    fn drop(&mut self) {
        let mut calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner);
        calls.remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::{MAX_IN_FLIGHT, SingleFlight};

    /// Asks for work that takes `seconds`, and leaves after `patience`.
    async fn ask(
        single_flight: &SingleFlight<u32>,
        result: u32,
        seconds: u64,
        patience: u64,
    ) -> Option<u32> {
        let work = async move {
            sleep(Duration::from_secs(seconds)).await;
            result
        };
        let call = single_flight.run(blake3::hash(b""), work);
        timeout(Duration::from_secs(patience), call).await.ok()?
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_gets_the_first_result_whether_that_is_under_way_or_just_done() {
        for seconds in [11, 15] {
            let single_flight = SingleFlight::default();
            assert_eq!(ask(&single_flight, 1, seconds, 10).await, None);
            sleep(Duration::from_secs(2)).await;
            assert_eq!(ask(&single_flight, 2, seconds, 10).await, Some(1));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_who_leave_pile_up_only_so_much() {
        let single_flight = SingleFlight::<()>::default();
        for number in 0..2 * MAX_IN_FLIGHT {
            let key = blake3::hash(&number.to_le_bytes());
            let call = single_flight.run(key, std::future::pending());
            timeout(Duration::from_secs(1), call).await.unwrap_err();
        }
        assert_eq!(single_flight.calls.lock().unwrap().len(), MAX_IN_FLIGHT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_result_is_not_kept_once_received_nor_for_long() {
        let single_flight = SingleFlight::default();
        assert_eq!(ask(&single_flight, 1, 1, 10).await, Some(1));
        assert_eq!(ask(&single_flight, 2, 15, 10).await, None);
        sleep(Duration::from_secs(16)).await;
        assert_eq!(ask(&single_flight, 3, 1, 10).await, Some(3));
    }
}
