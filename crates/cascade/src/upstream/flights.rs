//! Joins identical calls. A call runs to its end without its callers: it is paid for, and a client that timed out will ask again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use blake3::Hash;
use tokio::sync::watch;
use tokio::time::sleep;

/// How long an outcome that nobody has heard is kept: longer than the official clients wait before a retry.
const GRACE: Duration = Duration::from_secs(10);

/// Beyond these a call ends with its caller, so that those who leave cannot pile up work.
const MAX_FLIGHTS: usize = 128;

type Board<T> = watch::Sender<Option<T>>;

pub(super) struct Flights<T>(Arc<Mutex<HashMap<Hash, Board<T>>>>);

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + Sync + 'static> Flights<T> {
    /// Runs `work`, unless work with this key is under way. `None` if its task died.
    pub(super) async fn join(
        &self,
        key: Hash,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        match self.board(key, work) {
            Ok(mut outcome) => outcome.wait_for(Option::is_some).await.ok()?.clone(),
            Err(work) => Some(work.await),
        }
    }

    /// Gives the work back if there is no room for it.
    fn board<Work: Future<Output = T> + Send + 'static>(
        &self,
        key: Hash,
        work: Work,
    ) -> Result<watch::Receiver<Option<T>>, Work> {
        let mut flights = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(board) = flights.get(&key) {
            return Ok(board.subscribe());
        } else if flights.len() >= MAX_FLIGHTS {
            return Err(work);
        }
        let (board, outcome) = watch::channel(None);
        flights.insert(key, board.clone());
        // A runtime that is shutting down drops the task at once, which takes the lock.
        drop(flights);
        tokio::spawn(
            Landing {
                flights: Self(Arc::clone(&self.0)),
                key,
            }
            .after(work, board),
        );
        Ok(outcome)
    }
}

/// Takes a flight off the list however its task ends.
struct Landing<T> {
    flights: Flights<T>,
    key: Hash,
}

impl<T> Landing<T> {
    async fn after(self, work: impl Future<Output = T>, board: Board<T>) {
        let outcome = work.await;
        if board.is_closed() {
            board.send_replace(Some(outcome));
            sleep(GRACE).await;
        } else {
            // First, so that whoever has this outcome and asks again starts a new call.
            drop(self);
            board.send_replace(Some(outcome));
        }
    }
}

impl<T> Drop for Landing<T> {
    fn drop(&mut self) {
        self.flights
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::{Flights, MAX_FLIGHTS};

    /// Asks for work that takes `seconds`, and leaves after `patience`.
    async fn ask(flights: &Flights<u32>, outcome: u32, seconds: u64, patience: u64) -> Option<u32> {
        let work = async move {
            sleep(Duration::from_secs(seconds)).await;
            outcome
        };
        timeout(
            Duration::from_secs(patience),
            flights.join(blake3::hash(b""), work),
        )
        .await
        .ok()
        .flatten()
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_gets_the_first_outcome_whether_that_is_under_way_or_just_done() {
        for seconds in [11, 15] {
            let flights = Flights::default();
            assert_eq!(ask(&flights, 1, seconds, 10).await, None);
            sleep(Duration::from_secs(2)).await;
            assert_eq!(ask(&flights, 2, seconds, 10).await, Some(1));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn callers_who_leave_pile_up_only_so_much() {
        let flights = Flights::<()>::default();
        for number in 0..2 * MAX_FLIGHTS {
            timeout(
                Duration::from_secs(1),
                flights.join(blake3::hash(&number.to_le_bytes()), std::future::pending()),
            )
            .await
            .unwrap_err();
        }
        assert_eq!(flights.0.lock().unwrap().len(), MAX_FLIGHTS);
    }

    #[tokio::test(start_paused = true)]
    async fn an_outcome_is_not_kept_once_heard_nor_for_long() {
        let flights = Flights::default();
        assert_eq!(ask(&flights, 1, 1, 10).await, Some(1));
        assert_eq!(ask(&flights, 2, 15, 10).await, None);
        sleep(Duration::from_secs(16)).await;
        assert_eq!(ask(&flights, 3, 1, 10).await, Some(3));
    }
}
